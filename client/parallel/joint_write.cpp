#include "client/parallel/joint_write.h"

#include <numeric>

#include "client/parallel/gpu_encoder.h"
#include "common/buffer/buffer_pool.h"

namespace kvtrie {
namespace {

// Frames that go by heads pass through the host of every rank, while the engine waits. So a collective op orders only
// this share of gpu_memory in their raw bytes.
constexpr uint64_t kShareByHeads = 32;

// What each rank says at a collective op. Only rank 0 gives more than the profile. Its orders follow, and then each
// rank's frames for the lossless orders of the op before.
struct ControlHeader {
  Digest profile{};
  bool done = false;
  Code reason = Code::kOk;
  uint32_t tokens = 0;
  uint32_t orders = 0;
};

struct SentOrder {
  uint32_t order = 0;  // Its place in the batch.
  TokenRange range;
  Part part;
  bool windowed = false;
  bool lossless = false;
};

// One rank's frame for some of an order's heads. Its bytes follow.
struct SentFrame {
  uint32_t order = 0;
  Code code = Code::kOk;
  Part part;
  uint32_t bytes = 0;
};

class JointEncoder final : public BatchEncoder {
 public:
  JointEncoder(const PipelineContext& context, const PromptWrite& write, GpuEncoder& own, GpuWork& work,
               Deadline deadline)
      : BatchEncoder(context, *write.encoder), write_(&write), own_(&own), work_(&work), deadline_(deadline) {}

  [[nodiscard]] uint64_t batch_bytes() const override { return kGiB; }
  [[nodiscard]] bool runs_inline() const override { return true; }

  std::vector<Filled> TryEncode(std::span<const FrameOrder> orders, Deadline /*deadline*/) override {
    filled_.assign(orders.size(), std::vector<Made>());
    std::vector<uint32_t> left(orders.size());
    std::iota(left.begin(), left.end(), 0);
    Status met = GetReady();
    while (met.ok() && !left.empty()) {
      met = Meet({}, NextOrders(orders, left));
      std::erase_if(left, [&](uint32_t index) { return !filled_[index].ok() || !filled_[index]->empty(); });
    }
    for (const uint32_t index : left) filled_[index] = met;
    by_heads_.clear();
    return std::move(filled_);
  }

  // For rank 0. If the others do not hear it, they end when the job is dropped.
  void Conclude(const Outcome& outcome) {
    std::ignore = Meet({.done = true, .reason = outcome.reason.code(), .tokens = outcome.tokens}, {});
  }

  // For the other ranks.
  Outcome Serve() {
    Status status = GetReady();
    while (status.ok() && !control_.done) status = Meet({}, {});
    if (!status.ok()) return {.reason = status};
    return {.tokens = control_.tokens,
            .reason = control_.reason == Code::kOk ? Status()
                                                   : Error(control_.reason, "rank 0 did not store the whole prompt")};
  }

 private:
  // A step must wait for nothing but the other ranks.
  Status GetReady() {
    const auto has_all = [this](const Readiness::Layers& ready) {
      return std::ranges::all_of(context().shard->stage(),
                                 [&](const Part& part) { return Readiness::Covers(ready, part); });
    };
    for (Readiness::Layers seen; write_->supply.readiness != nullptr && !has_all(seen);) {
      const Result<Readiness::Layers> ready = SyncWait(write_->supply.readiness->AwaitMore(seen, deadline_));
      KVTRIE_RETURN_IF_ERROR(ready.status());
      seen = *ready;
    }
    // If the profile does not fit, the frames go by the fallback.
    const Result<Prepared> prepared =
        work_->accelerator().Prepare(write_->encoder->codec->spec(), Direction::kEncode, deadline_);
    if (prepared.ok()) prepared_ = *prepared;
    return work_->Await(context().geometry->whole(), deadline_);
  }

  // Of those that are left, but for the lossless ones whose frames are on their way or past the limit.
  [[nodiscard]] std::vector<SentOrder> NextOrders(std::span<const FrameOrder> orders,
                                                  std::span<const uint32_t> left) const {
    std::vector<SentOrder> next;
    uint64_t lossless_bytes = 0;
    for (const uint32_t index : left) {
      const FrameOrder& order = orders[index];
      const bool lossless = order.encoder == &context().fallback;
      if (lossless) {
        if (lossless_bytes > context().gpu_memory / kShareByHeads) continue;
        if (std::ranges::find(by_heads_, index, &SentOrder::order) != by_heads_.end()) continue;
        lossless_bytes += context().geometry->BytesOf(order.part, order.range.size());
      }
      next.push_back({index, order.range, order.part, order.keys != &write_->keys->full, lossless});
    }
    return next;
  }

  [[nodiscard]] FrameOrder OrderOf(const SentOrder& sent) const {
    const PromptKeys& keys = *write_->keys;
    return {sent.lossless ? &context().fallback : write_->encoder,
            sent.windowed && keys.windowed ? &*keys.windowed : &keys.full, sent.range, sent.part};
  }

