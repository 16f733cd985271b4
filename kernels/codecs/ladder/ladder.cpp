#include "kernels/codecs/ladder/ladder.h"

#include <cmath>

#include "kernels/codecs/codec_info.h"
#include "kernels/codecs/ladder/ladder_bits.h"
#include "kernels/codecs/ladder/ladder_predictor.h"
#include "kernels/codecs/payload.h"

namespace kvtrie {
namespace ladder {
namespace {

// The planes of one frame, in the order in which they are coded.
class Walk {
 public:
  struct Plane {
    size_t index = 0;
    const PlaneModel* model = nullptr;
    uint32_t column = 0;  // Its first, in a row of the frame.
    uint32_t width = 0;
    size_t first_symbol = 0;
    uint32_t symbols = 0;  // Padded to whole steps of the stream.
  };

  Walk(const Profile& profile, const Part& part, uint32_t rows) {
    for (size_t index = size_t{2} * part.layer_begin; index < size_t{2} * part.layer_end; ++index) {
      const PlaneModel& model = profile.exact().planes[index];
      const auto width = static_cast<uint32_t>(model.mean.size());
      if (width == 0) continue;
      const auto symbols = static_cast<uint32_t>(RoundUp(size_t{width} * rows, rans::kLanes));
      planes_.push_back({index, &model, width_, width, symbols_, symbols});
      width_ += width;
      symbols_ += symbols;
    }
  }

  [[nodiscard]] std::span<const Plane> planes() const { return planes_; }
  [[nodiscard]] uint32_t width() const { return width_; }
  [[nodiscard]] size_t symbols() const { return symbols_; }

