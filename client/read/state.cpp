#include "client/read/state.h"

#include <algorithm>

#include "client/read/fetcher.h"
#include "common/frame/checksum.h"
#include "common/frame/frame.h"
#include "common/keys/state_key.h"

namespace kvtrie {
namespace {

constexpr uint8_t kStateVersion = 1;
constexpr uint16_t kNoCodec = 0;

// A node knows only layers and heads, so each piece passes for a head.
Part PartOfPiece(uint64_t offset) {
  const auto piece = static_cast<uint32_t>(offset / kStatePieceBytes);
  return {0, 1, piece, piece + 1};
}

class StateUnpacker final : public Unpacker {
 public:
  // `state` is set only to a whole one.
  StateUnpacker(const KeyChain& key, Bytes& state) : key_(&key), state_(&state) {}

  Result<bool> Accept(const FetchedFrame& fetched) override {
    failure_ = Add(fetched);
    KVTRIE_RETURN_IF_ERROR(failure_);
    return whole();
  }

  Unpacked Finish(bool sent_all) override {
    if (failure_.ok() && sent_all && segment_id_ && !whole()) failure_ = Damaged("the state lacks some pieces");
    if (!failure_.ok()) return {{kStateRange.begin}, Fault{0, segment_id_.value_or(0), failure_}};
    if (!whole()) return {{kStateRange.begin}};
    *state_ = std::move(bytes_);
    return {{kStateRange.end}};
  }

 private:
  [[nodiscard]] bool whole() const { return size_ > 0 && bytes_.size() == size_; }

  Status Add(const FetchedFrame& fetched) {
    if (segment_id_.value_or(fetched.segment_id) != fetched.segment_id) return Damaged("the state lacks some pieces");
    segment_id_ = fetched.segment_id;
    const Result<VerifiedFrame> frame = VerifiedFrame::Verify(fetched.bytes, *key_, kStateRange.end);
    KVTRIE_RETURN_IF_ERROR(frame.status());
    FieldReader reader(frame->payload());
    if (frame->header().codec != kNoCodec || reader.Read<uint8_t>() != kStateVersion) {
      return Damaged("the frame is not a state of format ", int{kStateVersion});
    }
    const auto size = reader.Read<uint64_t>();
    if (bytes_.empty()) size_ = size;
    if (size != size_ || size > kMaxStateBytes || bytes_.size() >= size ||
        frame->header().part != PartOfPiece(bytes_.size()) ||
        reader.rest().size() != std::min(kStatePieceBytes, size - bytes_.size())) {
      return Damaged("a piece of the state is out of place");
    }
    bytes_.reserve(size);
    AppendBytes(bytes_, reader.rest());
    return {};
  }

  const KeyChain* key_;
  Bytes* state_;
  std::optional<uint64_t> segment_id_;
  uint64_t size_ = 0;
  Bytes bytes_;
  Status failure_;
};

}  // namespace

SegmentWrite PackState(const PipelineContext& context, const KeyChain& keys, ByteSpan state) {
  const KeyChain key = StateKey(keys, context.state_format, keys.size());
  SegmentWrite segment_write = {.key = {.path = BlockPath::To(key, kStateRange.end),
                                        .parent = key.At(0),
                                        .whole = {0, 1, 0, PartOfPiece(state.size() - 1).head_end}}};
  for (uint64_t offset = 0; offset < state.size(); offset += kStatePieceBytes) {
    segment_write.pieces.push_back({PartOfPiece(offset), Readiness::kState, kStatePieceBytes});
  }
  segment_write.encode = [key, state](const SegmentWrite::Piece& piece) -> Result<Bytes> {
    const ByteSpan rest = state.subspan(piece.in_segment.head_begin * kStatePieceBytes);
    const ByteSpan bytes = rest.first(std::min(kStatePieceBytes, rest.size()));
    Bytes frame = BeginFrame({kNoCodec, kStateRange, piece.in_segment}, key);
    AppendField(frame, kStateVersion);
    AppendField(frame, uint64_t{state.size()});
    frame.reserve(frame.size() + bytes.size() + sizeof(Checksum));
    AppendBytes(frame, bytes);
    SealFrame(frame);
    return frame;
  };
  return segment_write;
}

Outcome ReadState(const PipelineContext& context, const KeyChain& keys, uint32_t length,
                  const PlacementRange& placement, bool arriving, Deadline deadline) {
  const KeyChain key = StateKey(keys, context.state_format, length);
  Bytes state;
  FetchJob job = {.paths = {BlockPath::To(key, kStateRange.end)}, .placements = {&placement}, .arriving = arriving};
  job.make_unpacker = [&](const std::vector<const BlockPath*>& /*paths*/, NodeClient& /*node*/,
                          const std::stop_token& /*stop*/) { return std::make_unique<StateUnpacker>(key, state); };
  Outcome outcome = Fetch(context, job, deadline);
  outcome.tokens = state.empty() ? 0 : length;
  if (state.empty() && outcome.reason.ok()) outcome.reason = Error(Code::kNotFound, "the state is no longer stored");
  outcome.state = std::move(state);
  return outcome;
}

}  // namespace kvtrie
