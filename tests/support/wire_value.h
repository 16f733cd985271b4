#pragma once

#include "common/rpc/wire.h"
#include "tests/support/checks.h"

namespace kvtrie::test {

// One segment, with a frame for each layer.
struct Value {
  Value(uint32_t id, const std::vector<size_t>& sizes) : keys(Must(KeyChain::Make({}, std::vector<Token>(16, id)))) {
    AddToWire(BlockPath::To(keys, 16), *fetch.mutable_paths());
    frames.reserve(sizes.size());
    for (const size_t size : sizes) {
      std::string frame = Concat(id, '.', frames.size(), std::string(id % 7, '-'), size);
      while (frame.size() < size) frame += frame + '+';
      frames.push_back(frame.substr(0, size));
    }
  }

  [[nodiscard]] v1::PutRequest Header(uint32_t layer) const {
    v1::PutRequest header;
    const Part whole = {0, static_cast<uint32_t>(frames.size()), 0, 1};
    if (layer == 0) ToWire(SegmentKey{BlockPath::To(keys, 16), 0, keys.At(0), whole, {}}, *header.add_opens());
    ToWire(Part{layer, layer + 1, 0, 1}, *header.mutable_frame()->mutable_part());
    header.mutable_frame()->set_size(frames[layer].size());
    return header;
  }

  KeyChain keys;
  std::vector<std::string> frames;
  v1::FetchRequest fetch;
};

}  // namespace kvtrie::test
