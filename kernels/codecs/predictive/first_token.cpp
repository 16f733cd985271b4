#include "kernels/codecs/predictive/first_token.h"

#include <cmath>

namespace kvtrie::predictive {
namespace {

// The span's share of the profile's model, and room for its symbols.
class FirstRow {
 public:
  FirstRow(const Coding& coding, const KvSlice& slice) : dtype_(slice.view->dtype) {
    const Geometry& geometry = *slice.geometry;
    for (uint32_t index = slice.part.layer_begin; index < slice.part.layer_end; ++index) {
      const LayerGeometry& layer = geometry.layers[index];
      scales_.insert(scales_.end(), size_t{layer.heads} * layer.key_dim, layer.key_scale);
      scales_.insert(scales_.end(), size_t{layer.heads} * layer.value_dim, layer.value_scale);
    }
    const FirstTokenModel& model = coding.profile->first_token();
    const size_t first = geometry.Width(0, slice.part.layer_begin);
    mean_ = model.mean.subspan(first, width());
    step_ = model.step.subspan(first, width());
    symbols_.resize(RoundUp(width(), rans::kLanes));
    tables_.resize(symbols_.size());
    std::ranges::copy(model.table.subspan(first, width()), tables_.begin());
  }

  // False if a value is too far from the mean, or is not finite.
  bool Quantise(ByteSpan row) {
    for (size_t column = 0; column < width(); ++column) {
      const float value = LoadElement(dtype_, &row[column * ElementBytes(dtype_)]) * scales_[column];
      const float steps = std::nearbyint((value - mean_[column]) / step_[column]);
      if (!(std::abs(steps) <= INT16_MAX)) return false;
      symbols_[column] = static_cast<int16_t>(steps);
    }
    return true;
  }

  [[nodiscard]] Bytes Dequantise() const {
    Bytes row(width() * ElementBytes(dtype_));
    for (size_t column = 0; column < width(); ++column) {
      const float value = std::fma(static_cast<float>(symbols_[column]), step_[column], mean_[column]);
      StoreElement(value / scales_[column], dtype_, &row[column * ElementBytes(dtype_)]);
    }
    return row;
  }

  std::array<rans::Row, 1> rows() {
    return {{{symbols_.data(), tables_.data(), 0, kLastSymbolTable, static_cast<uint32_t>(symbols_.size())}}};
  }

 private:
  [[nodiscard]] size_t width() const { return scales_.size(); }

  DType dtype_;
  std::vector<float> scales_;
  std::span<const float> mean_;
  std::span<const float> step_;
  std::vector<int16_t> symbols_;
  std::vector<uint8_t> tables_;
};

bool IsCoded(const Coding& coding, const KvSlice& slice) {
  return slice.range.begin == 0 && !coding.profile->first_token().mean.empty();
}

}  // namespace

std::optional<Bytes> EncodeFirstToken(const Coding& coding, const KvSlice& slice, ByteSpan row) {
  if (!IsCoded(coding, slice)) return std::nullopt;
  FirstRow first(coding, slice);
  if (!first.Quantise(row)) return std::nullopt;
  Bytes stream;
  coding.backend->EncodeSymbols(coding.quality->tables, first.rows()).AppendTo(stream);
  return stream.size() < row.size() ? std::optional(std::move(stream)) : std::nullopt;
}

Result<Bytes> DecodeFirstToken(const Coding& coding, const KvSlice& slice, FieldReader& reader) {
  if (!IsCoded(coding, slice)) return Damaged("the payload codes a first token that its frame or its profile lacks");
  const ByteSpan stream = rans::Cursor::Delimit(reader);
  if (reader.overran()) return Damaged("the first token is cut short");
  Result<rans::Cursor> cursor = rans::Cursor::Open(stream);
  KVTRIE_RETURN_IF_ERROR(cursor.status());
  FirstRow first(coding, slice);
  coding.backend->DecodeSymbols(coding.quality->tables, *cursor, first.rows());
  if (!cursor->finished()) return Damaged("the first token's entropy stream does not end with its symbols");
  return first.Dequantise();
}

size_t ShrinkFirstToken(const Coding& coding, const KvSlice& slice, size_t start, std::span<uint8_t> frame) {
  if (!IsCoded(coding, slice)) return 0;
  const std::span<uint8_t> row =
      frame.subspan(start + kOpeningBytes, slice.geometry->Width(slice.part.layer_begin, slice.part.layer_end) *
                                               ElementBytes(slice.view->dtype));
  const std::optional<Bytes> stream = EncodeFirstToken(coding, slice, row);
  if (!stream) return 0;
  frame[start] = kShrunkPayloadVersion;
  std::copy_backward(frame.begin(), row.begin(), std::ranges::copy_backward(*stream, row.end()).out);
  return row.size() - stream->size();
}

}  // namespace kvtrie::predictive
