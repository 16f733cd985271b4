#include "kernels/format/profile.h"

#include <algorithm>
#include <cmath>

#include "kernels/format/predictive.h"

namespace kvtrie {
namespace {

constexpr uint64_t kAny = TensorReader::kAnySize;

// A model cast to bfloat16 as a whole rounds its table of frequencies by up to 2^-8.
constexpr float kFrequencyTolerance = 0.005F;

template <typename T>
bool AllWithin(std::span<const T> values, T lowest, T highest) {
  T least = lowest;
  T most = highest;
  for (const T value : values) {
    least = std::min(least, value);
    most = std::max(most, value);
  }
  return least == lowest && most == highest;
}

std::span<const float> ReadFinite(TensorReader& reader, const std::string& name, uint64_t size) {
  const std::span<const float> values = reader.Vector<float>(name, size);
  reader.Require(std::ranges::all_of(values, [](float value) { return std::isfinite(value); }), name, "is not finite");
  return values;
}

std::span<const uint8_t> ReadBelow(TensorReader& reader, const std::string& name, uint64_t size, int limit) {
  const std::span<const uint8_t> values = reader.Vector<uint8_t>(name, size);
  reader.Require(AllWithin<uint8_t>(values, 0, static_cast<uint8_t>(limit - 1)), name, "is out of range");
  return values;
}

ScaledMatrix ReadScaled(TensorReader& reader, const std::string& name, uint64_t rows, uint64_t columns) {
  const MatrixView<const int8_t> weights = reader.Matrix<int8_t>(name, rows, columns);
  reader.Require(
      AllWithin<int8_t>({weights.data, weights.rows * weights.columns}, predictive::kMinWeight, predictive::kMaxWeight),
      name, "has weights of more than seven bits");
  return {weights, ReadFinite(reader, name + "_scale", weights.columns)};
}

bool SameRotation(const Rope& one, const Rope& other) {
  const auto close = [](float left, float right) {
    return std::abs(left - right) <= kFrequencyTolerance * std::abs(left) + 1e-7F;
  };
  return one.pairing == other.pairing && close(one.gain, other.gain) &&
         std::ranges::equal(one.frequencies, other.frequencies, close);
}

}  // namespace

Result<std::shared_ptr<const Profile>> Profile::Make(ProfileSource source) {
  const std::shared_ptr<Profile> profile(new Profile(std::move(source)));
  TensorReader reader(profile->source_.tensors);
  profile->ReadLayers(reader);
  KVTRIE_RETURN_IF_ERROR(reader.status());
  KVTRIE_RETURN_IF_ERROR(Validate(profile->geometry_));

  profile->head_levels_ = ReadBelow(reader, "head_levels", kAny, predictive::kLevels);
  profile->tail_levels_ = ReadBelow(reader, "tail_levels", kAny, predictive::kLevels);
  profile->token_features_ = reader.Matrix<int8_t>("token_features", kAny, kAny);
  reader.Require(profile->token_features_.columns > 0 && profile->token_features_.columns <= predictive::kMaxColumns,
                 "token_features", "has too few or too many columns");
  profile->ReadGroups(reader);
  for (const Quality quality : kLossyQualities) KVTRIE_RETURN_IF_ERROR(profile->ReadTuning(reader, quality));
  return std::shared_ptr<const Profile>(profile);
}

void Profile::ReadLayers(TensorReader& reader) {
  const MatrixView<const int32_t> layers = reader.Matrix<int32_t>("layers", kAny, 5);
  const std::span<const float> gains = ReadFinite(reader, "rope_gains", layers.rows);
  std::span<const float> frequencies = ReadFinite(reader, "rope_frequencies", kAny);
  for (size_t index = 0; index < gains.size(); ++index) {
    const auto field = [&](size_t column) { return static_cast<uint32_t>(layers.Row(index)[column]); };
    const uint32_t pairs = field(3);
    reader.Require(pairs <= frequencies.size() && field(4) <= 1, "layers", "describes an impossible RoPE");
    if (!reader.status().ok()) return;
    const Rope rope = {
        {frequencies.begin(), frequencies.begin() + pairs}, static_cast<RopePairing>(field(4)), gains[index]};
    geometry_.layers.push_back({field(0), field(1), field(2), rope});
    frequencies = frequencies.subspan(pairs);
  }
}

void Profile::ReadGroups(TensorReader& reader) {
  uint32_t begin = 0;
  for (const int32_t stored_end : reader.Vector<int32_t>("group_ends", kAny)) {
    const auto end = static_cast<uint32_t>(stored_end);
    if (end <= begin || end > geometry_.layers.size()) {
      reader.Require(false, "group_ends", "is out of order or past the last layer");
      return;
    }
    const uint64_t width = geometry_.Width(begin, end);
    reader.Require(width <= kMaxLayerValues, "group_ends", "makes a group too wide");

    const std::string prefix = Concat("group", groups_.size(), '.');
    const ScaledMatrix analysis = ReadScaled(reader, prefix + "analysis", width, kAny);
    const size_t columns = analysis.weights.columns;
    reader.Require(columns <= predictive::kMaxColumns, prefix + "analysis", "has too many columns");
    groups_.push_back(
        {.layer_begin = begin,
         .layer_end = end,
         .mean = ReadFinite(reader, prefix + "mean", width),
         .predictor = ReadScaled(reader, prefix + "predictor", token_features_.columns, width),
         .input_scale = ReadFinite(reader, prefix + "input_scale", width),
         .analysis = analysis,
         .synthesis = ReadScaled(reader, prefix + "synthesis", predictive::kRefinedColumns + columns, width)});
    begin = end;
  }
  reader.Require(begin == geometry_.layers.size(), "group_ends", "does not reach the last layer");
}

Status Profile::ReadTuning(TensorReader& reader, Quality quality) {
  const std::string prefix = Concat(QualityName(quality), '.');
  std::vector<GroupTuning> groups;
  for (const GroupModel& model : groups_) {
    const std::string name = Concat(prefix, "group", groups.size(), '.');
    const size_t columns = model.analysis.weights.columns;
    const std::span<const int32_t> by_level = reader.Vector<int32_t>(name + "columns", predictive::kLevels);
    const auto sendable = [columns](uint32_t count) {
      return count > 0 && count <= columns && count % rans::kLanes == 0;
    };
    reader.Require(std::ranges::all_of(by_level, sendable), name + "columns", "is not a usable multiple of 32");
    groups.push_back({
        .columns_by_level = by_level,
        .taps =
            reader.Matrix<int8_t>(name + "taps", uint64_t{predictive::kMatchLengths} * predictive::kContexts, columns),
        .spread = ReadBelow(reader, name + "spread", columns, predictive::kSpreads),
    });
  }
  const std::span<const float> step = ReadFinite(reader, prefix + "step", 1);
  reader.Require(!step.empty() && step[0] > 0, prefix + "step", "is not positive");
  const auto frequencies = reader.Matrix<int16_t>(prefix + "frequencies", predictive::kTables, rans::kLetters);
  KVTRIE_RETURN_IF_ERROR(reader.status());
  Result<rans::Tables> tables = rans::Tables::Make(frequencies);
  KVTRIE_RETURN_IF_ERROR(tables.status());
  tunings_.push_back({step[0], *std::move(tables), std::move(groups)});
  return {};
}

Status Profile::Fits(const Geometry& geometry) const {
  if (geometry.layers.size() != geometry_.layers.size()) {
    return Invalid("the profile is for ", geometry_.layers.size(), " layers, and the model has ",
                   geometry.layers.size());
  }
  for (size_t index = 0; index < geometry.layers.size(); ++index) {
    const LayerGeometry& ours = geometry_.layers[index];
    const LayerGeometry& theirs = geometry.layers[index];
    if (ours.heads != theirs.heads || ours.key_dim != theirs.key_dim || ours.value_dim != theirs.value_dim) {
      return Invalid("the profile is for other heads than the model has in layer ", index);
    }
    if (!SameRotation(ours.rope, theirs.rope)) {
      return Invalid("the profile was calibrated with other RoPE settings than the model has in layer ", index);
    }
  }
  return {};
}

uint8_t Profile::LevelAt(uint32_t position, uint32_t length) const {
  const auto level = [](std::span<const uint8_t> levels, uint32_t distance) {
    return distance < levels.size() ? levels[distance] : uint8_t{0};
  };
  return std::max(level(head_levels_, position), level(tail_levels_, length - 1 - position));
}

}  // namespace kvtrie