  // Only what needs the other ranks is done in the step.
  Status Meet(ControlHeader own, std::vector<SentOrder> orders) {
    own.profile = write_->encoder->profile_hash().value_or(Digest());
    own.orders = static_cast<uint32_t>(orders.size());
    Bytes message;
    AppendField(message, own);
    AppendBytes(message, BytesOf(std::span(orders)));
    AppendOwnHeads(message);

    std::vector<Bytes> heard;
    std::vector<FrameOrder> joint;
    GpuEncoder::Jobs begun;
    const auto op = [&](Team& team) {
      Result<std::vector<Bytes>> said = team.Exchange(message);
      KVTRIE_RETURN_IF_ERROR(said.status());
      heard = *std::move(said);
      FieldReader reader(heard.front());
      control_ = reader.Read<ControlHeader>();
      orders = reader.ReadArray<SentOrder>(control_.orders);
      for (const SentOrder& order : orders) {
        if (!order.lossless) joint.push_back(OrderOf(order));
      }
      begun = own_->Begin(joint);
      // Each rank takes up a published profile in its own time.
      const auto agrees = [&](const Bytes& one) { return FieldReader(one).Read<Digest>() == own.profile; };
      if (!std::ranges::all_of(heard, agrees)) {
        for (EncodeJob& job : begun.jobs) job.status = Invalid("the ranks have different profiles");
      } else if (!joint.empty()) {
        team.Encode(write_->encoder->codec->spec(), begun.jobs, work_->scheduler().puts_until());
      }
      return Status();
    };
    KVTRIE_RETURN_IF_ERROR(work_->Attend(Direction::kEncode, write_->keys->full, 0, deadline_, op));

    const bool collects = context().shard->tensor_rank() == 0;
    if (collects) CollectHeads(heard);
    by_heads_.clear();
    auto job = begun.jobs.begin();
    for (const SentOrder& order : orders) {
      if (order.lossless) {
        by_heads_.push_back(order);
      } else if (EncodeJob& done = *job++; collects && done.status.code() != Code::kDeadlineExceeded) {
        if (!done.status.ok()) done.status = Invalid(done.status.message());
        filled_[order.order] = GpuEncoder::End(OrderOf(order), std::move(done));
      }
    }
    return {};
  }

  // Each rank encodes its own heads by the fallback, and passes the frames to rank 0.
  void AppendOwnHeads(Bytes& message) const {
    std::vector<FrameOrder> shares;
    std::vector<uint32_t> order_of_share;
    for (const SentOrder& order : by_heads_) {
      for (const Part& written : context().shard->written()) {
        const Part part = written.Overlap(order.part);
        if (part.area() == 0) continue;
        shares.emplace_back(OrderOf(order)).part = part;
        order_of_share.push_back(order.order);
      }
    }
    if (shares.empty()) return;
    const std::vector<Filled> own = own_->TryEncode(shares, deadline_);
    for (size_t index = 0; index < own.size(); ++index) {
      const ByteSpan frame = own[index].ok() ? own[index]->front().frame.bytes.span : ByteSpan();
      AppendField(message, SentFrame{order_of_share[index], own[index].status().code(), shares[index].part,
                                     static_cast<uint32_t>(frame.size())});
      AppendBytes(message, frame);
    }
  }

  void CollectHeads(std::span<const Bytes> heard) {
    for (size_t rank = 0; rank < heard.size(); ++rank) {
      FieldReader reader(heard[rank]);
      reader.Take(reader.Read<ControlHeader>().orders * sizeof(SentOrder));
      while (!reader.rest().empty()) {
        const auto sent = reader.Read<SentFrame>();
        Bytes frame = reader.ReadArray<uint8_t>(sent.bytes);
        if (std::ranges::find(by_heads_, sent.order, &SentOrder::order) == by_heads_.end()) continue;
        Filled& filled = filled_[sent.order];
        if (sent.code != Code::kOk) filled = Error(sent.code, "rank ", rank, " could not encode its heads");
        if (filled.ok()) filled->push_back({sent.part, {ShareBuffer(std::move(frame))}});
      }
    }
  }

  const PromptWrite* write_;
  GpuEncoder* own_;
  GpuWork* work_;
  Deadline deadline_;
  Prepared prepared_;
  ControlHeader control_;
  std::vector<SentOrder> by_heads_;  // The lossless orders of the last collective op.
  std::vector<Filled> filled_;       // Rank 0's, for each order of the batch.
};

}  // namespace

bool WritesJointly(const PipelineContext& context, const GpuWork& work) {
  return context.codec->id == CodecId::kPredictive && context.shard->splits_heads() && work.has_team();
}

Outcome WriteJointly(const PipelineContext& context, PromptWrite write, GpuWork& work, Deadline deadline) {
  GpuEncoder own(context, *write.encoder, write.request->kv, work);
  JointEncoder joint(context, write, own, work, deadline);
  if (context.shard->tensor_rank() > 0) {
    if (write.supply.readiness != nullptr) write.supply.readiness->Announce(false);
    return joint.Serve();
  }
  write.supply.encoder = &joint;
  write.supply.budget = nullptr;  // Ranks that took their turns there in different orders would wait for each other.
  write.parts = context.shard->stage();
  Outcome outcome = SyncWait(WritePrompt(context, write, deadline));
  joint.Conclude(outcome);
  return outcome;
}

}  // namespace kvtrie
