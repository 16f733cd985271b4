#pragma once

#include "kernels/cuda/launch/bands.h"
#include "kernels/cuda/launch/frame_tables.h"
#include "kernels/cuda/launch/span_weights.h"

namespace kvtrie::cuda {

// The launchers that encode predictive frames of one span. The guard runs on the host between them, so they are three.
//
// With several ranks in the queue, all give the same slices, and the constructor and Emit are collective. Each rank
// then finishes its own run of the frames, which may be empty. A lone rank analyses, in each attempt, only the columns
// that a row sends. Ranks sum all columns beforehand, so that their attempts need no collective.
class SpanEncoder {
 public:
  // Launches the transforms of from 1 to kMaxBatchFrames frames. It takes all the scratch that the others need.
  SpanEncoder(Queue& queue, const SpanWeights& weights, std::span<const KvSlice> slices,
              uint64_t product_overhead = kProductOverhead);

  [[nodiscard]] size_t first_own() const { return first_own_; }
  [[nodiscard]] size_t own_count() const { return encoded_.rooms.size(); }
  [[nodiscard]] const Encoded& encoded() const { return encoded_; }

  // Quantises those of its own frames that have a boost. A lone rank waits for their levels on the way. Once the queue
  // has finished, the two below are valid.
  void Attempt(std::span<const Boost> boosts);
  [[nodiscard]] const Findings& findings(size_t own) const { return findings_[own]; }
  [[nodiscard]] bool finite(size_t own) const { return reports_[own].status == FrameStatus::kOk; }

  // Writes the last attempt at those that have a boost, and reports the others as refused. The queue must have
  // finished.
  void Emit(std::span<const Boost> accepted);

 private:
  std::vector<FrameJob> PlanJobs(std::span<const KvSlice> slices);
  void UploadTerms(std::span<const FrameJob> jobs);
  void TakeScratch();
  void LaunchStandIns();
  void LaunchTransforms();
  void LaunchResiduals(const DeviceMatrix& matrix, float* out, size_t stride);
  void UploadBoosts(std::span<const Boost> boosts);
  std::vector<std::vector<Band>> SortRows(std::span<const Boost> boosts);
  void LaunchAnalysis(std::span<const Band> bands);

  [[nodiscard]] bool has_others() const { return frames_ > share_; }
  [[nodiscard]] size_t own_rows() const { return size_t{share_} * kBlockTokens; }

  Queue* queue_;
  const SpanWeights* weights_;
  uint32_t share_;   // The frames of each rank, with padding.
  uint32_t frames_;  // Those of all ranks.
  size_t first_own_;
  uint64_t product_overhead_;
  bool has_stand_ins_ = false;
  std::vector<uint32_t> coded_rows_;  // By frame.
  EncodeArgs all_;
  EncodeArgs own_;
  float* transformed_ = nullptr;
  int16_t* symbols_ = nullptr;
  uint16_t* residuals_ = nullptr;
  size_t residuals_apart_ = 0;  // From one group's to the next.
  float* coefficients_ = nullptr;
  uint32_t* positions_ = nullptr;
  Boost* boosts_ = nullptr;
  Encoded encoded_;

  // Pinned.
  Boost* staged_boosts_ = nullptr;
  uint8_t* staged_levels_ = nullptr;
  uint32_t* staged_positions_ = nullptr;
  Findings* findings_ = nullptr;
  Report* reports_ = nullptr;
};

}  // namespace kvtrie::cuda
