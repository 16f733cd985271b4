#include "client/read/object_read.h"

#include "client/lookup/fanout.h"
#include "client/read/fetcher.h"
#include "common/frame/object_frame.h"

namespace kvtrie {
namespace {

class ObjectUnpacker final : public Unpacker {
 public:
  // `object` is set only to a whole one.
  ObjectUnpacker(const ObjectKey& key, Bytes& object) : assembler_(key), object_(&object) {}

  Task<Result<bool>> Accept(FetchedFrame& fetched) override {
    if (!segment_id_) segment_id_ = fetched.segment_id;
    failure_ = segment_id_ == fetched.segment_id ? assembler_.Add(fetched.bytes.span) : LacksPieces();
    KVTRIE_CO_RETURN_IF_ERROR(failure_);
    co_return assembler_.whole();
  }

  Task<Unpacked> Finish(bool sent_all) override {
    if (failure_.ok() && sent_all && segment_id_ && !assembler_.whole()) failure_ = LacksPieces();
    const bool whole = failure_.ok() && assembler_.whole();
    Unpacked unpacked;
    unpacked.ends.push_back(whole ? kObjectRange.end : kObjectRange.begin);
    if (whole) *object_ = assembler_.Take();
    if (!failure_.ok()) unpacked.fault = {0, segment_id_.value_or(0), failure_};
    co_return unpacked;
  }

 private:
  static Status LacksPieces() { return Damaged("the object lacks some pieces"); }

  ObjectAssembler assembler_;
  Bytes* object_;
  std::optional<uint64_t> segment_id_;
  Status failure_;
};

}  // namespace

Task<Outcome> ReadObject(const PipelineContext& context, ObjectKey key, const PlacementRange& placement, bool arriving,
                         Deadline deadline) {
  Bytes object;
  FetchJob job = {.arriving = arriving};
  job.paths.push_back(key.path());
  job.placements.push_back(&placement);
  job.make_unpacker = [&](const std::vector<const BlockPath*>& /*paths*/, NodeClient& /*node*/,
                          const std::stop_token& /*stop*/) { return std::make_unique<ObjectUnpacker>(key, object); };
  Outcome outcome = co_await Fetch(context, job, deadline);
  if (object.empty() && outcome.reason.ok()) outcome.reason = Error(Code::kNotFound, "the object is no longer stored");
  outcome.state = std::move(object);
  co_return outcome;
}

Task<Outcome> ReadObject(const PipelineContext& context, ObjectKey key, Deadline deadline) {
  const std::array paths = {key.path()};
  const LookupOptions options;
  const LookupFanout fanout = co_await LookupFanout::Take(*context.router, paths, options, deadline);
  const PlacementRange placement = fanout.PlacementRangeAt(0, paths[0]);
  if (placement.range.size() > 0) co_return co_await ReadObject(context, key, placement, false, deadline);
  Outcome outcome = {.reason = fanout.ErrorAt(0)};
  if (outcome.reason.ok()) outcome.reason = Error(Code::kNotFound, "no object has this name");
  co_return outcome;
}

}  // namespace kvtrie
