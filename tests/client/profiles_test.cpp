// Profile files, and how a profile gets from a writer to a reader.
#include <fstream>

#include "client/profiles/profile_file.h"
#include "common/rpc/wire.h"
#include "tests/support/proxy.h"
#include "tests/support/rig.h"

namespace kvtrie::test {
namespace {

class Profiles : public Rig {
 protected:
  std::unique_ptr<Client> ReaderBehind(const Proxy& proxy) {
    ClientOptions options = Options(Quality::kHigh);
    options.address = proxy.address();
    options.profile.clear();
    return Connect(std::move(options), {});
  }
};

TEST_F(Profiles, OneOfAnotherCheckpointOrRopeIsRefusedAtConnect) {
  ClientOptions options = Options(Quality::kHigh);
  options.model.geometry.layers[0].rope.frequencies[1] = 0.5F;
  EXPECT_TRUE(Fails(Client::Connect(options), Code::kInvalidArgument, "other RoPE settings"));
  options.model.weights = "fine-tuned";
  EXPECT_TRUE(
      Fails(Client::Connect(options), Code::kInvalidArgument, "another checkpoint (toy) than this model (fine-tuned)"));
}

TEST_F(Profiles, AFileThatIsNoProfileSaysWhy) {
  constexpr Code kBad = Code::kInvalidArgument;
  EXPECT_TRUE(Fails(ReadProfile(folder.path() / "absent"), kBad, "No such file"));
  EXPECT_TRUE(Fails(ReadProfile(folder.path()), kBad, "directory"));
  EXPECT_TRUE(Fails(ParseProfile({}), kBad, "not a safetensors file"));
  EXPECT_TRUE(Fails(ParseProfile({2, 0, 0, 0, 0, 0, 0, 0, '{', '}'}), kBad, "not one that `kvtrie calibrate` made"));
  EXPECT_TRUE(Fails(ParseProfile({1, 0, 0, 0, 0, 0, 0, 0, '{'}), kBad, "malformed"));
  EXPECT_TRUE(Fails(ParseProfile(SafetensorsOf(model.tensors(), "toy", "3")), kBad,
                    "format 3, and this release reads up to format 2"));
  Bytes bytes = SafetensorsOf(model.tensors(), "toy");
  bytes.pop_back();
  EXPECT_TRUE(Fails(ParseProfile(bytes), kBad, "cut short"));
}

TEST_F(Profiles, ADownloadThatBreaksOffIsAMissAndResumes) {
  const std::vector<Token> tokens = ToyModel::Text(1, 300);
  Put(*Connect(Quality::kHigh), tokens);
  const auto cut_once = [](std::span<uint8_t> bytes, uint64_t offset) {
    constexpr uint64_t kCut = 2 * kPieceBytes + kPieceBytes / 4;
    return offset > kCut || offset + bytes.size() <= kCut;
  };
  // gRPC drops the pieces that a slow reader has not taken by the cut, and then there is less to resume from.
  EXPECT_TRUE(Eventually([&] {
    const Proxy proxy(node->address(), {.meddle = cut_once});
    const auto reader = ReaderBehind(proxy);
    ExpectHit(*reader, tokens, 0);
    ExpectHit(*reader, tokens, 300);
    ExpectHit(*reader, tokens, 300);
    return proxy.bytes_to_clients() < std::filesystem::file_size(Options(Quality::kHigh).profile) + kPieceBytes;
  }));
}

TEST_F(Profiles, OneThatArrivesAlteredIsNotUsed) {
  const std::vector<Token> tokens = ToyModel::Text(1, 300);
  Put(*Connect(Quality::kHigh), tokens);
  const auto flip_padding = [](std::span<uint8_t> bytes, uint64_t /*offset*/) {
    if (const auto padding = std::ranges::search_n(bytes, 1000, 1); !padding.empty()) padding[500] = 0;
    return true;
  };
  const Proxy proxy(node->address(), {.meddle = flip_padding});
  EXPECT_TRUE(Fails(Get(*ReaderBehind(proxy), tokens).reason, Code::kDamaged, "hash"));
}

TEST_F(Profiles, AReadersCachedCopyIsCheckedAndReplaced) {
  const std::vector<Token> tokens = ToyModel::Text(1, 40);
  Put(*Connect(Quality::kHigh), tokens);
  ClientOptions options = Options(Quality::kHigh);
  const std::filesystem::path original = std::exchange(options.profile, {});
  options.profile_cache = folder.path() / "cache";
  ExpectHit(*Must(Client::Connect(options)), tokens, 40);
  const std::filesystem::path cached = std::filesystem::directory_iterator(options.profile_cache)->path();

  model.SetTensor<float>("high.step", {1}, {5});
  std::ofstream(cached) << AsText(SafetensorsOf(model.tensors(), ToyModel::kCheckpoint));
  ExpectHit(*Must(Client::Connect(options)), tokens, 40);
  EXPECT_EQ(Must(ReadProfile(cached)).profile->hash(), Must(ReadProfile(original)).profile->hash());
}

TEST_F(Profiles, OneMovesOnceAndTwoCanServeOnePrompt) {
  const std::vector<Token> tokens = ToyModel::Text(1, 600);
  const auto old_writer = Connect(Quality::kHigh);
  const OwnedKv kv = model.Prefill(Branch(tokens, 100, 100));
  std::vector<Client::Batch> calls;
  for (const char* salt : {"", "a", "b", "c"})
    calls.push_back(old_writer->Put({{{Branch(tokens, 100, 100), salt}, kv.view()}}, Soon()));
  for (Client::Batch& call : calls) EXPECT_EQ(Must(call.get()[0]).tokens, 100);
  Put(*old_writer, Branch(tokens, 300, 300));
  EXPECT_EQ(node->metrics().abandoned_writes.Value(), 0);  // A second upload would have been discarded.

  model.SetTensor<float>("high.step", {1}, {0.07F});
  std::ofstream(Options(Quality::kHigh).profile) << AsText(SafetensorsOf(model.tensors(), ToyModel::kCheckpoint));
  Put(*Connect(Quality::kHigh), tokens);
  ExpectHit(*ConnectReader(Quality::kHigh), tokens, 600);
  ExpectHit(*old_writer, tokens, 600);
}

}  // namespace
}  // namespace kvtrie::test
