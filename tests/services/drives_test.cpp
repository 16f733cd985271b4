// A node with several data folders.
#include "tests/support/folder.h"
#include "tests/support/made_up_blocks.h"
#include "tests/support/waiting.h"

namespace kvtrie::test {
namespace {

class Drives : public testing::Test {
 protected:
  static constexpr uint64_t kPrompts = 120;

  Drives() {
    Open({"a", "b", "c"});
    Write(0, kPrompts);
  }

  void Name(std::initializer_list<const char*> names) {
    store.reset();
    settings.data_dirs.clear();
    for (const char* name : names) settings.data_dirs.push_back(folder.path() / name);
  }

  void Open(std::initializer_list<const char*> names) {
    Name(names);
    store = Must(CacheStore::Open(settings, metrics));
  }

  testing::AssertionResult RefusesUnchanged(std::initializer_list<const char*> names, const char* cause) {
    Name(names);
    const auto before = SnapshotOf(folder.path());
    const testing::AssertionResult refused = Fails(CacheStore::Open(settings, metrics), Code::kInvalidArgument, cause);
    return SnapshotOf(folder.path()) == before ? refused : testing::AssertionFailure() << "a folder has changed";
  }

  void Write(uint64_t first, uint64_t count) {
    MadeUpWriter writer(*store, 2, 4096);
    for (uint64_t prompt = first; prompt < first + count; ++prompt) writer.Write(prompt, 0);
    Must(store->Sync(Soon()));
  }

  [[nodiscard]] uint64_t Readable(uint64_t first = 0, uint64_t count = kPrompts) const {
    uint64_t whole = 0;
    for (uint64_t prompt = first; prompt < first + count; ++prompt) whole += ReadsWhole(*store, prompt) ? 1U : 0U;
    return whole;
  }

  TemporaryFolder folder;
  NodeSettings settings = {.memory_bytes = 16 * kMiB, .disk_bytes = 96 * kMiB};
  prometheus::Registry registry;
  NodeMetrics metrics{registry};
  std::unique_ptr<CacheStore> store;
};

TEST_F(Drives, TheyShareTheEntriesMayBeNamedInAnyOrderAndMayGrowInNumber) {
  Open({"new", "c", "a", "b"});
  EXPECT_EQ(Readable(), kPrompts);
  Write(kPrompts, kPrompts);
  for (const char* name : {"a", "b", "c"})
    EXPECT_GT(BytesUnder(folder.path() / name), (kPrompts / 3 + kPrompts / 4) * 8192);
  EXPECT_GT(BytesUnder(folder.path() / "new"), kPrompts / 4 * 8192);
  EXPECT_TRUE(RefusesUnchanged({"a", "b", "c"}, "1 of the node's 4 drives is missing"));
}

TEST_F(Drives, OneThatIsMissingOrForeignOrNamedTwiceIsRefusedAndNothingChanges) {
  Open({"other"});
  std::filesystem::create_directory(folder.path() / "unmounted");
  std::filesystem::copy(folder.path() / "a", folder.path() / "copy", std::filesystem::copy_options::recursive);
  EXPECT_TRUE(RefusesUnchanged({"a", "b", "unmounted"}, "--allow-missing-drives"));
  EXPECT_TRUE(RefusesUnchanged({"absent", "a"}, "2 of the node's 3 drives are missing"));
  EXPECT_TRUE(RefusesUnchanged({"a", "b", "c", "other"}, "of different nodes"));
  EXPECT_TRUE(RefusesUnchanged({"a", "b", "c", "copy"}, "the same drive as another"));
  EXPECT_TRUE(RefusesUnchanged({"a", "b", "c", "b/"}, "twice"));
  EXPECT_TRUE(RefusesUnchanged({"a", "b", "c", "b/inner"}, "inside it"));
  Open({"a", "b", "c"});
  EXPECT_EQ(Readable(), kPrompts);
}

TEST_F(Drives, OneThatIsGivenUpCostsOnlyItsShareAndNoDrop) {
  v1::Tombstone drop;
  drop.set_tenant("gone");
  store->Drop(drop);
  settings.allow_missing_drives = true;
  Open({"replacement", "b", "c"});
  EXPECT_EQ(Readable(), kPrompts / 3 * 2);
  EXPECT_EQ(store->tombstones().tombstones_size(), 1);
  Write(0, kPrompts);
  settings.allow_missing_drives = false;
  Open({"replacement", "b", "c"});
  EXPECT_EQ(Readable(), kPrompts);
}

TEST_F(Drives, OneThatFailsUnderTheNodeCostsOnlyItsShareAndTakesNoMore) {
  settings.bad_sector_timeout = std::chrono::milliseconds(200);
  Open({"a", "b", "c"});
  const double capacity = metrics.capacity_bytes.Value();
  std::filesystem::rename(folder.path() / "b", folder.path() / "away");
  std::ofstream(folder.path() / "b").flush();
  MadeUpWriter writer(*store, 2, 4096);
  for (uint64_t prompt = 1000; prompt < 1003; ++prompt) writer.Write(prompt, 0);
  ASSERT_TRUE(Eventually([&] { return metrics.capacity_bytes.Value() < capacity; }));
  EXPECT_EQ(metrics.capacity_bytes.Value(), capacity / 3 * 2);
  EXPECT_EQ(metrics.failed_drives.Value(), 1);
  EXPECT_EQ(metrics.segments.Value(), (kPrompts + 3) / 3 * 2);
  EXPECT_EQ(Readable(), kPrompts / 3 * 2);
  EXPECT_FALSE(store->Wipe(Soon()).ok());
  Write(0, kPrompts);

  store.reset();
  std::filesystem::remove(folder.path() / "b");
  Open({"a", "away", "c"});
  EXPECT_EQ(Readable(), kPrompts);
}

}  // namespace
}  // namespace kvtrie::test
