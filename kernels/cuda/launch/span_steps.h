// What the launchers of the codec predictive have in common.
#pragma once

#include "kernels/cuda/launch/frame_tables.h"
#include "kernels/cuda/launch/span_weights.h"

namespace kvtrie::cuda {

inline dim3 WarpForEachRow(uint32_t frames, uint32_t depth = 1) { return {kBlockTokens / kBlockWarps, frames, depth}; }

inline dim3 ThreadForEachColumn(uint32_t columns, uint32_t frames, uint32_t depth = 1) {
  return {CeilDivide(columns, kBlockThreads), frames, depth};
}

inline dim3 ThreadForEachOctetPair(uint32_t pairs, uint32_t tile_rows, uint32_t frames, uint32_t depth = 1) {
  return {CeilDivide(pairs, kBlockThreads) * (kBlockTokens / tile_rows), frames, depth};
}

inline dim3 WarpForEachStream(uint32_t frames, uint32_t depth = 1) {
  return {predictive::kMaxStreams / kBlockStreams, frames, depth};
}

// The ids of the frames' wanted rows, as [frame][row].
inline std::vector<uint32_t> IdsOfRows(std::span<const FrameJob> jobs, size_t frames) {
  std::vector<uint32_t> ids(frames * kBlockTokens);
  for (size_t index = 0; index < jobs.size(); ++index) {
    const TokenRange coded = predictive::Coded({jobs[index].slice.range.begin, jobs[index].stop});
    std::ranges::copy(jobs[index].slice.prompt.subspan(coded.begin, coded.size()), &ids[index * kBlockTokens]);
  }
  return ids;
}

// Predicts a group's first `columns` coefficients from those of the groups before.
inline void LaunchChain(Queue& queue, const SpanBatch& args, const GroupWeights& group, uint32_t frames,
                        uint32_t columns) {
  queue.Multiply({args.chained + group.tables.first_chained - group.tables.chain_rows, size_t{frames} * kBlockTokens,
                  args.span.chained_stride, group.chain.First(columns, group.tables.chain_rows), args.sums,
                  args.sum_stride});
}

}  // namespace kvtrie::cuda
