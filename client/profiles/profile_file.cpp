#include "client/profiles/profile_file.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "common/keys/sha256.h"

namespace kvtrie {
namespace {

constexpr uint64_t kMaxHeaderBytes = 16 * kMiB;

Status MalformedHeader() { return Invalid("its safetensors header is malformed"); }

// `start` is at least as much of the file as its header takes.
Result<nlohmann::json> OpenHeader(FieldReader& start) {
  const ByteSpan text = start.Take(start.Read<uint64_t>());
  if (start.overran() || text.empty() || text.size() > kMaxHeaderBytes) return Invalid("it is not a safetensors file");
  nlohmann::json header = nlohmann::json::parse(AsText(text), nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) return MalformedHeader();
  const auto metadata = header.find("__metadata__");
  if (metadata == header.end() || !metadata->contains("kvtrie_profile")) {
    return Invalid("it is a safetensors file, but not one that `kvtrie calibrate` made");
  }
  const nlohmann::json& version = metadata->at("kvtrie_profile");
  if (!version.is_string()) return MalformedHeader();
  for (int known = 1; known <= kProfileVersion; ++known) {
    if (version == std::to_string(known)) return header;
  }
  return Invalid("it is of format ", version.get<std::string>(), ", and this release reads up to format ",
                 kProfileVersion);
}

bool ReadStart(const std::filesystem::path& path, uint64_t size, Bytes& bytes) {
  bytes.resize(size);
  return std::ifstream(path, std::ios::binary).read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes)).good();
}

// Throws nlohmann::json::exception for a header of another shape.
Status ReadHeader(const nlohmann::json& header, ByteSpan data, ProfileSource& source) {
  source.checkpoint = header.at("__metadata__").at("checkpoint");
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const auto [begin, end] = entry.at("data_offsets").get<std::array<uint64_t, 2>>();
    if (begin > end || end > data.size()) return Invalid("it is cut short, inside tensor ", name);
    source.tensors[name] = {entry.at("dtype"), entry.at("shape"), data.subspan(begin, end - begin)};
  }
  return {};
}

}  // namespace

Result<ProfileFile> ParseProfile(Bytes bytes) {
  const auto memory = std::make_shared<const Bytes>(std::move(bytes));
  FieldReader reader(*memory);
  const Result<nlohmann::json> header = OpenHeader(reader);
  KVTRIE_RETURN_IF_ERROR(header.status());

  ProfileSource source = {.hash = Sha256().Add(*memory).Finish(), .memory = memory};
  std::string model;
  try {
    model = header->at("__metadata__").value("model", "");
    KVTRIE_RETURN_IF_ERROR(ReadHeader(*header, reader.rest(), source));
  } catch (const nlohmann::json::exception&) {
    return MalformedHeader();
  }
  Result<std::shared_ptr<const Profile>> profile = Profile::Make(std::move(source));
  KVTRIE_RETURN_IF_ERROR(profile.status());
  return ProfileFile{*std::move(profile), *memory, std::move(model)};
}

Result<ProfileFile> ReadProfile(const std::filesystem::path& path) {
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(path, error);
  if (error) return Invalid("cannot read the profile ", path, ": ", error.message());
  if (size > kMaxProfileBytes)
    return Invalid("the profile ", path, " is past the limit of ", kMaxProfileBytes / kGiB, " GiB");
  // The header first, since the file may be a model's weights.
  Bytes bytes;
  if (!ReadStart(path, std::min(size, sizeof(uint64_t) + kMaxHeaderBytes), bytes))
    return Invalid("cannot read the profile ", path);
  FieldReader start(bytes);
  const Status header = OpenHeader(start).status();
  if (header.ok() && !ReadStart(path, size, bytes)) return Invalid("cannot read the profile ", path);
  Result<ProfileFile> file = header.ok() ? ParseProfile(std::move(bytes)) : header;
  if (!file.ok()) return Invalid(path, " is not a usable profile: ", file.status().message());
  return file;
}

}  // namespace kvtrie
