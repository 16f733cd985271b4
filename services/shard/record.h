// All that a node knows about an entry. It is stored with the entry, and the index holds only a part of it.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "common/base/deadline.h"
#include "common/base/result.h"
#include "common/keys/salt_tag.h"
#include "common/keys/segment_key.h"
#include "kvtrie/v1/cache.pb.h"

namespace kvtrie {

inline constexpr WallTime kNever = WallTime::max();

// A frame of a segment, or a piece of a profile.
struct StoredBlob {
  uint32_t index = 0;  // Its key in the tiers.
  uint32_t size = 0;
  Part part;

  // No two parts of a segment begin at the same place.
  static StoredBlob Frame(const Part& part, uint64_t size) {
    return {part.layer_begin * kMaxHeads + part.head_begin, static_cast<uint32_t>(size), part};
  }
};

struct ModelLabel {
  std::string id;
  v1::Model model;
  std::string serialised;

  static std::shared_ptr<const ModelLabel> Of(const v1::Model& model);
};

// What a drop picks entries by. It points into their records.
struct Ownership {
  const std::string* tenant = nullptr;
  const ModelLabel* label = nullptr;  // Null for a profile.
  SaltTag salt_tag = kUnknownSalt;

  [[nodiscard]] auto key() const { return std::tuple(*tenant, label != nullptr ? label->id : "", salt_tag); }
};

struct Record {
  std::string tenant;
  std::variant<SegmentKey, Digest> subject;  // A segment, or a profile by its hash.
  std::vector<StoredBlob> blobs;

  // The rest are for a segment.
  std::shared_ptr<const ModelLabel> label;
  SaltTag salt_tag = kUnknownSalt;
  WallTime expires = kNever;
  std::vector<uint64_t> pins;
  bool hand_off = false;  // Only while it arrives: it is not serialised.

  [[nodiscard]] const SegmentKey* segment() const { return std::get_if<SegmentKey>(&subject); }

  // Null unless it is a segment that names a profile.
  [[nodiscard]] const Digest* needed_profile() const {
    const SegmentKey* key = segment();
    return key != nullptr && key->profile ? &*key->profile : nullptr;
  }

  [[nodiscard]] Ownership ownership() const { return {&tenant, label.get(), salt_tag}; }
  [[nodiscard]] uint64_t bytes() const;

  // Where no start will read it, the label may be left out.
  enum class Label : uint8_t { kIncluded, kLeftOut };
  [[nodiscard]] std::string Serialise(Label with = Label::kIncluded) const;

  // A label that is like `likely` is not made anew.
  static Result<Record> Parse(ByteSpan bytes, const std::shared_ptr<const ModelLabel>& likely = nullptr);

  // A retention record takes the place of the expiry and the pins. One that does not parse changes nothing.
  static std::string SerialiseRetention(const std::string& tenant, WallTime expires, std::span<const uint64_t> pins);
  void ApplyRetention(ByteSpan bytes);
};

// The tags under which a start finds entries before their turn. docs/formats.md defines them.
inline constexpr uint64_t kTagOfProfiles = 0;
uint64_t TagOfPlacementRange(const std::string& tenant, const Link& placement_key);
uint64_t TagOfPin(const std::string& tenant, uint64_t pin);
std::vector<uint64_t> TagsOfRecord(ByteSpan bytes);  // Of either kind.

}  // namespace kvtrie
