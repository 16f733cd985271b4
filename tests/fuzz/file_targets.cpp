// Profiles, traces, and what a node reads from its data folder.
#include <fstream>
#include <sstream>

#include "client/profiles/profile_file.h"
#include "kernels/backends/choice.h"
#include "kernels/codecs/registry.h"
#include "services/replay/simulation.h"
#include "services/storage/disk/disk_tier.h"
#include "services/storage/disk/format_1.h"
#include "tests/fuzz/target.h"
#include "tests/support/folder.h"
#include "tests/support/forgetful_tier.h"
#include "tests/support/made_up_blocks.h"
#include "tests/support/safetensors.h"
#include "tests/support/toy_model.h"

namespace kvtrie::test {
namespace {

// A profile is too large to mutate blindly. So an input is a whole file, the header of the toy profile, or changes to
// its tensors. A profile that is accepted must then keep the codecs in bounds.
class ProfileTarget final : public FuzzTarget {
 public:
  ProfileTarget() {
    FieldReader reader(file_);
    AddSeed({kHeader}, reader.Take(reader.Read<uint64_t>()));
    data_ = reader.rest();
    for (const auto& [name, tensor] : model_.tensors()) {
      if (tensor.bytes.size() < sizeof(Change::value)) continue;
      const Change none = {static_cast<uint16_t>(names_.size()), 0, FieldReader(tensor.bytes).Read<uint32_t>()};
      AddSeed({kTensors}, BytesOf(std::span(&none, 1)));
      names_.push_back(name);
    }
  }

  bool Run(ByteSpan input) override {
    FieldReader reader(input);
    const int kind = reader.Read<uint8_t>() % 8;
    const auto profile = kind >= kTensors ? WithChanges(reader) : Parse(reader.rest(), kind == kHeader);
    if (!profile.ok() || !(*profile)->Fits(model_.geometry()).ok()) return false;
    const Backend& backend = *backends_[input.size() % backends_.size()];
    const Quality quality = kLossyQualities.at(input.back() % kLossyQualities.size());
    Exercise(*Must(MakeCodec(CodecId::kPredictive, quality, *profile, backend)));
    Exercise(*Must(MakeCodec(CodecId::kLadder, Quality::kExact, *profile, backend)));
    return true;
  }

 private:
  static constexpr uint8_t kHeader = 1;
  static constexpr uint8_t kTensors = 2;

  struct Change {
    uint16_t tensor = 0;
    uint16_t word = 0;
    uint32_t value = 0;
  };

  [[nodiscard]] Result<std::shared_ptr<const Profile>> Parse(ByteSpan bytes, bool as_header) const {
    Bytes file;
    if (as_header) AppendField(file, uint64_t{bytes.size()});
    AppendBytes(file, bytes);
    if (as_header) AppendBytes(file, data_);
    const Result<ProfileFile> parsed = ParseProfile(std::move(file));
    KVTRIE_RETURN_IF_ERROR(parsed.status());
    return parsed->profile;
  }

  Result<std::shared_ptr<const Profile>> WithChanges(FieldReader& reader) const {
    const auto changed = std::make_shared<std::map<std::string, Bytes>>();
    ProfileSource source = {.tensors = model_.tensors(), .memory = changed};
    for (auto change = reader.Read<Change>(); !reader.overran(); change = reader.Read<Change>()) {
      const std::string& name = names_[change.tensor % names_.size()];
      ByteSpan& tensor = source.tensors.at(name).bytes;
      Bytes& bytes = changed->try_emplace(name, tensor.begin(), tensor.end()).first->second;
      std::memcpy(&bytes[change.word % (bytes.size() / 4) * 4], &change.value, sizeof(change.value));
      tensor = bytes;
    }
    return Profile::Make(std::move(source));
  }

  void Exercise(const Codec& codec) const {
    const OwnedKv decoded(model_.geometry(), kv_.view().tokens);
    for (const Part& part : codec.Parts(model_.geometry())) {
      KvSlice slice = {&model_.geometry(), &kv_.view(), part, {0, kv_.view().tokens}, tokens_};
      Bytes payload;
      if (!codec.Encode(slice, payload).ok()) continue;
      slice.view = &decoded.view();
      Must(codec.Decode(payload, slice, slice.range.end));
      if (codec.id() != CodecId::kLadder) continue;
      Bytes written;
      Bytes read;
      KvRows(model_.geometry(), kv_.view(), part, slice.range).AppendTo(written);
      KvRows(model_.geometry(), decoded.view(), part, slice.range).AppendTo(read);
      Require(read == written, "exact restores every bit under any profile");
    }
  }

  const std::vector<const Backend*> backends_ = AvailableBackends();
  const ToyModel model_;
  const std::vector<Token> tokens_ = ToyModel::Text(1, 5);
  const OwnedKv kv_ = model_.Prefill(tokens_);
  const Bytes file_ = SafetensorsOf(model_.tensors(), ToyModel::kCheckpoint);
  ByteSpan data_;
  std::vector<std::string> names_;
};

class TraceTarget final : public FuzzTarget {
 public:
  TraceTarget() {
    AddSeed({}, AsBytes("\xEF\xBB\xBF{\"timestamp\": 5, \"hash_ids\": [1, 2, 3], \"log_probs\": [-1, -2.5, -9]}\r\n\n"
                        "{\"hash_ids\": [1, 2, 4, 5, 6]}\n{\"timestamp\": 2.5, \"hash_ids\": [-7, 8]}\n"
                        "{\"hash_ids\": [1, 2, 3, 9], \"input_length\": 2000}"));
    AddSeed({}, AsBytes(R"({"block_size": 32, "input_length": 70, "hash_ids": [1, 2, 3], "link_ids": [4, 5, 6]})"));
  }

