#include "tests/toy_codec/toy_codec.h"

#include "kernels/backends/kv_rows.h"

namespace kvtrie::test {
namespace {

constexpr auto kToyId = static_cast<CodecId>(1000);  // NOLINT(clang-analyzer-optin.core.EnumCastOutOfRange)

class ToyCodec final : public Codec {
 public:
  [[nodiscard]] CodecId id() const override { return kToyId; }
  [[nodiscard]] std::vector<Part> Parts(const Geometry& geometry) const override { return {geometry.whole()}; }

  // Token by token, so that a reader can stop at any.
  Status Encode(const KvSlice& slice, Bytes& out) const override {
    if (ElementBytes(slice.geometry->dtype) != 2) return Invalid("the toy codec holds only values of 16 bits");
    for (uint32_t token = slice.range.begin; token < slice.range.end; ++token) {
      Bytes row;
      KvRows(*slice.geometry, *slice.view, slice.part, {token, token + 1}).AppendTo(row);
      for (size_t index = 1; index < row.size(); index += 2) out.push_back(row[index]);
    }
    return {};
  }

  Status Decode(ByteSpan payload, const KvSlice& slice, uint32_t stop) const override {
    Bytes row(slice.geometry->BytesOf(slice.part, 1));
    if (payload.size() != row.size() / 2 * slice.range.size()) return Damaged("the payload has the wrong size");
    auto next = payload.begin();
    for (uint32_t token = slice.range.begin; token < stop; ++token) {
      for (size_t index = 1; index < row.size(); index += 2) row[index] = *next++;
      KvRows(*slice.geometry, *slice.view, slice.part, {token, token + 1}).Unpack(row.data(), 1);
    }
    return {};
  }
};

}  // namespace

CodecInfo ToyCodecInfo() {
  return {.id = kToyId,
          .name = "toy",
          .lossy = true,
          .own_keys = true,
          .make = [](const CodecSpec& /*spec*/, const Backend& /*backend*/) -> std::shared_ptr<const Codec> {
            return std::make_shared<const ToyCodec>();
          }};
}

}  // namespace kvtrie::test
