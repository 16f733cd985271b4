// The root of a key chain: everything but the tokens that decides what KV a prompt has.
#pragma once

#include <string>
#include <string_view>

#include "common/base/bytes.h"
#include "common/base/geometry.h"
#include "common/base/quality.h"

namespace kvtrie {

// Names a model by content. None of it may depend on a path, an engine or a parallel width.
struct ModelIdentity {
  std::string weights;   // A digest of the checkpoint, or the caller's name for weights updated in place.
  std::string settings;  // Whatever else changes the KV: quantisation at load, overridden configuration.
  std::string adapter;   // A digest of the adapter's contents; empty for the base model.
  Geometry geometry;
};

Digest RootOf(const ModelIdentity& model, Quality quality, std::string_view salt);

// The fields of the root on one line, to compare between a writer and a reader that misses. The salt is left out.
std::string DescribeRoot(const ModelIdentity& model, Quality quality);

}  // namespace kvtrie