  bool Run(ByteSpan input) override {
    std::istringstream text{std::string(AsText(input))};
    const Result<Trace> trace = ReadTrace(text);
    if (!trace.ok()) return false;
    const uint64_t capacity = 2 + input.size() % 6;
    const double best = ReplayBelady(*trace, capacity);
    Require(best <= HitRatioLimit(*trace), "no cache beats one that never evicts");
    for (const PolicyChoice policy : {PolicyChoice::kReuse, PolicyChoice::kLru}) {
      const double ratio = Replay(*trace, {capacity, policy});
      Require(ratio >= 0 && ratio <= best, "no policy beats one that knows the future");
    }
    return true;
  }
};

// A blob file of format 1, or a node's records past their checksums.
class FolderTarget final : public FuzzTarget {
 public:
  FolderTarget() {
    const TemporaryFolder folder;
    {
      const auto store = Must(CacheStore::Open({.data_dirs = {folder.path()}, .memory_bytes = 16 * kMiB}, metrics_));
      v1::Tombstone drop;
      drop.set_tenant("gone");
      store->Drop(drop);
      MadeUpWriter writer(*store, 2);
      for (uint32_t block = 0; block < 3; ++block) writer.Write(1, block);
    }
    Bytes records;
    const std::unique_ptr<Tier> disk = Must(OpenDiskTier({{folder.path()}, 64 * kMiB, kMiB}, metrics_));
    for (const auto& [id, entry] : Must(disk->List(kNoEntry))) AppendSized(records, entry.record);
    std::ifstream old(KVTRIE_TESTS_DIR "/golden/format-1/data/kvtrie-rocksdb-1/000011.blob");
    AddSeed({0}, AsBytes((std::ostringstream() << old.rdbuf()).str()));
    AddSeed({1}, records);
  }

  bool Run(ByteSpan input) override {
    FieldReader reader(input);
    if (reader.Read<uint8_t>() == 0) return ReadRows(reader.rest());
    ListedEntries entries;
    for (EntryId id = kNoEntry; !AtEnd(reader); ++id) {
      ListedEntry& entry = entries[id] = {.record = TakeSized(reader)};
      entry.retention = entry.record;
      TagsOfRecord(entry.record);
      if (const Result<Record> record = Record::Parse(entry.record); record.ok()) {
        for (const StoredBlob& blob : record->blobs) entry.sizes[blob.index] = blob.size;
      }
    }
    const size_t count = entries.size();
    CapacityManager capacity_manager(kMiB, std::make_unique<ForgetfulTier>(kMiB), {PolicyChoice::kLru}, metrics_);
    capacity_manager.SetShares({{kDefaultTenant, 1}});
    Tombstones tombstones;
    tombstones.Restore(entries[kNoEntry].record);
    IndexLoader loader(capacity_manager, tombstones, count);
    const std::vector<IndexLoader::Parsed> parsed = IndexLoader::Parse(entries);
    for (const IndexLoader::Parsed& entry : parsed) loader.LoadInTurn(entry);
    loader.Finish();
    for (const auto& [id, record, record_size, retention_size] : parsed) {
      if (const Entry* const entry = capacity_manager.catalog().Find(id)) RequireRoundTrip(*record, *entry);
    }
    const size_t listed = capacity_manager.catalog().size();
    for (EntryId id = 1; id < count; ++id) {
      if (Entry* const entry = capacity_manager.catalog().Find(id)) capacity_manager.Remove(*entry, v1::FATE_DROPPED);
    }
    Require(capacity_manager.catalog().size() == 0, "every entry can be removed");
    return listed > 0 && listed + 1 == count;
  }

 private:
  // The index keeps only a part of a record, and only its blobs can be had back from there.
  static void RequireRoundTrip(const Record& loaded, const Entry& entry) {
    Record rebuilt = loaded;
    rebuilt.blobs = Catalog::BlobsOf(entry);
    const std::string written = rebuilt.Serialise();
    Require(written == loaded.Serialise(), "the index gives back the blobs of a record");
    Require(Must(Record::Parse(AsBytes(written))).Serialise() == written, "a loaded record can be written and read");
  }

  static bool ReadRows(ByteSpan bytes) {
    std::istringstream file{std::string(AsText(bytes))};
    uint64_t end = 0;
    return format_1::VisitRows(file, bytes.size(), [&](const format_1::Row& row) {
      Require(row.offset_in_file > std::exchange(end, row.offset_in_file + row.size) && end <= bytes.size(),
              "rows lie in the file, one after another");
    });
  }

  prometheus::Registry registry_;
  NodeMetrics metrics_{registry_};
};

}  // namespace

void AddFileTargets(FuzzTargets& targets) {
  targets["folder"] = [] { return std::make_unique<FolderTarget>(); };
  targets["profile"] = [] { return std::make_unique<ProfileTarget>(); };
  targets["trace"] = [] { return std::make_unique<TraceTarget>(); };
}

}  // namespace kvtrie::test
