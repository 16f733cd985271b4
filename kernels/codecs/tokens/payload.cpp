#include "kernels/codecs/tokens/payload.h"

#include <bit>

#include "kernels/codecs/payload.h"
#include "kernels/format/bits.h"

namespace kvtrie::tokens {
namespace {

// Among the seeds that are safe, the shortest stream wins back most of what coarse bins lose.
constexpr int kComparedSeeds = 1024;

struct Decision {
  uint32_t cell = 0;
  bool bit = false;
};

// A decision whose cell a reader may find to be another.
struct Doubt {
  uint32_t decision = 0;
  uint32_t lowest_cell = 0;
  uint32_t highest_cell = 0;

  [[nodiscard]] bool IsHarmlessUnder(uint16_t seed) const {
    const uint32_t shift = ShiftOf(seed, decision);
    return BinOf(lowest_cell, shift) == BinOf(highest_cell, shift);
  }
};

Bytes PayloadUnder(uint16_t seed, std::span<const Decision> decisions) {
  ArithmeticEncoder encoder;
  for (uint32_t index = 0; index < decisions.size(); ++index)
    encoder.Put(decisions[index].bit, ChanceOf(decisions[index].cell, ShiftOf(seed, index)));
  Bytes payload = {kPayloadVersion};
  AppendField(payload, seed);
  AppendBytes(payload, std::move(encoder).Finish());
  return payload;
}

}  // namespace

Bytes Pack(std::span<const Token> ids) {
  const auto width = static_cast<uint8_t>(std::bit_width(std::ranges::max(ids)));
  Bytes room(ids.size_bytes() + sizeof(uint64_t));
  BitWriter bits(room.data());
  for (const Token id : ids) bits.Write(id, width);
  Bytes payload;
  payload.reserve(2 + ids.size_bytes());
  AppendField(payload, kPayloadVersion);
  AppendField(payload, width);
  bits.AppendTo(payload);
  return payload;
}

Result<std::vector<Token>> Unpack(ByteSpan payload, uint32_t count) {
  FieldReader reader(payload);
  KVTRIE_RETURN_IF_ERROR(ReadVersion(reader, "token_ids", kPayloadVersion));
  const int width = reader.Read<uint8_t>();
  if (width > 32) return Damaged("packed ids of ", width, " bits are too wide");
  BitReader bits(reader);
  std::vector<Token> ids(count);
  for (Token& id : ids) {
    id = bits.Read(width / 2);
    id |= bits.Read(width - width / 2) << width / 2;
  }
  if (reader.overran() || !reader.rest().empty() || !bits.finished())
    return Damaged("the packed ids are not ", count, " in number");
  return ids;
}

std::optional<Bytes> CodeUnderModel(std::span<const Token> ids, std::span<const Odds> odds) {
  std::vector<Decision> decisions;
  std::vector<Doubt> doubts;
  for (size_t index = 0; index < ids.size(); ++index) {
    if (ids[index] >> kIdBits != 0) return std::nullopt;
    for (uint32_t depth = 0; depth < kIdBits; ++depth) {
      const double log_odds = odds[index][depth];
      if (std::isnan(log_odds)) return std::nullopt;
      const Doubt doubt = {static_cast<uint32_t>(decisions.size()), CellOf(log_odds - kTolerance),
                           CellOf(log_odds + kTolerance)};
      if (doubt.lowest_cell != doubt.highest_cell) doubts.push_back(doubt);
      decisions.push_back({doubt.lowest_cell, (ids[index] >> (kIdBits - 1 - depth) & 1) != 0});
    }
  }

  std::optional<Bytes> best;
  size_t to_beat = Pack(ids).size();
  for (int next = 0, compared = 0; next <= UINT16_MAX && compared < kComparedSeeds; ++next) {
    const auto seed = static_cast<uint16_t>(next);
    if (!std::ranges::all_of(doubts, [seed](const Doubt& doubt) { return doubt.IsHarmlessUnder(seed); })) continue;
    ++compared;
    if (Bytes payload = PayloadUnder(seed, decisions); payload.size() < to_beat) {
      to_beat = payload.size();
      best = std::move(payload);
    }
  }
  return best;
}

Result<ModelledReader> ModelledReader::Open(ByteSpan payload) {
  FieldReader reader(payload);
  KVTRIE_RETURN_IF_ERROR(ReadVersion(reader, "tokens", kPayloadVersion));
  const auto seed = reader.Read<uint16_t>();
  if (reader.overran()) return Damaged("the tokens payload is cut short");
  return ModelledReader(seed, reader.rest());
}

Token ModelledReader::Next(const OddsSource& log_odds) {
  Token id = 0;
  for (uint32_t depth = 0; depth < kIdBits; ++depth) {
    const uint32_t chance = ChanceOf(CellOf(log_odds(depth, id)), ShiftOf(seed_, decisions_++));
    id = id << 1 | (decoder_.Take(chance) ? 1U : 0U);
  }
  return id;
}

}  // namespace kvtrie::tokens
