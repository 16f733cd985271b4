#include "client/extensions/replay/archive.h"

#include "common/frame/checksum.h"
#include "common/keys/key_chain.h"
#include "common/keys/sha256.h"
#include "kernels/codecs/codec.h"
#include "kernels/codecs/tokens/distribution.h"
#include "kernels/codecs/tokens/payload.h"

namespace kvtrie {
namespace {

using ArchiveMagic = std::array<char, 4>;
constexpr ArchiveMagic kArchiveMagic = {'K', 'V', 'T', 'A'};
constexpr uint8_t kArchiveVersion = 1;

// Of the weights alone: an archive is to outlast the engine's settings, and serve any dtype.
Link FirstLinkOfArchive(std::string_view checkpoint) {
  return KeyChain::Make(Sha256().Add(AsBytes("kvtrie archive 1")).Add(AsBytes(checkpoint)).Finish(), {})->At(0);
}

Link LinkAfterBlock(const Link& before, std::span<const Token> block) {
  Digest root{};
  std::ranges::copy(before, root.begin());
  return KeyChain::Make(root, {block.begin(), block.end()})->At(static_cast<uint32_t>(block.size()));
}

class ArchiveReader {
 public:
  ArchiveReader(uint32_t vocabulary, const NextLogits& next_logits)
      : vocabulary_(vocabulary), next_logits_(&next_logits) {}

  ArchivedTokens Run(ByteSpan archive, std::string_view checkpoint) && {
    Status reason = Read(archive, checkpoint);
    ids_.resize(verified_);
    return {std::move(ids_), std::move(reason)};
  }

 private:
  Status Read(ByteSpan archive, std::string_view checkpoint) {
    const ByteSpan body = archive.first(archive.size() - std::min(archive.size(), sizeof(Checksum)));
    FieldReader reader(body);
    if (reader.Read<ArchiveMagic>() != kArchiveMagic) return Damaged("the bytes are not an archive");
    if (FieldReader(archive.last(sizeof(Checksum))).Read<Checksum>() != ChecksumOf(body))
      return Damaged("the archive's checksum does not match");
    if (const int version = reader.Read<uint8_t>(); version != kArchiveVersion) {
      return Error(Code::kIncompatible, "the archive is of format ", version, ", and this release reads format ",
                   int{kArchiveVersion});
    }
    const auto size = reader.Read<uint32_t>();
    link_ = reader.Read<Link>();
    if (reader.overran()) return Damaged("the archive is cut short");
    if (size > kMaxPromptTokens) return Damaged("the archive is past the limit of ", kMaxPromptTokens, " tokens");
    if (link_ != FirstLinkOfArchive(checkpoint)) return Error(Code::kIncompatible, "the archive is of other weights");
    for (; verified_ < size; verified_ = ids_.size())
      KVTRIE_RETURN_IF_ERROR(ReadBlock(reader, std::min(kBlockTokens, size - static_cast<uint32_t>(verified_))));
    return reader.rest().empty() ? Status() : Damaged("the archive goes on past its tokens");
  }

  Status ReadBlock(FieldReader& reader, uint32_t count) {
    const auto codec = static_cast<CodecId>(reader.Read<uint16_t>());
    const ByteSpan payload = reader.Take(reader.Read<uint16_t>());
    const auto link = reader.Read<Link>();
    if (reader.overran()) return Damaged("the archive is cut short");
    if (codec != CodecId::kTokens && codec != CodecId::kTokenIds)
      return Error(Code::kIncompatible, "codec ", static_cast<int>(codec), " is not one of an archive");
    const Status decoded = codec == CodecId::kTokens ? DecodeBlock(payload, count) : UnpackBlock(payload, count);
    KVTRIE_RETURN_IF_ERROR(decoded);
    link_ = LinkAfterBlock(link_, std::span(ids_).subspan(verified_));
    if (link_ == link) return {};
    return codec == CodecId::kTokens ? OtherLogits() : Damaged("the packed ids are not those of their link");
  }

  Status UnpackBlock(ByteSpan payload, uint32_t count) {
    const Result<std::vector<Token>> block = tokens::Unpack(payload, count);
    KVTRIE_RETURN_IF_ERROR(block.status());
    if (std::ranges::max(*block) >= vocabulary_) return Damaged("a token id lies outside the model's vocabulary");
    ids_.insert(ids_.end(), block->begin(), block->end());
    return {};
  }

  Status DecodeBlock(ByteSpan payload, uint32_t count) {
    Result<tokens::ModelledReader> reader = tokens::ModelledReader::Open(payload);
    KVTRIE_RETURN_IF_ERROR(reader.status());
    for (uint32_t index = 0; index < count; ++index) {
      const tokens::Distribution next((*next_logits_)(std::span(ids_).subspan(std::exchange(fed_, ids_.size()))));
      ids_.push_back(reader->Next([&next](uint32_t depth, Token above) { return next.LogOdds(depth, above); }));
      if (ids_.back() >= vocabulary_) return OtherLogits();
    }
    return {};
  }

  [[nodiscard]] Status OtherLogits() const {
    return Error(Code::kIncompatible, "the block at token ", verified_,
                 " does not decode to its link, so this model's logits differ from the writer's");
  }

  uint32_t vocabulary_;
  const NextLogits* next_logits_;
  std::vector<Token> ids_;
  size_t verified_ = 0;
  size_t fed_ = 0;  // To the model.
  Link link_{};
};

}  // namespace

Result<Bytes> WriteArchive(std::string_view checkpoint, std::span<const Token> ids,
                           std::span<const tokens::Odds> odds) {
  if (ids.size() > kMaxPromptTokens)
    return Invalid("a prompt of ", ids.size(), " tokens is past the limit of ", kMaxPromptTokens);
  if (!odds.empty() && odds.size() != ids.size())
    return Invalid("there are ", ids.size(), " tokens, but the odds of ", odds.size());
  Link link = FirstLinkOfArchive(checkpoint);
  Bytes archive;
  AppendField(archive, kArchiveMagic);
  AppendField(archive, kArchiveVersion);
  AppendField(archive, static_cast<uint32_t>(ids.size()));
  AppendField(archive, link);
  for (size_t begin = 0; begin < ids.size(); begin += kBlockTokens) {
    const std::span<const Token> block = ids.subspan(begin, std::min<size_t>(kBlockTokens, ids.size() - begin));
    const std::optional<Bytes> coded = odds.empty() ? std::nullopt : tokens::CodeUnderModel(block, odds.subspan(begin));
    const Bytes payload = coded ? *coded : tokens::Pack(block);
    link = LinkAfterBlock(link, block);
    AppendField(archive, coded ? CodecId::kTokens : CodecId::kTokenIds);
    AppendField(archive, static_cast<uint16_t>(payload.size()));
    AppendBytes(archive, payload);
    AppendField(archive, link);
  }
  AppendField(archive, ChecksumOf(archive));
  return archive;
}

ArchivedTokens ReadArchive(ByteSpan archive, std::string_view checkpoint, uint32_t vocabulary,
                           const NextLogits& next_logits) {
  return ArchiveReader(vocabulary, next_logits).Run(archive, checkpoint);
}

}  // namespace kvtrie
