#include "client/profiles/profile_file.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "common/keys/sha256.h"

namespace kvtrie {
namespace {

constexpr uint64_t kMaxHeaderBytes = 16 * kMiB;

// Throws nlohmann::json::exception for a header of another shape.
Status ReadHeader(const nlohmann::json& header, ByteSpan data, ProfileSource& source) {
  const auto metadata = header.find("__metadata__");
  if (metadata == header.end() || !metadata->contains("kvtrie_profile")) {
    return Invalid("it is a safetensors file, but not one that `kvtrie calibrate` made");
  }
  if (const std::string version = metadata->at("kvtrie_profile"); version != std::to_string(kProfileVersion)) {
    return Invalid("it is of format ", version, ", and this release reads format ", kProfileVersion);
  }
  source.checkpoint = metadata->at("checkpoint");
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
  const ByteSpan header = reader.Take(reader.Read<uint64_t>());
  if (reader.overran() || header.size() > kMaxHeaderBytes) return Invalid("it is not a safetensors file");

  ProfileSource source = {.hash = Sha256().Add(*memory).Finish(), .memory = memory};
  try {
    KVTRIE_RETURN_IF_ERROR(ReadHeader(nlohmann::json::parse(AsText(header)), reader.rest(), source));
  } catch (const nlohmann::json::exception&) {
    return Invalid("its safetensors header is malformed");
  }
  Result<std::shared_ptr<const Profile>> profile = Profile::Make(std::move(source));
  KVTRIE_RETURN_IF_ERROR(profile.status());
  return ProfileFile{*std::move(profile), *memory};
}

Result<ProfileFile> ReadProfile(const std::filesystem::path& path) {
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(path, error);
  if (error) return Invalid("cannot read the profile ", path, ": ", error.message());
  if (size > kMaxProfileBytes)
    return Invalid("the profile ", path, " is past the limit of ", kMaxProfileBytes / kGiB, " GiB");
  Bytes bytes(size);
  if (!std::ifstream(path, std::ios::binary)
           .read(reinterpret_cast<char*>(bytes.data()), static_cast<std::streamsize>(size))) {
    return Invalid("cannot read the profile ", path);
  }
  Result<ProfileFile> file = ParseProfile(std::move(bytes));
  if (!file.ok()) return Invalid(path, " is not a usable profile: ", file.status().message());
  return file;
}

}  // namespace kvtrie