 private:
  std::vector<Plane> planes_;
  uint32_t width_ = 0;
  size_t symbols_ = 0;
};

// What both directions need for one plane.
struct Scratch {
  MatrixBuffer<float> values;
  MatrixBuffer<int32_t> fixed;
  MatrixBuffer<int32_t> floors;
  MatrixBuffer<int32_t> expected;
  MatrixBuffer<int32_t> low_counts;
  MatrixBuffer<uint32_t> low_bits;
  MatrixBuffer<uint8_t> bit_stream;
  MatrixBuffer<int16_t> symbols;
  MatrixBuffer<uint8_t> tables;
};

Scratch& ThreadScratch() {
  thread_local Scratch scratch;
  return scratch;
}

rans::Row PaddedRow(const Walk::Plane& plane, size_t rows, int16_t* symbols, uint8_t* tables) {
  std::fill(symbols + rows * plane.width, symbols + plane.symbols, int16_t{0});
  std::fill(tables + rows * plane.width, tables + plane.symbols, uint8_t{0});
  return {symbols, tables, 0, kTables - 1, plane.symbols};
}

int EnergyOf(float surprise) {
  constexpr float kLargest = (1 << kEnergyBits) - 1;
  return static_cast<int>(std::clamp(std::round(2 * std::log2(surprise)) + kUsualEnergy, 0.0F, kLargest));
}

}  // namespace
}  // namespace ladder

Status LadderCodec::Encode(const KvSlice& slice, Bytes& out) const {
  KVTRIE_RETURN_IF_ERROR(profile_->SpanOf(slice.part).status());
  const LadderOps& ops = backend_->ladder();
  const KvRows kv(*slice.geometry, *slice.view, slice.part, slice.range);
  const ladder::Precision precision = ladder::PrecisionOf(kv.dtype());
  // A frame carries its ids, so that a reader whose prompt parts from it can still decode it all.
  std::vector<Token> ids(kv.rows());
  for (uint32_t row = 0; row < kv.rows(); ++row)
    ids[row] = static_cast<Token>(slice.prompt[slice.range.begin + row] % profile_->token_features().rows);

  const ladder::Walk walk(*profile_, slice.part, kv.rows());
  ladder::Predictor predictor(*backend_, *profile_, *slice.geometry, slice.range.begin, ids, walk.width());
  ladder::Scratch& scratch = ladder::ThreadScratch();
  int16_t* const all_symbols = scratch.symbols.Shape(1, walk.symbols()).data;
  uint8_t* const all_tables = scratch.tables.Shape(1, walk.symbols()).data;
  std::vector<rans::Row> stream;
  // A row's energy takes less than a value does.
  const size_t most_bytes = (walk.symbols() + walk.planes().size() * kv.rows()) * ladder::kMostLowBytes;
  BitWriter bits(scratch.bit_stream.Shape(1, most_bytes + sizeof(uint64_t)).data);
  for (const ladder::Walk::Plane& plane : walk.planes()) {
    const MatrixView<float> values = scratch.values.Shape(kv.rows(), plane.width);
    const KvRows heads = kv.Columns(plane.column, plane.column + plane.width);
    for (const HeadSlot& slot : heads.slots())
      backend_->LoadSlot(heads, slot, 0, values.ColumnsFrom(slot.column).FirstColumns(slot.dim));
    const MatrixView<const int32_t> expected = predictor.Predict(plane.index);
    const MatrixView<int32_t> fixed = scratch.fixed.Shape(kv.rows(), plane.width);
    std::vector<int> energies(kv.rows());
    for (size_t row = 0; row < kv.rows(); ++row) {
      if (!ops.Fix(*plane.model, values.Row(row), fixed.Row(row)))
        return Invalid("the KV holds a value that is not finite");
      energies[row] = ladder::EnergyOf(ops.Surprise(*plane.model, fixed.Row(row), expected.Row(row)));
      bits.Write(static_cast<uint32_t>(energies[row]), ladder::kEnergyBits);
    }
    int32_t* const counts = scratch.low_counts.Shape(1, plane.width).data;
    uint32_t* const low_bits = scratch.low_bits.Shape(1, plane.width).data;
    for (size_t row = 0; row < kv.rows(); ++row) {
      const size_t first = plane.first_symbol + row * plane.width;
      const Rungs rungs = {scratch.floors.Shape(1, plane.width).data, scratch.expected.Shape(1, plane.width).data,
                           all_tables + first};
      ops.Place(*plane.model, precision, expected.Row(row), energies[row], rungs);
      if (!ops.Split(precision, {values.Row(row), plane.width}, rungs, all_symbols + first, counts, low_bits)) {
        return Invalid("the KV lies far outside what the profile was calibrated on");
      }
      ladder::WriteLowBits(precision, {values.Row(row), plane.width}, {rungs.floor, counts, low_bits}, bits);
    }
    stream.push_back(
        ladder::PaddedRow(plane, kv.rows(), all_symbols + plane.first_symbol, all_tables + plane.first_symbol));
    predictor.Learn(plane.index, fixed);
  }

  const size_t start = out.size();
  AppendField(out, ladder::kPayloadVersion);
  AppendField(out, kv.dtype());
  AppendBytes(out, BytesOf(std::span(ids)));
  bits.AppendTo(out);
  backend_->EncodeSymbols(profile_->exact().tables, stream).AppendTo(out);
  if (out.size() - start < kv.rows() * kv.row_bytes()) return {};
  out.resize(start);
  return Invalid("the profile does not make this KV smaller");
}

Status LadderCodec::Decode(ByteSpan payload, const KvSlice& slice, uint32_t stop) const {
  if (const Status known = profile_->SpanOf(slice.part).status(); !known.ok()) return Damaged(known.message());
  const LadderOps& ops = backend_->ladder();
  const KvRows kv(*slice.geometry, *slice.view, slice.part, {slice.range.begin, stop});
  const ladder::Precision precision = ladder::PrecisionOf(kv.dtype());
  const uint32_t rows = slice.range.size();
  FieldReader reader(payload);
  KVTRIE_RETURN_IF_ERROR(ReadVersion(reader, "exact", ladder::kPayloadVersion));
  const auto dtype = reader.Read<DType>();
  const std::vector<Token> ids = reader.ReadArray<Token>(rows);
  BitReader bits(reader);
  if (reader.overran() || dtype != kv.dtype() || std::ranges::max(ids) >= profile_->token_features().rows) {
    return Damaged("the exact payload does not have the model's dtype and vocabulary, or is cut short");
  }
  Result<rans::Cursor> cursor = rans::Cursor::Open(reader.rest());
  KVTRIE_RETURN_IF_ERROR(cursor.status());

  const ladder::Walk walk(*profile_, slice.part, rows);
  ladder::Predictor predictor(*backend_, *profile_, *slice.geometry, slice.range.begin, ids, walk.width());
  ladder::Scratch& scratch = ladder::ThreadScratch();
  // Nothing reaches the view before the whole payload has been found sound.
  float* const all_values = scratch.values.Shape(rows, walk.width()).data;
  const auto values_of = [&](const ladder::Walk::Plane& plane) {
    return MatrixView<float>{all_values + size_t{plane.column} * rows, rows, plane.width, plane.width};
  };
  for (const ladder::Walk::Plane& plane : walk.planes()) {
    const MatrixView<const int32_t> expected = predictor.Predict(plane.index);
    const MatrixView<int32_t> floors = scratch.floors.Shape(rows, plane.width);
    const MatrixView<int32_t> likeliest = scratch.expected.Shape(rows, plane.width);
    int16_t* const symbols = scratch.symbols.Shape(1, plane.symbols).data;
    uint8_t* const tables = scratch.tables.Shape(1, plane.symbols).data;
    const auto rungs_of = [&](size_t row) {
      return Rungs{floors.Row(row), likeliest.Row(row), tables + row * plane.width};
    };
    for (size_t row = 0; row < rows; ++row)
      ops.Place(*plane.model, precision, expected.Row(row), static_cast<int>(bits.Read(ladder::kEnergyBits)),
                rungs_of(row));
    backend_->DecodeSymbols(profile_->exact().tables, *cursor,
                            std::array{ladder::PaddedRow(plane, rows, symbols, tables)});
    if (cursor->overran()) break;

    const MatrixView<int32_t> fixed = scratch.fixed.Shape(rows, plane.width);
    int32_t* const counts = scratch.low_counts.Shape(1, plane.width).data;
    uint32_t* const low_bits = scratch.low_bits.Shape(1, plane.width).data;
    for (size_t row = 0; row < rows; ++row) {
      const std::span values(values_of(plane).Row(row), plane.width);
      ops.Join(precision, symbols + row * plane.width, rungs_of(row), values, counts);
      ladder::ReadLowBits(precision, bits, {floors.Row(row), counts, low_bits}, values);
      ops.FillIn(floors.Row(row), counts, low_bits, values);
      if (!ops.Fix(*plane.model, values.data(), fixed.Row(row))) return Damaged("the exact payload spells no number");
    }
    predictor.Learn(plane.index, fixed);
  }
  if (!cursor->finished() || !bits.finished()) return Damaged("the exact payload does not end with its values");

  for (const ladder::Walk::Plane& plane : walk.planes()) {
    const KvRows heads = kv.Columns(plane.column, plane.column + plane.width);
    const MatrixView<float> values = values_of(plane).Rows(0, kv.rows());
    for (const HeadSlot& slot : heads.slots())
      backend_->StoreSlot(values.ColumnsFrom(slot.column).FirstColumns(slot.dim), heads, slot, 0);
  }
  return {};
}

CodecInfo LadderCodecInfo() {
  return {.id = CodecId::kLadder,
          .name = "exact",
          .selectable = false,
          .needs_profile = true,
          .make = [](const CodecSpec& spec, const Backend& backend) -> std::shared_ptr<const Codec> {
            return std::make_shared<const LadderCodec>(backend, spec.profile);
          }};
}

}  // namespace kvtrie
