#include "client/parallel/joint_write.h"

#include <numeric>

#include "client/parallel/gpu_encoder.h"

namespace kvtrie {
namespace {

// Frames that go by heads pass through the host of every rank, while the engine waits. So a collective op takes only
// this share of gpu_memory in their raw bytes, and puts off the rest.
constexpr uint64_t kShareByHeads = 32;

// What rank 0 says at a collective op, after the hash of its profile, which every rank gives. Its orders follow.
struct ControlHeader {
  bool done = false;
  Code reason = Code::kOk;
  uint32_t tokens = 0;
  uint32_t orders = 0;
  uint64_t most_bytes_by_heads = 0;
};

struct SentOrder {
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
    std::vector<Filled> filled(orders.size(), std::vector<Made>());
    std::vector<size_t> left(orders.size());
    std::iota(left.begin(), left.end(), 0);
    Status met = GetReady();
    while (met.ok() && !left.empty()) {
      Bytes message;
      AppendField(message, ControlHeader{.orders = static_cast<uint32_t>(left.size()),
                                         .most_bytes_by_heads = context().gpu_memory / kShareByHeads});
      for (const size_t index : left) {
        const FrameOrder& order = orders[index];
        AppendField(message, SentOrder{order.range, order.part, order.keys != &write_->keys->full,
                                       order.encoder == &context().fallback});
      }
      met = Meet(message);
      if (!met.ok()) break;
      for (size_t place = 0; place < left.size(); ++place) filled[left[place]] = std::move(filled_[place]);
      std::erase_if(left, [&](size_t index) { return !filled[index].ok() || !filled[index]->empty(); });
    }
    for (const size_t index : left) filled[index] = met;
    return filled;
  }

  // For rank 0. If the others do not hear it, they end when the job is dropped.
  void Conclude(const Outcome& outcome) {
    Bytes message;
    AppendField(message, ControlHeader{true, outcome.reason.code(), outcome.tokens});
    std::ignore = Meet(message);
  }

  // For the other ranks.
  Outcome Serve() {
    Status status = GetReady();
    while (status.ok() && !control_.done) status = Meet({});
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

  Status Meet(ByteSpan said) {
    const Digest profile = write_->encoder->profile_hash().value_or(Digest());
    Bytes message(profile.begin(), profile.end());
    AppendBytes(message, said);
    return work_->Attend(write_->keys->full, 0, deadline_, [&](Team& team) {
      const Result<std::vector<Bytes>> heard = team.Exchange(message);
      KVTRIE_RETURN_IF_ERROR(heard.status());
      FieldReader reader(heard->front());
      reader.Take(sizeof(Digest));
      // Each rank takes up a published profile in its own time.
      agreed_ =
          std::ranges::all_of(*heard, [&](const Bytes& one) { return FieldReader(one).Read<Digest>() == profile; });
      control_ = reader.Read<ControlHeader>();
      std::vector<FrameOrder> orders;
      lossless_.clear();
      for (const SentOrder& order : reader.ReadArray<SentOrder>(control_.orders)) {
        const PromptKeys& keys = *write_->keys;
        lossless_.push_back(order.lossless);
        orders.push_back({order.lossless ? &context().fallback : write_->encoder,
                          order.windowed && keys.windowed ? &*keys.windowed : &keys.full, order.range, order.part});
      }
      return orders.empty() ? Status() : Fill(team, orders);
    });
  }

  // An order that it puts off is left with no frames.
  Status Fill(Team& team, std::span<const FrameOrder> orders) {
    std::vector<FrameOrder> joint;
    for (size_t index = 0; index < orders.size() && agreed_; ++index) {
      if (!lossless_[index]) joint.push_back(orders[index]);
    }
    GpuEncoder::Jobs begun = own_->Begin(joint);
    if (!joint.empty()) team.Encode(write_->encoder->codec->spec(), begun.jobs);

    filled_.assign(orders.size(), std::vector<Made>());
    std::vector<uint32_t> lossless;
    uint64_t lossless_bytes = 0;
    auto job = begun.jobs.begin();
    for (uint32_t index = 0; index < orders.size(); ++index) {
      if (lossless_[index]) {
        if (lossless_bytes <= control_.most_bytes_by_heads) lossless.push_back(index);
        lossless_bytes += context().geometry->BytesOf(orders[index].part, orders[index].range.size());
      } else if (!agreed_) {
        filled_[index] = Invalid("the ranks have different profiles");
      } else if (team.rank() == 0) {
        EncodeJob& done = *job++;
        if (!done.status.ok()) done.status = Invalid(done.status.message());
        filled_[index] = GpuEncoder::End(orders[index], std::move(done));
      }
    }
    return lossless.empty() ? Status() : FillByHeads(team, orders, lossless);
  }

  // Each rank encodes its own heads by the fallback, and passes the frames to rank 0.
  Status FillByHeads(Team& team, std::span<const FrameOrder> orders, std::span<const uint32_t> which) {
    std::vector<FrameOrder> shares;
    std::vector<uint32_t> order_of_share;
    for (const uint32_t index : which) {
      for (const Part& written : context().shard->written()) {
        const Part part = written.Overlap(orders[index].part);
        if (part.area() == 0) continue;
        shares.push_back({&context().fallback, orders[index].keys, orders[index].range, part});
        order_of_share.push_back(index);
      }
    }
    Bytes message;
    const std::vector<Filled> own = own_->TryEncode(shares, std::min(deadline_, After(context().team_timeout / 2)));
    for (size_t index = 0; index < own.size(); ++index) {
      const ByteSpan frame = own[index].ok() ? own[index]->front().frame.bytes : ByteSpan();
      AppendField(message, SentFrame{order_of_share[index], own[index].status().code(), shares[index].part,
                                     static_cast<uint32_t>(frame.size())});
      AppendBytes(message, frame);
    }
    const Result<std::vector<Bytes>> heard = team.Exchange(message);
    KVTRIE_RETURN_IF_ERROR(heard.status());
    for (size_t rank = 0; rank < heard->size() && team.rank() == 0; ++rank) {
      for (FieldReader reader((*heard)[rank]); !reader.rest().empty();) {
        const auto sent = reader.Read<SentFrame>();
        Bytes frame = reader.ReadArray<uint8_t>(sent.bytes);
        Filled& filled = filled_[sent.order];
        if (sent.code != Code::kOk) filled = Error(sent.code, "rank ", rank, " could not encode its heads");
        if (filled.ok()) filled->push_back({sent.part, {std::move(frame)}});
      }
    }
    return {};
  }

  const PromptWrite* write_;
  GpuEncoder* own_;
  GpuWork* work_;
  Deadline deadline_;
  Prepared prepared_;
  ControlHeader control_;
  bool agreed_ = true;
  std::vector<bool> lossless_;  // For each order of the collective op.
  std::vector<Filled> filled_;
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
