#include "kernels/cuda/launch/plain.h"

#include <set>

#include "kernels/cuda/device/exact.h"
#include "kernels/cuda/device/raw.h"
#include "kernels/cuda/device/turbo.h"
#include "kernels/format/turbo.h"

namespace kvtrie::cuda {
namespace {

// No payload is longer than its elements, with a scale and a padded byte of each plane for every vector.
size_t RoomFor(const KvSlice& slice) {
  size_t bytes = sizeof(uint32_t);
  for (uint32_t index = slice.part.layer_begin; index < slice.part.layer_end; ++index) {
    const LayerGeometry& layer = slice.geometry->layers[index];
    const size_t heads = std::min(slice.part.head_end, layer.heads) - std::min(slice.part.head_begin, layer.heads);
    const size_t head_bytes =
        (layer.key_dim + layer.value_dim) * ElementBytes(slice.view->dtype) + 2 * sizeof(uint16_t);
    bytes += heads * (head_bytes * slice.range.size() + size_t{2} * TurboWidths::kWidest);
  }
  return RoundUp(bytes, sizeof(uint64_t));
}

ExactArgs ExactArgsFor(Queue& queue, const FrameTables& tables, Direction direction) {
  const size_t chunks = size_t{tables.frames} * tables.most_slots;
  ExactArgs args = {.batch = tables.batch,
                    .chunks = queue.Take<Chunk>(chunks),
                    .most_slots = tables.most_slots,
                    .widest = tables.widest};
  if (direction == Direction::kDecode) return args;
  args.references = queue.Take<uint8_t>(size_t{tables.frames} * tables.widest + sizeof(uint32_t));
  args.before = queue.Take<TierCounts>(chunks * kBlockWarps);
  return args;
}

TurboArgs TurboArgsFor(Queue& queue, const FrameTables& tables, const Geometry& geometry, TurboWidths widths) {
  std::set<uint32_t> dims;
  for (const LayerGeometry& layer : geometry.layers) dims.insert({layer.key_dim, layer.value_dim});
  dims.erase(0);
  std::vector<TurboRotation> rotations;
  for (const uint32_t dim : dims) {
    const turbo::Rotation rotation(dim);
    rotations.push_back({queue.Upload(std::vector(rotation.gains().begin(), rotation.gains().end())), dim,
                         static_cast<uint32_t>(rotation.stages())});
  }
  const auto upload = [&](int bits) {
    const std::span<const float> magnitudes = turbo::Magnitudes(bits);
    return queue.Upload(std::vector(magnitudes.begin(), magnitudes.end()));
  };
  return {tables.batch, queue.Upload(rotations), upload(widths.keys), upload(widths.values), widths};
}

dim3 BlockForEachSlot(const FrameTables& tables) { return {tables.most_slots, tables.frames}; }
dim3 WarpForEachSlot(const FrameTables& tables) { return {CeilDivide(tables.most_slots, kBlockWarps), tables.frames}; }

}  // namespace

bool HasPlainKernels(const CodecSpec& codec, const Geometry& geometry) {
  if (codec.id != CodecId::kTurbo) return codec.id == CodecId::kRaw || codec.id == CodecId::kExact;
  return std::ranges::all_of(geometry.layers, [](const LayerGeometry& layer) {
    return std::max(layer.key_dim, layer.value_dim) <= kMaxTurboDim;
  });
}

Encoded LaunchPlainEncode(Queue& queue, const CodecSpec& codec, std::span<const KvSlice> slices) {
  const Geometry& geometry = *slices.front().geometry;
  size_t all_rooms = 0;
  for (const KvSlice& slice : slices) all_rooms += RoomFor(slice);
  uint8_t* next = codec.id == CodecId::kRaw ? queue.Take<uint8_t>(all_rooms) : queue.Zeros<uint8_t>(all_rooms);
  Encoded encoded;
  std::vector<FrameJob> jobs;
  jobs.reserve(slices.size());
  for (const KvSlice& slice : slices) {
    jobs.push_back({slice, slice.range.end, encoded.rooms.emplace_back(next, RoomFor(slice))});
    next += encoded.rooms.back().size();
  }
  const FrameTables tables = UploadFrames(queue, jobs, std::array{geometry.whole()});
  encoded.reports = tables.batch.reports;

  if (codec.id == CodecId::kRaw) {
    queue.Launch(GatherRaw, BlockForEachSlot(tables), kBlockThreads, tables.batch);
  } else if (codec.id == CodecId::kExact) {
    const ExactArgs args = ExactArgsFor(queue, tables, Direction::kEncode);
    queue.Launch(MeasureChunks, BlockForEachSlot(tables), kBlockThreads, args);
    queue.Launch(WriteChunks, BlockForEachSlot(tables), kBlockThreads, args);
  } else {
    queue.Launch(EncodeVectors, BlockForEachSlot(tables), kBlockThreads,
                 TurboArgsFor(queue, tables, geometry, codec.widths));
  }
  return encoded;
}

const Report* LaunchPlainDecode(Queue& queue, const CodecSpec& codec, std::span<const FrameJob> jobs,
                                std::span<const Part> held) {
  const FrameTables tables = UploadFrames(queue, jobs, held);
  if (codec.id == CodecId::kRaw) {
    queue.Launch(ScatterRaw, BlockForEachSlot(tables), kBlockThreads, tables.batch);
  } else if (codec.id == CodecId::kExact) {
    const ExactArgs args = ExactArgsFor(queue, tables, Direction::kDecode);
    queue.Launch(CheckChunks, WarpForEachSlot(tables), kBlockThreads, args);
    queue.Launch(DecodeChunks, BlockForEachSlot(tables), kBlockThreads, args);
  } else {
    const TurboArgs args = TurboArgsFor(queue, tables, *jobs.front().slice.geometry, codec.widths);
    queue.Launch(CheckVectors, BlockForEachSlot(tables), kBlockThreads, args);
    queue.Launch(DecodeVectors, BlockForEachSlot(tables), kBlockThreads, args);
  }
  return tables.batch.reports;
}

}  // namespace kvtrie::cuda
