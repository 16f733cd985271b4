// What each released format stored opens whole in this release.
#include "tests/golden/golden.h"

#include <set>

#include "client/extensions/replay/archive.h"
#include "client/profiles/profile_file.h"
#include "kernels/backends/choice.h"
#include "services/shard/cache_store.h"
#include "services/storage/disk/data_folder.h"
#include "tests/support/rig.h"

namespace kvtrie::test {
namespace {

class Golden : public Rig, public testing::WithParamInterface<const char*> {
 protected:
  Golden() {
    StopNode();
    std::filesystem::remove_all(settings.data_dirs[0]);
    const std::filesystem::path data = GoldenFolder(1).parent_path() / GetParam();
    std::filesystem::copy(data, settings.data_dirs[0], std::filesystem::copy_options::recursive);
    if (data.filename() == "encrypted") settings.disk_key = data.parent_path() / "disk.key";
  }

  [[nodiscard]] Bytes File(const std::filesystem::path& name) const {
    std::ifstream file(files / name);
    return {std::istreambuf_iterator(file), {}};
  }

  // A lossy value may differ in its last places from one back end to the next.
  static bool AlmostSame(const OwnedKv& read, ByteSpan rows) {
    const Bytes bits = read.Bits({0, read.view().tokens});
    const DType dtype = read.geometry().dtype;
    const float share = ElementBytes(dtype) == 1 ? 0.125F : 0.01F;
    for (size_t at = 0; at < bits.size() && bits.size() == rows.size(); at += ElementBytes(dtype)) {
      const float wanted = LoadElement(dtype, &rows[at]);
      if (!(std::abs(LoadElement(dtype, &bits[at]) - wanted) <= share * std::max(1.0F, std::abs(wanted)))) return false;
    }
    return bits.size() == rows.size();
  }

  void ExpectWhole(const GoldenPrompt& golden, std::string_view backend) {
    SCOPED_TRACE(Concat(golden.name, " on ", backend));
    ClientOptions options = golden.ReaderAt(settings.listen);
    options.backend = backend;
    std::set<Bytes> fetched;
    const auto keep = [&fetched](const std::vector<CaughtFrame>& frames) {
      for (const CaughtFrame& frame : frames) fetched.insert(frame.bytes);
    };
    const OwnedKv read(golden.geometry, static_cast<uint32_t>(golden.tokens.size()));
    const Outcome hit =
        Must(Connect(options, {.fetched = keep})->Get({{golden.prompt(), read.view()}}, Soon()).get()[0]);
    ASSERT_EQ(hit.tokens, golden.tokens.size()) << hit.reason.message();
    EXPECT_EQ(AsText(hit.state), golden.state);
    const Bytes rows = File(golden.name + ".rows");
    EXPECT_TRUE(golden.quality == Quality::kExact ? read.Bits({0, hit.tokens}) == rows : AlmostSame(read, rows));
    for (size_t frame = 0; frame < golden.frames; ++frame) EXPECT_TRUE(fetched.contains(File(golden.FrameName(frame))));
  }

  // The first prompt of a folder that has no data folder.
  void ExpectDecoded(const std::filesystem::path& own, const std::filesystem::path& profile_file) const {
    const GoldenPrompt golden = nlohmann::json::parse(File(own / "prompts.json")).front();
    const Digest root = RootOf(golden.ReaderAt("").model, golden.quality, golden.salt);
    const KeyChain keys = Must(KeyChain::Make(root, golden.tokens));
    const std::shared_ptr<const Profile> profile = Must(ReadProfile(profile_file)).profile;
    for (const Backend* backend : AvailableBackends()) {
      const auto codec = Must(MakeCodec(CodecId::kPredictive, golden.quality, profile, *backend));
      const OwnedKv read(golden.geometry, keys.size());
      for (size_t index = 0; index < golden.frames; ++index) {
        const Bytes bytes = File(own / golden.FrameName(index));
        const VerifiedFrame frame = Must(VerifiedFrame::Verify(bytes, keys, keys.size()));
        KvSlice slice = read.Slice({0, keys.size()}, frame.header().part);
        slice.prompt = golden.tokens;
        Must(codec->Decode(frame.payload(), slice, keys.size()));
      }
      EXPECT_TRUE(AlmostSame(read, File(own / (golden.name + ".rows")))) << backend->name();
    }
  }

  const std::filesystem::path files = GoldenFolder(1);  // Format 2 changed only the data folder.
  const std::vector<GoldenPrompt> prompts = nlohmann::json::parse(File("prompts.json"));
};

INSTANTIATE_TEST_SUITE_P(Format, Golden, testing::Values("format-1/data", "format-2/data", "format-2/encrypted"));
static_assert(kDataFolderVersion == 2, "a new format needs golden files");

TEST_P(Golden, ItsDataFolderGivesEveryPromptOnEveryBackEnd) {
  StartNode();
  EXPECT_GT(node->metrics().pinned_bytes.Value(), 0);
  EXPECT_EQ(node->store().tombstones().tombstones_size(), 1);
  ASSERT_FALSE(prompts.empty());
  for (const Backend* backend : AvailableBackends()) {
    for (const GoldenPrompt& golden : prompts) ExpectWhole(golden, backend->name());
  }
}

TEST_P(Golden, ItNeedsNoneOfRocksDbsTables) {
  const std::vector<std::filesystem::path> all = FilesUnder(settings.data_dirs[0]);
  ASSERT_TRUE(std::filesystem::remove(*std::ranges::find(all, "CURRENT", &std::filesystem::path::filename)));
  StartNode();
  for (const GoldenPrompt& golden : prompts) ExpectWhole(golden, "");
}

TEST_P(Golden, ItsProfileStillServesAWriter) {
  StartNode();
  ClientOptions options = Options(Quality::kHigh);
  options.profile = files / "toy.kvprofile";
  const auto client = Must(Client::Connect(options));
  const std::vector<Token> tokens = ToyModel::Text(2, 40);
  Put(*client, tokens);
  EXPECT_EQ(CounterValue(*client, "kvtrie_client_fallback_frames_total"), 0);
  ExpectHit(*client, tokens, 40);
}

TEST_P(Golden, ItsProfileDecodesTheFramesOfScaledFloat8) {
  ExpectDecoded(GoldenScalesFolder(), files / "toy.kvprofile");
}

TEST_P(Golden, CodedFirstTokensDecode) {
  ExpectDecoded(GoldenFirstTokenFolder(), GoldenFirstTokenFolder() / "toy.kvprofile");
}

TEST_P(Golden, ItsArchivesGiveTheirTokens) {
  const std::vector<float> logits = GoldenLogits();
  for (const char* name : {"tokens.archive", "token_ids.archive"}) {
    const ArchivedTokens read =
        ReadArchive(File(name), "toy", 200, [&logits](auto /*fed*/) { return std::span(logits); });
    Must(read.reason);
    EXPECT_TRUE(std::ranges::equal(BytesOf(std::span(read.ids)), File("archive.ids"))) << name;
  }
}

}  // namespace
}  // namespace kvtrie::test
