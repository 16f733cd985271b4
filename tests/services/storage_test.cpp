// The data folder, and what a node makes of it when it starts.
#include <fstream>

#include "services/storage/disk/disk_tier.h"
#include "tests/support/all_blobs.h"
#include "tests/support/rig.h"

namespace kvtrie::test {
namespace {

namespace fs = std::filesystem;
using Storage = Rig;

TEST_F(Storage, ACleanRestartKeepsSegmentsBranchesAndProfiles) {
  const std::vector<Token> tokens = ToyModel::Text(1, 600);
  const std::vector<Token> branch = Branch(tokens, 300, 530);
  const auto exact = Connect();
  Put(*exact, Branch(tokens, 70, 70));
  Put(*exact, tokens);
  Put(*exact, branch);
  Put(*Connect(Quality::kHigh), tokens);
  const double bytes = node->metrics().stored_bytes.Value();

  StartNode();
  EXPECT_EQ(node->metrics().stored_bytes.Value(), bytes);
  ExpectHit(*exact, tokens, 600);
  ExpectHit(*exact, branch, 530);
  ExpectHit(*ConnectReader(Quality::kHigh), tokens, 600);
  EXPECT_EQ(Put(*exact, tokens).bytes, 0);
}

TEST_F(Storage, AnEntryThatACrashLeftUnfinishedIsDroppedWhole) {
  const std::vector<Token> tokens = ToyModel::Text(1, 600);
  const auto client = Connect();
  Put(*client, tokens);
  StopNode();
  prometheus::Registry registry;
  NodeMetrics metrics(registry);
  const auto open = [&] { return Must(OpenDiskTier({settings.data_dirs, settings.disk_bytes, kMiB}, metrics)); };
  {
    // The second entry loses its frame, and the third its record.
    const std::unique_ptr<Tier> tier = open();
    std::map<BlobKey, uint64_t> listed = AllBlobsOf(*tier);
    ASSERT_EQ(listed.erase(kNodeRecord), 1);
    for (const int kept : {3, 4}) {
      const auto [key, size] = *std::next(listed.begin(), kept);
      Bytes bytes(size);
      Must(tier->Read(key, bytes));
      Must(tier->Erase(key.entry));
      Must(tier->Write(key, bytes));
    }
    Must(tier->Flush());
  }
  StartNode();
  EXPECT_EQ(Stored(*client, tokens), 256);
  StopNode();
  EXPECT_EQ(AllBlobsOf(*open()).size(), 3) << "the node's record, and the first entry's frame and record";
}

TEST_F(Storage, AByteFlippedOnDiskIsAMissThatTheNextPutHeals) {
  const std::vector<Token> tokens = ToyModel::Text(1, 768);
  const auto client = ConnectRaw();
  Put(*client, tokens);
  StopNode();
  int flipped = 0;
  const Bytes needle = model.Prefill(tokens).Bits({300, 301});
  for (const fs::path& region : RegionsUnder(settings.data_dirs[0])) {
    std::fstream file(region, std::ios::in | std::ios::out | std::ios::binary);
    const size_t place = (std::ostringstream() << file.rdbuf()).str().find(AsText(needle).substr(0, 64));
    if (place != std::string::npos &&
        file.seekp(static_cast<std::streamoff>(place)).put(static_cast<char>(needle[0] ^ 1)))
      ++flipped;
  }
  ASSERT_EQ(flipped, 1);

  StartNode();
  ExpectHit(*client, tokens, 256);
  EXPECT_EQ(node->metrics().integrity_failures.Value(), 1);
  Put(*client, tokens);
  ExpectHit(*client, tokens, 768);
}

TEST_F(Storage, AFolderInUseIsRefused) {
  settings.listen = "127.0.0.1:0";
  EXPECT_TRUE(Fails(Node::Start(settings), Code::kInvalidArgument, "in use by another node"));
}

TEST_F(Storage, AFolderOfANewerFormatIsRefusedAndLeftAlone) {
  const std::vector<Token> tokens = ToyModel::Text(1, 20);
  Put(*Connect(), tokens);
  StopNode();
  std::ofstream(settings.data_dirs[0] / "KVTRIE") << "format 3\n";
  EXPECT_TRUE(Fails(Node::Start(settings), Code::kInvalidArgument, "format 3, which is newer than format 2"));
  std::ofstream(settings.data_dirs[0] / "KVTRIE") << "format 2\r\n";
  StartNode();
  ExpectHit(*Connect(), tokens, 20);
}

TEST_F(Storage, SomeoneElsesFolderIsRefusedAndLeftAlone) {
  StopNode();
  settings.data_dirs = {folder.path()};
  EXPECT_TRUE(Fails(Node::Start(settings), Code::kInvalidArgument, "not a kvtrie data folder"));
  EXPECT_FALSE(fs::exists(folder.path() / "KVTRIE"));
  settings.data_dirs = {folder.path() / "toy.kvprofile"};
  EXPECT_TRUE(Fails(Node::Start(settings), Code::kInvalidArgument, "cannot use the data folder"));
  settings.data_dirs = {folder.path() / "volume"};
  fs::create_directories(settings.data_dirs[0] / "lost+found");
  EXPECT_TRUE(Node::Start(settings).ok());
}

TEST_F(Storage, APortInUseIsRefused) {
  settings.data_dirs.clear();
  EXPECT_TRUE(Fails(Node::Start(settings), Code::kInvalidArgument, "cannot listen on 127.0.0.1"));
}

}  // namespace
}  // namespace kvtrie::test
