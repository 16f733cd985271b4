#include "common/frame/frame.h"

#include <algorithm>

#include "common/buffer/buffer_pool.h"
#include "common/frame/checksum.h"

namespace kvtrie {
namespace {

using Magic = std::array<char, 4>;
constexpr Magic kMagic = {'K', 'V', 'T', 'F'};

static_assert(sizeof(TokenRange) == 8 && sizeof(Part) == 16, "both are stored as they lie");

}  // namespace

Bytes BeginFrame(const FrameHeader& header, const KeyChain& keys, size_t expected_payload) {
  return BeginFrame(header, keys.Links(header.range), expected_payload);
}

Bytes BeginFrame(const FrameHeader& header, std::span<const Link> links, size_t expected_payload) {
  Bytes frame = TakeBuffer(expected_payload);
  AppendField(frame, kMagic);
  AppendField(frame, kFrameVersion);
  AppendField(frame, header.codec);
  AppendField(frame, header.range);
  AppendField(frame, header.part);
  AppendField(frame, header.profile);
  for (const Link& link : links) AppendField(frame, link);
  return frame;
}

size_t PayloadOffset(TokenRange range) {
  return sizeof(Magic) + sizeof(kFrameVersion) + sizeof(FrameHeader::codec) + sizeof(TokenRange) + sizeof(Part) +
         sizeof(Digest) + range.links() * sizeof(Link);
}

void SealFrame(Bytes& frame) { AppendField(frame, ChecksumOf(frame)); }

void SealFrameInPlace(std::span<uint8_t> frame) {
  const Checksum seal = ChecksumOf(frame.first(frame.size() - sizeof(seal)));
  std::memcpy(frame.last(sizeof(seal)).data(), seal.data(), sizeof(seal));
}

Status CheckSeal(ByteSpan bytes) {
  if (bytes.size() < sizeof(Checksum)) return Damaged("the frame is cut short");
  const Checksum own = ChecksumOf(bytes.first(bytes.size() - sizeof(Checksum)));
  if (FieldReader(bytes.last(sizeof(Checksum))).Read<Checksum>() == own) return {};
  return Damaged("the frame's checksum does not match");
}

Result<OpenedFrame> OpenFrame(ByteSpan bytes) {
  KVTRIE_RETURN_IF_ERROR(CheckSeal(bytes));
  FieldReader reader(bytes.first(bytes.size() - sizeof(Checksum)));
  if (reader.Read<Magic>() != kMagic) return Damaged("the bytes are not a frame");
  if (const auto version = reader.Read<uint16_t>(); version != kFrameVersion) {
    return Error(Code::kIncompatible, "the frame is of format ", version, ", and this release reads format ",
                 kFrameVersion);
  }
  const FrameHeader header = {.codec = reader.Read<uint16_t>(),
                              .range = reader.Read<TokenRange>(),
                              .part = reader.Read<Part>(),
                              .profile = reader.Read<Digest>()};
  if (!header.range.IsSegment()) return Damaged("the frame's tokens are not those of a segment");
  std::vector<Link> links = reader.ReadArray<Link>(header.range.links());
  if (reader.overran()) return Damaged("the frame is cut short");
  return OpenedFrame{header, std::move(links), reader.rest()};
}

Result<VerifiedFrame> VerifiedFrame::Verify(ByteSpan bytes, const KeyChain& keys, uint32_t stop) {
  Result<OpenedFrame> opened = OpenFrame(bytes);
  KVTRIE_RETURN_IF_ERROR(opened.status());
  const TokenRange range = opened->header.range;

  // A link commits to every token before it, so the last one that the reader shares vouches for the whole range.
  // Where `stop` falls inside one of the frame's links, the frame is usable up to the link before.
  stop = std::min(stop, keys.size());
  const TokenRange usable = {range.begin, range.end <= stop ? range.end : stop - stop % kLinkTokens};
  if (usable.end <= usable.begin) return Damaged("the frame lies past the tokens that were asked for");
  opened->links.resize(usable.links());
  if (opened->links != keys.Links(usable)) return Damaged("the frame belongs to another prompt or model");

  VerifiedFrame frame;
  frame.header_ = opened->header;
  frame.usable_end_ = usable.end;
  frame.payload_.span = opened->payload;
  return frame;
}

Result<VerifiedFrame> VerifiedFrame::VerifyShared(SharedBytes bytes, const KeyChain& keys, uint32_t stop) {
  Result<VerifiedFrame> frame = Verify(bytes.span, keys, stop);
  if (!frame.ok()) return frame;
  bytes.span = frame->payload();
  frame->payload_ = std::move(bytes);
  return frame;
}

void VerifiedFrame::Keep(FrameMemory* memory) { payload_.Keep(memory); }

}  // namespace kvtrie
