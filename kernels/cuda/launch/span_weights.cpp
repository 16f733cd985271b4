#include "kernels/cuda/launch/span_weights.h"

#include <cmath>

#include "kernels/cuda/device/predictive_decode.h"
#include "kernels/cuda/launch/frame_tables.h"

namespace kvtrie::cuda {
namespace {

using predictive::kHiddenUnits;
using Indices = std::vector<uint32_t>;

uint32_t Padded(size_t count) { return static_cast<uint32_t>(RoundUp(count, kProductUnit)); }

std::vector<float> Chosen(std::span<const float> values, const Indices& indices, float factor = 1) {
  std::vector<float> chosen(indices.size());
  std::ranges::transform(indices, chosen.begin(), [=](uint32_t index) { return values[index] * factor; });
  return chosen;
}

float LargestMagnitude(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

// A piece of a matrix, and where in a DeviceMatrix it goes.
struct Placement {
  uint32_t outputs = 0;
  uint32_t inputs = 0;
  const Indices* column_of_output = nullptr;
  const Indices* row_of_input = nullptr;
  std::vector<float> scale;
  uint32_t first_output = 0;
  uint32_t first_input = 0;
};

// Puts things in the memory that stays.
class Resident {
 public:
  Resident(Arena& arena, Queue& queue) : arena_(&arena), queue_(&queue) {}

  // It waits for the copy, since the values may be a temporary. The queue keeps any failure.
  template <typename Range>
  const auto* Keep(const Range& values) {
    using T = std::ranges::range_value_t<Range>;
    T* const kept = arena_->Take<T>(values.size());
    queue_->Copy(kept, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice);
    std::ignore = queue_->Finish();
    return kept;
  }

  DeviceMatrix Zeros(Number number, size_t outputs, size_t inputs) {
    const size_t bytes = size_t{Padded(outputs)} * Padded(inputs) * BytesOf(number);
    auto* const data = arena_->Take<uint8_t>(bytes);
    queue_->Clear(data, bytes);
    return {data, number, Padded(outputs), Padded(inputs), Padded(inputs)};
  }

  // Without weights, the scales themselves become two inputs.
  void Place(const Weights* weights, const Placement& place, const DeviceMatrix& matrix) {
    if (place.outputs == 0 || place.inputs == 0) return;
    const Queue::Level level = queue_->level();
    const size_t offset = (size_t{place.first_output} * matrix.stride + place.first_input) * BytesOf(matrix.number);
    RepackArgs args = {.column_of_output = place.column_of_output ? queue_->Upload(*place.column_of_output) : nullptr,
                       .row_of_input = place.row_of_input ? queue_->Upload(*place.row_of_input) : nullptr,
                       .outputs = place.outputs,
                       .inputs = place.inputs,
                       .scale = place.scale.empty() ? nullptr : queue_->Upload(place.scale),
                       .number = matrix.number,
                       .to = static_cast<uint8_t*>(const_cast<void*>(matrix.data)) + offset,
                       .stride = matrix.stride};
    if (weights == nullptr) {
      queue_->Launch(RepackConstants, CeilDivide(place.outputs, kBlockThreads), kBlockThreads, args);
    } else {
      auto* const packed = queue_->Take<uint8_t>(weights->bytes().size());
      queue_->Copy(packed, weights->data, weights->bytes().size(), cudaMemcpyHostToDevice);
      args.from = {packed, weights->rows, weights->columns};
      queue_->Launch(Repack, place.outputs, kBlockThreads, args);
    }
    if (queue_->Finish().ok()) queue_->Rewind(level);
  }

  DeviceMatrix Matrix(Number number, const Weights& weights, const Placement& place) {
    const DeviceMatrix matrix = Zeros(number, place.outputs, place.inputs);
    Place(&weights, place, matrix);
    return matrix;
  }

 private:
  static size_t BytesOf(Number number) { return number == Number::kInt8 ? 1 : 2; }

  Arena* arena_;
  Queue* queue_;
};

// Walks through the values of a span, group after group.
class ColumnLister {
 public:
  ColumnLister(const Geometry& geometry, std::span<const Part> own) : geometry_(&geometry), own_(own) {}

  // Lists the rank's own columns of the next group, and where each lies in a row of the whole group.
  void List(const GroupModel& model, std::vector<Column>& columns, Indices& in_group) {
    uint32_t next = 0;
    for (uint32_t index = model.layer_begin; index < model.layer_end; ++index) {
      const LayerGeometry& layer = geometry_->layers[index];
      for (uint32_t head = 0; head < (layer.value_dim == 0 ? 1 : 2) * layer.heads; ++head, ++slot_) {
        const bool keys = head < layer.heads;
        const bool own = HasHead(own_, index, head % layer.heads);
        for (uint32_t dim = 0; dim < (keys ? layer.key_dim : layer.value_dim); ++dim, ++next) {
          if (!own) continue;
          columns.push_back(keys ? KeyColumn(layer.rope, dim) : Column{slot_, dim});
          in_group.push_back(next);
        }
      }
    }
  }

  [[nodiscard]] const std::vector<float>& frequencies() const { return frequencies_; }

 private:
  Column KeyColumn(const Rope& rope, uint32_t dim) {
    const auto pairs = static_cast<uint32_t>(rope.frequencies.size());
    if (dim >= 2 * pairs) return {slot_, dim};
    if (rope_ != &rope) {
      rope_ = &rope;
      first_pair_ =
          static_cast<uint32_t>(std::ranges::search(frequencies_, rope.frequencies).begin() - frequencies_.begin());
      if (first_pair_ == frequencies_.size())
        frequencies_.insert(frequencies_.end(), rope.frequencies.begin(), rope.frequencies.end());
      frequencies_.resize(RoundUp(frequencies_.size(), 2));  // Two turns are one load.
    }
    if (rope.pairing == RopePairing::kNeighbours) return {slot_, dim, dim % 2 == 0 ? 1 : -1, first_pair_ + dim / 2};
    return {slot_, dim, (dim < pairs ? 1 : -1) * static_cast<int32_t>(pairs), first_pair_ + dim % pairs};
  }

  const Geometry* geometry_;
  std::span<const Part> own_;
  uint32_t slot_ = 0;
  std::vector<float> frequencies_;
  const Rope* rope_ = nullptr;
  uint32_t first_pair_ = 0;
};

Turning TurningOf(std::span<const Column> columns, size_t first_column) {
  if (first_column + 8 > columns.size()) return Turning::kIrregular;
  const Column& first = columns[first_column];
  const bool neighbours = first.apart == 1;
  bool holds = first.dim % 8 == 0 && first.pair % 2 == 0 && (neighbours || first.apart % 8 == 0);
  for (uint32_t index = 1; index < 8; ++index) {
    const Column& column = columns[first_column + index];
    holds = holds && column.slot == first.slot && column.apart == (neighbours && index % 2 == 1 ? -1 : first.apart) &&
            (first.apart == 0 || column.pair == first.pair + (neighbours ? index / 2 : index));
  }
  if (!holds) return Turning::kIrregular;
  if (first.apart == 0) return Turning::kNone;
  return neighbours ? Turning::kNeighbours : Turning::kHalves;
}

// The first half of each run of like octets in a slot pairs with the second, as RoPE's halves do.
std::vector<OctetPair> PairOctets(std::span<const Column> columns) {
  std::vector<OctetPair> pairs;
  for (uint32_t begin = 0, end = 8; begin < Padded(columns.size()); begin = std::exchange(end, end + 8)) {
    const Turning turning = TurningOf(columns, begin);
    while (turning != Turning::kIrregular && TurningOf(columns, end) == turning &&
           columns[end].slot == columns[begin].slot)
      end += 8;
    const uint32_t half = 8 * CeilDivide(end - begin, 16);
    for (uint32_t first = begin; first < begin + half; first += 8)
      pairs.push_back({first, first + half < end ? first + half : first, turning});
  }
  return pairs;
}

void KeepSlotTables(const rans::Tables& tables, Resident& resident, SpanTables& kept) {
  std::vector<SlotIndex> index(1);
  std::vector<uint32_t> entries;
  for (uint32_t slot = 0; slot < 32 * SlotIndex::kWords; ++slot) {
    const auto entry = static_cast<uint32_t>(tables.by_slot()[slot]);
    if (slot % 32 == 0) index[0].first_entry[slot / 32] = static_cast<uint16_t>(entries.size());
    if ((entry >> 12) % rans::kSlots != 0) continue;
    index[0].starts[slot / 32] |= 1U << slot % 32;
    entries.push_back(slot % rans::kSlots | entry % rans::kSlots << 12 | entry >> 24 << 24);
  }
  kept.slot_index = resident.Keep(index);
  kept.entries = resident.Keep(entries);
}

std::vector<LetterCode> LetterCodesOf(const rans::Tables& tables) {
  std::vector<LetterCode> codes(size_t{predictive::kTables} * rans::kLetters);
  for (size_t index = 0; index < codes.size(); ++index) {
    const size_t escape = index - index % rans::kLetters + rans::kEscapeLetter;
    const bool escapes = index == escape || (tables.by_letter()[index] & 0xFFFF) == 0;
    const auto entry = static_cast<uint32_t>(tables.by_letter()[escapes ? escape : index]);
    codes[index] = {entry & 0xFFFF, entry >> 16, escapes};
  }
  return codes;
}

// The three matrices of a decoder become one, at a common scale that half precision has the range for.
DeviceMatrix KeepSynthesis(const GroupModel& model, const SpanWeights& span, uint32_t widest, const Indices& own,
                           Resident& resident) {
  constexpr float kLargestWeight = 1 << 14;
  const auto outputs = static_cast<uint32_t>(own.size());
  const uint32_t features = span.tables.feature_count;
  const float step = span.tables.step;
  const float scale = std::max({Weights::kBias * LargestMagnitude(model.predictor.scale),
                                Weights::kBias * LargestMagnitude(model.synthesis.scale) * step,
                                LargestMagnitude(model.mean) / kMeanFactor, 1e-20F}) /
                      kLargestWeight;
  DeviceMatrix matrix = resident.Zeros(Number::kHalf, outputs, span.lead + widest);
  matrix.scale = scale;
  resident.Place(&model.predictor.weights,
                 {outputs, features, &own, nullptr, Chosen(model.predictor.scale, own, 1 / scale)}, matrix);
  resident.Place(
      nullptr, {outputs, kMeanRows, nullptr, nullptr, Chosen(model.mean, own, 1 / (scale * kMeanFactor)), 0, features},
      matrix);
  resident.Place(&model.synthesis.weights,
                 {outputs, predictive::kRefinedColumns + widest, &own, nullptr,
                  Chosen(model.synthesis.scale, own, step / scale), 0, span.lead - predictive::kRefinedColumns},
                 matrix);
  return matrix;
}

AnalysisTables KeepAnalysis(const GroupModel& model, const GroupTuning& tuning, const Indices& own, Resident& resident,
                            GroupWeights& group) {
  const auto inputs = static_cast<uint32_t>(own.size());
  const auto surveyed = static_cast<uint32_t>(model.survey.weights.columns);
  group.predictor = resident.Matrix(Number::kInt8, model.predictor.weights,
                                    {inputs, static_cast<uint32_t>(model.predictor.weights.rows), &own});
  group.analysis = resident.Zeros(Number::kBFloat, Padded(surveyed) + group.tables.widest, inputs);
  resident.Place(&model.survey.weights, {surveyed, inputs, nullptr, &own}, group.analysis);
  resident.Place(&model.analysis.weights, {group.tables.widest, inputs, nullptr, &own, {}, Padded(surveyed)},
                 group.analysis);
  const GroupImportance& importance = model.importance;
  const auto negated_and_scaled = [&](std::span<const float> values) {
    std::vector<float> terms = Chosen(values, own, -1);
    std::ranges::transform(terms, Chosen(model.input_scale, own), terms.begin(), std::multiplies());
    return resident.Keep(terms);
  };
  return {.by_value = resident.Keep(Chosen(model.input_scale, own)),
          .by_prediction = negated_and_scaled(model.predictor.scale),
          .offset_of_residual = negated_and_scaled(model.mean),
          .survey_scale = resident.Keep(model.survey.scale),
          .analysis_scale = resident.Keep(model.analysis.scale),
          .rounding_noise = resident.Keep(model.rounding_noise),
          .allowed_error = resident.Keep(tuning.allowed_error),
          .probes = surveyed - kHiddenUnits,
          .bias = resident.Keep(importance.bias),
          .energy = resident.Keep(importance.energy),
          .output = resident.Keep(importance.output),
          .by_distance = resident.Keep(importance.by_distance),
          .distances = static_cast<uint32_t>(importance.by_distance.size()),
          .offset = importance.offset,
          .floor = importance.floor};
}

GroupWeights KeepCoefficientTables(const GroupModel& model, const GroupTuning& tuning, Resident& resident) {
  GroupWeights group = {
      .tables = {.width = static_cast<uint32_t>(model.mean.size()),
                 .widest = static_cast<uint32_t>(std::ranges::max(tuning.columns_by_level)),
                 .spread = resident.Keep(tuning.spread),
                 .taps = resident.Keep(std::span(tuning.taps.data, tuning.taps.rows * tuning.taps.stride)),
                 .tap_stride = static_cast<uint32_t>(tuning.taps.stride),
                 .chain_rows = static_cast<uint32_t>(model.chain.rows),
                 .chain_scale = resident.Keep(tuning.chain_scale),
                 .chain_gain = resident.Keep(tuning.chain_gain)}};
  std::ranges::copy(tuning.columns_by_level, group.tables.columns.begin());
  group.chain = resident.Matrix(Number::kInt8, model.chain, {group.tables.widest, group.tables.chain_rows});
  return group;
}

void KeepEncoderTables(const SpanModel& model, const std::vector<AnalysisTables>& analyses, Resident& resident,
                       SpanWeights& span) {
  span.token_importance =
      resident.Matrix(Number::kInt8, model.token_importance.weights, {kHiddenUnits, span.tables.feature_count});
  span.encoder = {.groups = resident.Keep(analyses),
                  .token_importance_scale = resident.Keep(model.token_importance.scale),
                  .position_importance = resident.Keep(model.position_importance),
                  .signature_scale = resident.Keep(model.signature.scale),
                  .token_signatures = resident.Keep(model.token_signatures.bytes()),
                  .token_penalty = resident.Keep(model.token_penalty)};
}

void KeepSpan(const SpanModel& model, const QualityTuning& tuning, Direction direction, const Geometry& geometry,
              Resident& resident, SpanWeights& span) {
  ColumnLister lister(geometry, span.own);
  std::vector<GroupTables> tables;
  std::vector<AnalysisTables> analyses;
  for (size_t index = model.group_begin; index < model.group_end; ++index) {
    const GroupModel& group_model = span.profile->groups()[index];
    std::vector<Column> columns;
    Indices own;
    lister.List(group_model, columns, own);
    GroupWeights& group = span.groups.emplace_back(KeepCoefficientTables(group_model, tuning.groups[index], resident));
    group.tables.first_column = tables.empty() ? 0 : tables.back().first_column + tables.back().width;
    group.tables.own = resident.Keep(columns);
    const std::vector<OctetPair> octet_pairs = PairOctets(columns);
    group.tables.octet_pairs = resident.Keep(octet_pairs);
    group.tables.octet_pair_count = static_cast<uint32_t>(octet_pairs.size());
    group.tables.own_width = static_cast<uint32_t>(own.size());
    group.tables.own_stride = Padded(own.size());
    group.tables.first_chained = span.tables.chained_stride;
    group.tables.chained = index + 1 < model.group_end ? group_model.chained_columns : 0;
    span.tables.chained_stride += group.tables.chained;
    tables.push_back(group.tables);

    if (direction == Direction::kDecode) {
      group.synthesis = KeepSynthesis(group_model, span, group.tables.widest, own, resident);
      continue;
    }
    analyses.push_back(KeepAnalysis(group_model, tuning.groups[index], own, resident, group));
    if (index == model.group_begin) {
      span.signature = resident.Matrix(Number::kBFloat, model.signature.weights,
                                       {predictive::kSignatureUnits, group.tables.own_width, nullptr, &own});
    }
  }
  span.tables.groups = resident.Keep(tables);
  span.tables.group_count = static_cast<uint32_t>(tables.size());
  span.tables.frequencies = resident.Keep(lister.frequencies());
  span.tables.pairs = static_cast<uint32_t>(lister.frequencies().size());
  if (direction == Direction::kEncode) KeepEncoderTables(model, analyses, resident, span);
}

}  // namespace

std::vector<SpanWeights> LoadSpanWeights(const CodecSpec& codec, Direction direction, const AcceleratorOptions& rank,
                                         Arena& arena, Queue& queue) {
  Resident resident(arena, queue);
  const Profile& profile = *codec.profile;
  const QualityTuning& tuning = profile.tuning(codec.quality);
  const MatrixView<const int8_t> features = profile.token_features();
  SpanWeights common = {
      .profile = &profile,
      .own = direction == Direction::kEncode ? rank.written : rank.held,
      .tables = {.features = resident.Keep(std::span(features.data, features.rows * features.columns)),
                 .feature_count = static_cast<uint32_t>(features.columns),
                 .vocabulary = static_cast<uint32_t>(features.rows),
                 .quality = static_cast<uint8_t>(codec.quality),
                 .step = tuning.step},
      .lead = Padded(features.columns + kMeanRows) + predictive::kRefinedColumns};
  if (direction == Direction::kEncode) {
    common.tables.letter_codes = resident.Keep(LetterCodesOf(tuning.tables));
  } else {
    KeepSlotTables(tuning.tables, resident, common.tables);
  }

  const std::vector<Part> parts = profile.Parts();
  std::vector<SpanWeights> spans(parts.size(), common);
  for (size_t index = 0; index < spans.size(); ++index) {
    if (std::ranges::any_of(rank.held, [&](const Part& held) { return held.Overlap(parts[index]).area() > 0; }))
      KeepSpan(profile.spans()[index], tuning, direction, profile.WithRope(rank.geometry), resident, spans[index]);
  }
  return spans;
}

}  // namespace kvtrie::cuda
