// What the option near_duplicates adds to a put. None of its trouble fails the put, which then stores in full.
#pragma once

#include <set>
#include <vector>

#include "client/core/extension.h"
#include "client/extensions/near_duplicates/base_choice.h"
#include "client/write/write_plan.h"

namespace kvtrie::near {

class NearWrite final : public WriteHook {
 public:
  // `lookup_options` is that of the put's own lookups. All must outlive it.
  NearWrite(const PipelineContext& context, const PromptWrite& write, const LookupOptions& lookup_options,
            Deadline deadline);

  // Turns segments into residuals where that pays. It may take half of the put's time.
  void BeforeSend(std::vector<SegmentWrite>& segment_writes) override;

  // Once they are stored, it leaves their bases further from eviction and expiry than they are. After kNotFound, which
  // says that a base is gone already, it makes no more residuals.
  Status AfterSend() override;

  // Posts the similarity records of the segments that were stored in full.
  uint64_t AfterSuccess() override;

 private:
  struct Coded;

  void ShrinkWave(std::span<SegmentWrite* const> segments);
  [[nodiscard]] Coded CodeBothWays(const SegmentWrite& segment, const SegmentWrite::Piece& piece,
                                   std::span<const Base> bases) const;
  [[nodiscard]] Coded CodeAgainst(Referred referred, const KeyChain& keys, const KvSlice& slice) const;
  void Adopt(SegmentWrite& segment, std::vector<Coded> pieces);

  const PipelineContext* context_;
  const PromptWrite* write_;
  const LookupOptions* lookup_options_;
  const Deadline deadline_;
  const Deadline shrink_deadline_;
  bool makes_residuals_;
  std::set<Bytes> used_bases_;
  std::vector<BlockPath> used_notes_;
  std::vector<std::pair<const KeyChain*, SegmentKey>> in_full_;
};

}  // namespace kvtrie::near
