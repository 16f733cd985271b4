#pragma once

#include <map>
#include <string>
#include <vector>

#include "kvtrie/v1/cluster.pb.h"
#include "services/entry_id.h"
#include "services/shard/record.h"

namespace kvtrie {

// The drops that a node has carried out. Nodes that have merged each other's have the same. Its owner serialises the
// calls.
class Tombstones {
 public:
  // Past this many, the oldest are forgotten.
  static constexpr size_t kMost = 4096;

  static Status Check(const v1::Tombstone& tombstone);

  // A profile goes only with its whole tenant.
  static bool Covers(const v1::Tombstone& tombstone, const Ownership& entry);
  static bool MayHaveSalt(const v1::Tombstone& tombstone, const Ownership& entry);  // The quick part of that.

  // Returns those that are news. They are to be carried out on the entries below `next_entry`.
  std::vector<v1::Tombstone> Merge(const v1::Tombstones& others, EntryId next_entry = kNoEntry);

  // The entries below this id, of that tenant, model and salt, have been dropped.
  [[nodiscard]] EntryId DroppedBelow(const Ownership& entry) const;

  // How many entries went with a drop, and with any that was carried out together with it. A restart forgets it. The
  // second is for those that DroppedBelow has named.
  void NoteRemoved(std::span<const v1::Tombstone> together, uint64_t entries);
  void NoteRemovedBelow(EntryId first_later, uint64_t entries);
  [[nodiscard]] uint64_t RemovedBy(const v1::Tombstone& tombstone) const;

  // No entry below this id may be made any more, or a restart would take it for dropped.
  [[nodiscard]] EntryId first_free_entry() const;

  // As the node's own record. One that does not parse leaves none.
  [[nodiscard]] std::string Serialise() const;
  void Restore(ByteSpan record);

  // Later than now and than any that it has, whatever the clocks of other nodes say.
  [[nodiscard]] uint64_t NextTime() const;

  [[nodiscard]] v1::Tombstones All() const;
  [[nodiscard]] uint64_t fingerprint() const { return fingerprint_; }

 private:
  struct Drop {
    v1::Tombstone tombstone;
    EntryId first_later_entry = kNoEntry;
    uint64_t removed = 0;
  };

  using Name = std::tuple<std::string, std::string, SaltTag>;
  static Name NameOf(const v1::Tombstone& one) { return {one.tenant(), one.model(), one.salt_tag()}; }

  // Whether it is news.
  bool Add(const v1::Tombstone& tombstone, EntryId next_entry);
  void ForgetOne();

  std::map<Name, Drop> drops_;
  uint64_t fingerprint_ = 0;
};

}  // namespace kvtrie
