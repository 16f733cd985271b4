// The envelope around one part of one segment. docs/formats.md has the layout.
#pragma once

#include <memory>

#include "common/base/bytes.h"
#include "common/base/geometry.h"
#include "common/base/result.h"
#include "common/buffer/shared_bytes.h"
#include "common/keys/key_chain.h"

namespace kvtrie {

inline constexpr uint16_t kFrameVersion = 1;

struct FrameHeader {
  uint16_t codec = 0;
  TokenRange range;
  Part part;
  Digest profile{};  // All zeros for a codec that needs none.
};

// Returns the start of a frame. Append the payload to it, then seal it. It has room for `expected_payload` bytes.
Bytes BeginFrame(const FrameHeader& header, const KeyChain& keys, size_t expected_payload = 0);
Bytes BeginFrame(const FrameHeader& header, std::span<const Link> links, size_t expected_payload);
void SealFrame(Bytes& frame);
void SealFrameInPlace(std::span<uint8_t> frame);  // Its last sizeof(Checksum) bytes become the seal.
Status CheckSeal(ByteSpan bytes);

// The length of that start.
size_t PayloadOffset(TokenRange range);

// A frame that is whole, of whichever prompt. It lies in the bytes that were opened.
struct OpenedFrame {
  FrameHeader header;
  std::vector<Link> links;
  ByteSpan payload;
};

Result<OpenedFrame> OpenFrame(ByteSpan bytes);

// A frame that is whole and that belongs to a given prompt. Only Verify makes one.
class VerifiedFrame {
 public:
  // Checks the version, the checksum, and that the frame's links up to token `stop` are those of `keys`. The frame
  // may go on past `stop`, into a prompt that parts from this one there.
  static Result<VerifiedFrame> Verify(ByteSpan bytes, const KeyChain& keys, uint32_t stop);

  // The same, and it keeps the bytes alive.
  static Result<VerifiedFrame> VerifyShared(SharedBytes bytes, const KeyChain& keys, uint32_t stop);

  // As in SharedBytes.
  void Keep(FrameMemory* memory = nullptr);
  [[nodiscard]] const std::shared_ptr<Upload>& upload() const { return payload_.upload; }

  // Leaves it with no payload, for a reader whose upload has ended.
  void DropPayload() { payload_ = {}; }

  [[nodiscard]] const FrameHeader& header() const { return header_; }
  [[nodiscard]] ByteSpan payload() const { return payload_.span; }

  // The tokens up to here are the reader's; nothing after them may be decoded.
  [[nodiscard]] uint32_t usable_end() const { return usable_end_; }

 private:
  VerifiedFrame() = default;

  FrameHeader header_;
  SharedBytes payload_;
  uint32_t usable_end_ = 0;
};

}  // namespace kvtrie
