#include "services/rpc/frame_reader.h"

#include <ranges>

namespace kvtrie {
namespace {

// Small enough to be still in the CPU's cache when it is sent.
constexpr uint64_t kBatchBytes = kMiB;
constexpr size_t kMostFramesInBatch = 64;
constexpr size_t kBatchesAtOnce = 4;

// It lies in the kernel's page cache, and takes none of --memory.
constexpr uint64_t kReadAheadBytes = 16 * kMiB;
constexpr size_t kMostFramesAhead = 1024;

}  // namespace

void FrameReader::AddSegments(std::vector<Delivery> segments) {
  segments_ = std::move(segments);
  listed_ = 0;
}

void FrameReader::AddFrames(std::span<const Delivery> frames) {
  for (const Delivery& frame : frames) {
    const auto overlaps = [&frame](const Part& part) { return part.Overlap(frame.blob.part).area() > 0; };
    if (share_.empty() || std::ranges::any_of(share_, overlaps))
      upcoming_bytes_ += upcoming_.emplace_back(frame).blob.size;
  }
}

bool FrameReader::ListNextSegment() {
  if (listed_ == segments_.size()) return false;
  const Delivery& segment = segments_[listed_++];
  const Result<std::vector<Delivery>> frames = store_->FramesOf(segment);
  if (frames.ok()) AddFrames(*frames);
  if (!frames.ok() && !unlisted_) unlisted_ = {segment, frames.status()};
  return true;
}

Delivery FrameReader::PopUpcoming() {
  const Delivery frame = upcoming_.front();
  upcoming_.pop_front();
  upcoming_bytes_ -= frame.blob.size;
  announced_ = std::max<ptrdiff_t>(announced_ - 1, 0);
  return frame;
}

// Lists segments until a frame comes up, and passes over the rest of one that is lost.
void FrameReader::FindUpcoming() {
  while (true) {
    while (upcoming_.empty() && ListNextSegment()) continue;
    if (upcoming_.empty() || upcoming_.front().segment != lost_) return;
    PopUpcoming();
  }
}

Task<std::optional<FrameReader::Frame>> FrameReader::Next() {
  while (true) {
    if (ready_.empty() && !batches_.empty()) co_await TakeBatch();
    for (FindUpcoming(); !upcoming_.empty() && batches_.size() < (memory_is_short_ ? 1 : kBatchesAtOnce);
         FindUpcoming()) {
      const Delivery& first = upcoming_.front();
      // A frame that is in memory waits there for its turn.
      if (ready_.empty() && batches_.empty()) {
        if (SharedBlob bytes = store_->Find(first.segment, first.blob))
          co_return Frame{PopUpcoming(), std::move(bytes)};
      } else if (store_->InMemory(first.segment, first.blob)) {
        break;
      }
      StartBatch();
    }
    if (!ready_.empty()) {
      Frame frame = std::move(ready_.front());
      ready_.pop_front();
      co_return frame;
    }
    if (batches_.empty() && upcoming_.empty()) co_return std::exchange(unlisted_, std::nullopt);
  }
}

void FrameReader::Announce() {
  std::vector<EntryId> coming;
  while (upcoming_bytes_ < kReadAheadBytes && upcoming_.size() < kMostFramesAhead && ListNextSegment()) continue;
  for (auto frame = upcoming_.begin() + announced_; frame != upcoming_.end(); ++frame) {
    const bool is_new = frame == upcoming_.begin() || std::prev(frame)->segment != frame->segment;
    if (is_new && frame->blob.size <= kLargestCachedRead && !store_->InMemory(frame->segment, frame->blob))
      coming.push_back(frame->segment);
  }
  announced_ = std::ssize(upcoming_);
  if (coming.empty()) return;
  const auto read_ahead = [store = store_, entries = std::move(coming)] {
    for (const EntryId entry : entries) store->ReadAhead(entry);
  };
  disk_threads_->Enqueue(read_ahead, ThreadPool::Urgency::kUsual);
}

void FrameReader::StartBatch() {
  Announce();
  const auto batch = std::make_shared<Batch>();
  batch->may_wait = memory_is_short_;
  uint64_t bytes = 0;
  do {
    bytes += batch->wanted.emplace_back(PopUpcoming()).blob.size;
  } while (!upcoming_.empty() && batch->wanted.size() < kMostFramesInBatch &&
           bytes + upcoming_.front().blob.size <= kBatchBytes);
  batch->read.reserve(batch->wanted.size());
  const auto read = [this, batch] {
    if (batch->taken.exchange(true)) return;
    Read(*batch);
    batch->done = true;
    batch->ended.Notify();
  };
  batches_.push_back(batch);
  disk_threads_->Enqueue(read, ThreadPool::Urgency::kUrgent);
}

void FrameReader::Read(Batch& batch) const try {
  Caller caller = *caller_;
  for (const Delivery& frame : batch.wanted) {
    const bool waits = batch.may_wait && batch.read.empty();
    if (!waits) caller.deadline = {};
    Result<SharedBlob> bytes = store_->Read(caller, frame.segment, frame.blob, Verify::kByReader);
    if (bytes.status().code() == Code::kExhausted && !waits) return;
    if (!batch.read.emplace_back(Frame{frame, std::move(bytes)}).bytes.ok()) return;
  }
} catch (const std::bad_alloc&) {
  if (batch.read.empty()) batch.read.push_back({batch.wanted.front(), Status(Code::kExhausted, "out of memory")});
}

// After one that stopped early, those behind it are asked for again.
Task<> FrameReader::TakeBatch() {
  const std::shared_ptr<Batch> batch = batches_.front();
  while (!batch->done) co_await batch->ended.Wait();
  batches_.pop_front();
  const bool failed = !batch->read.empty() && !batch->read.back().bytes.ok();
  if (failed || batch->read.size() < batch->wanted.size()) {
    co_await Finish();
    PutBack(std::span(batch->wanted).subspan(batch->read.size()));
    if (failed) lost_ = batch->read.back().delivery.segment;
    memory_is_short_ = memory_is_short_ || !failed;
  }
  for (Frame& frame : std::exchange(batch->read, {})) ready_.push_back(std::move(frame));
}

Task<> FrameReader::Finish() {
  for (const std::shared_ptr<Batch>& batch : batches_) {
    if (!batch->taken.exchange(true)) batch->done = true;
  }
  for (const std::shared_ptr<Batch>& batch : batches_) {
    while (!batch->done) co_await batch->ended.Wait();
  }
  for (; !batches_.empty(); batches_.pop_back()) {
    batches_.back()->read.clear();
    PutBack(batches_.back()->wanted);
  }
}

void FrameReader::PutBack(std::span<const Delivery> frames) {
  for (const Delivery& frame : std::views::reverse(frames)) upcoming_bytes_ += upcoming_.emplace_front(frame).blob.size;
  announced_ += std::ssize(frames);
}

}  // namespace kvtrie
