#include "kernels/codecs/tokens/replay.h"

#include "kernels/backends/kv_rows.h"
#include "kernels/codecs/codec_info.h"
#include "kernels/codecs/tokens/payload.h"

namespace kvtrie {
namespace {

Status CheckHoldsOdds(const KvSlice& slice) {
  if (*slice.geometry == OddsGeometry()) return {};
  return Invalid("the codecs tokens and token_ids hold no KV: only a model can replay them");
}

std::vector<tokens::Odds> OddsIn(const KvSlice& slice, TokenRange range) {
  Bytes rows;
  KvRows(*slice.geometry, *slice.view, slice.part, range).AppendTo(rows);
  return FieldReader(rows).ReadArray<tokens::Odds>(range.size());
}

}  // namespace

const Geometry& OddsGeometry() {
  static const Geometry geometry = {DType::kFloat32, {{.heads = 1, .key_dim = tokens::kIdBits}}};
  return geometry;
}

Status ReplayCodec::Encode(const KvSlice& slice, Bytes& out) const {
  KVTRIE_RETURN_IF_ERROR(CheckHoldsOdds(slice));
  const std::span<const Token> ids = slice.prompt.subspan(slice.range.begin, slice.range.size());
  const std::optional<Bytes> payload =
      id_ == CodecId::kTokenIds ? tokens::Pack(ids) : tokens::CodeUnderModel(ids, OddsIn(slice, slice.range));
  if (!payload) return Invalid("these tokens are better packed");
  AppendBytes(out, *payload);
  return {};
}

Status ReplayCodec::Decode(ByteSpan payload, const KvSlice& slice, uint32_t stop) const {
  KVTRIE_RETURN_IF_ERROR(CheckHoldsOdds(slice));
  const TokenRange range = {slice.range.begin, stop};
  const std::span<const Token> wanted = slice.prompt.subspan(range.begin, range.size());
  if (id_ == CodecId::kTokenIds) {
    const Result<std::vector<Token>> ids = tokens::Unpack(payload, slice.range.size());
    KVTRIE_RETURN_IF_ERROR(ids.status());
    if (std::ranges::equal(wanted, std::span(*ids).first(wanted.size()))) return {};
    return Damaged("the packed ids are not those of the frame's links");
  }

  Result<tokens::ModelledReader> reader = tokens::ModelledReader::Open(payload);
  KVTRIE_RETURN_IF_ERROR(reader.status());
  const std::vector<tokens::Odds> odds = OddsIn(slice, range);
  for (size_t index = 0; index < wanted.size(); ++index) {
    // The odds are those along the wanted id. Once a bit departs from it, the rest no longer matter.
    if (reader->Next([&](uint32_t depth, Token /*above*/) { return odds[index][depth]; }) == wanted[index]) continue;
    // Not kDamaged: the frame is whole, and must stay for the readers that can decode it.
    return Error(
        Code::kIncompatible, "token ", range.begin + index,
        " decodes to another, so this model's logits differ from the writer's: the codec token_ids is portable");
  }
  return {};
}

CodecInfo TokensCodecInfo() {
  return {.id = CodecId::kTokens,
          .name = "tokens",
          .own_keys = true,
          .holds_kv = false,
          .fallback = CodecId::kTokenIds,
          .make = [](const CodecSpec& spec, const Backend& /*backend*/) -> std::shared_ptr<const Codec> {
            return std::make_shared<const ReplayCodec>(spec.id);
          }};
}

CodecInfo TokenIdsCodecInfo() {
  CodecInfo info = TokensCodecInfo();
  info.id = CodecId::kTokenIds;
  info.name = "token_ids";
  return info;
}

}  // namespace kvtrie
