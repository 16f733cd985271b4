#pragma once

#include <functional>
#include <map>

#include "common/base/deadline.h"
#include "common/base/result.h"
#include "services/storage/blob.h"

namespace kvtrie {

// A larger blob that the page cache lacks is read past it, which takes a third of the CPU, and needs no hint.
inline constexpr uint64_t kLargestCachedRead = uint64_t{256} * 1024;

// Who checks that the bytes read are those written. A frame carries a checksum that its reader must check anyway.
enum class Verify : uint8_t { kHere, kByReader };

struct ListedEntry {
  std::map<uint32_t, uint64_t> sizes;  // By index, of all blobs that are not lost.
  Bytes record;                        // Either is empty if it is missing or damaged.
  Bytes retention;
};

using ListedEntries = std::map<EntryId, ListedEntry>;

// Gives the hashes under which a record can be found. Any thread may call it.
using Tagger = std::function<std::vector<uint64_t>(ByteSpan record)>;

// Holds blobs in a persistent medium behind the memory. Any thread may call, but one at a time changes the entries of
// each queue.
class Tier {
 public:
  Tier() = default;
  Tier(const Tier&) = delete;
  Tier& operator=(const Tier&) = delete;
  virtual ~Tier() = default;

  // The most that its user may keep in it, by CostOf. It falls when a drive is lost.
  [[nodiscard]] virtual uint64_t capacity() const = 0;
  [[nodiscard]] virtual uint64_t CostOf(uint64_t size) const { return size; }
  [[nodiscard]] virtual uint64_t CostOfRecord(EntryId /*entry*/, uint64_t size) const { return size; }

  // The id for a new entry, which is `least` or more. It decides where the entry lies.
  virtual EntryId Place(EntryId least) { return least; }

  // Whether the entry lay on a drive that has failed.
  [[nodiscard]] virtual bool HasLost(EntryId /*entry*/) const { return false; }

  [[nodiscard]] virtual size_t queues() const { return 1; }
  [[nodiscard]] virtual size_t QueueOf(EntryId /*entry*/) const { return 0; }

  // No entry that it held when it was opened has a greater id.
  [[nodiscard]] virtual EntryId last_entry() const = 0;

  // Roughly the cost of those that List has yet to give, and no more than that.
  [[nodiscard]] virtual uint64_t unlisted_bytes() const = 0;

  // The next few entries, from `first` on, or none at the end. The first call is for kNoEntry, and each goes on from
  // the one before.
  virtual Result<ListedEntries> List(EntryId first) = 0;

  // Adds the entries from `first` on that have a record with this tag. After a failure, some are missing.
  virtual Status ListTagged(uint64_t tag, EntryId first, ListedEntries& into) = 0;

  // Fills `out`, which must have the blob's size. Only kDamaged and kNotFound say anything about the blob.
  virtual Status Read(BlobKey key, std::span<uint8_t> out, Verify verify) const = 0;
  Status Read(BlobKey key, std::span<uint8_t> out) const { return Read(key, out, Verify::kHere); }

  // A hint that its blobs are about to be read. It does not wait for them.
  virtual void ReadAhead(EntryId /*entry*/) const {}

  // Only a record may be written again without an Erase. A crash may undo any change since the last Flush.
  virtual Status Write(BlobKey key, ByteSpan bytes) = 0;

  // All of its blobs. Even after a failure it takes effect, once the tier works again. After damage, the next start may
  // list those that have not been wiped.
  virtual Status Erase(EntryId entry) = 0;

  // Makes the changes so far outlast a crash.
  virtual Status Flush() = 0;

  // Waits until no file holds the bytes of anything that was erased or replaced before the call.
  virtual Status Wipe(Deadline /*deadline*/) { return {}; }
};

}  // namespace kvtrie
