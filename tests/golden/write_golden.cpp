// Writes the golden files of a new format, once. tests/golden/README.md has the command.
#include "client/extensions/replay/archive.h"
#include "kernels/codecs/tokens/distribution.h"
#include "services/shard/cache_store.h"
#include "services/storage/disk/data_folder.h"
#include "tests/golden/golden.h"
#include "tests/support/edited.h"
#include "tests/support/rig.h"

namespace kvtrie::test {
namespace {

class GoldenWriter : public Rig {
 protected:
  void Save(const std::string& name, ByteSpan bytes) const { std::ofstream(out / name) << AsText(bytes); }

  // A prompt is stored in two segments if `first_turn` is set.
  void Add(GoldenPrompt golden, DType dtype, bool with_profile, uint32_t first_turn = 0) {
    Add(std::move(golden), ToyModel(dtype), with_profile, first_turn);
  }

  void Add(GoldenPrompt golden, ToyModel toy, bool with_profile, uint32_t first_turn = 0) {
    toy.Forget();
    golden.geometry = toy.geometry();
    golden.geometry.recurrent = !golden.state.empty();
    if (golden.salt.empty()) golden.salt = golden.name;
    OwnedKv kv = toy.Prefill(golden.tokens);
    if (golden.salt == golden.name) AddOddValues(kv);
    ClientOptions options = golden.ReaderAt(settings.listen);
    if (with_profile) options.profile = profile;
    options.near_duplicates = golden.salt == "near";
    const auto writer = Must(Client::Connect(options));
    Prompt turn = golden.prompt();
    turn.tokens.resize(first_turn);
    if (first_turn > 0) Must(Must(writer->Put({{turn, kv.First(first_turn)}}, Soon()).get()[0]).reason);
    Must(Must(writer->Put({{golden.prompt(), kv.view(), {}, AsBytes(golden.state)}}, Soon()).get()[0]).reason);
    if (golden.name == "raw") Must(Must(writer->Pin({golden.prompt()}, Soon()).get()[0]).reason);

    const auto save_frames = [&](const std::vector<CaughtFrame>& frames) {
      for (const CaughtFrame& frame : frames) Save(golden.FrameName(golden.frames++), frame.bytes);
    };
    options = golden.ReaderAt(settings.listen);
    options.backend = "scalar";
    const OwnedKv read(golden.geometry, kv.view().tokens);
    const auto reader = Connect(options, {.fetched = save_frames});
    Must(Must(reader->Get({{golden.prompt(), read.view()}}, Soon()).get()[0]).reason);
    Save(golden.name + ".rows", read.Bits({0, kv.view().tokens}));
    prompts.push_back(golden);
  }

  // They take escapes, exact rows, and the rungs around zero.
  static void AddOddValues(OwnedKv& kv) {
    std::vector<float> row = kv.Row(9);
    row[3] = 9;
    row[130] = -0.0F;
    row[131] = 1e-4F;
    row[132] = -1e-30F;
    kv.SetRow(9, row);
    row = kv.Row(11);
    row.back() = 400;
    kv.SetRow(11, row);
  }

  void AddArchives() const {
    const tokens::Distribution distribution(GoldenLogits());
    std::vector<Token> ids;
    std::vector<tokens::Odds> odds;
    for (Token index = 0; index < 300; ++index) {
      ids.push_back(index % 50 == 9 ? 150 : index * index % 5);
      odds.push_back(distribution.OddsOf(ids.back()));
    }
    Save("archive.ids", BytesOf(std::span(ids)));
    Save("tokens.archive", Must(WriteArchive("toy", ids, odds)));
    Save("token_ids.archive", Must(WriteArchive("toy", ids, {})));
  }

  std::filesystem::path out = GoldenFolder(kFrameVersion);
  std::filesystem::path profile = out / "toy.kvprofile";
  std::vector<GoldenPrompt> prompts;
};

TEST_F(GoldenWriter, DISABLED_WritesTheFilesOfThisFormat) {
  ASSERT_TRUE(std::filesystem::create_directory(out)) << "golden files are never written twice";
  Save("toy.kvprofile", SafetensorsOf(ToyModel().tensors(), ToyModel::kCheckpoint));
  const auto text = [](size_t count) { return ToyModel::Text(1, count); };
  Add({.name = "raw", .codec = "raw", .tokens = text(16)}, DType::kBFloat16, false);
  Add({.name = "state", .tokens = text(13), .state = "all that the recurrent layers hold"}, DType::kBFloat16, false);
  for (const DType dtype : kAllDTypes) {
    Add({.name = Concat("exact-", DTypeName(dtype)), .tokens = text(52)}, dtype, false, 18);
    if (ElementBytes(dtype) > 1)
      Add({.name = Concat("ladder-", DTypeName(dtype)), .tokens = text(36)}, dtype, true, 18);
  }
  for (const Quality quality : kLossyQualities) {
    Add({Concat("turbo-", QualityName(quality)), {}, quality, "turbo", text(13)}, DType::kBFloat16, false);
    Add({Concat("predictive-", QualityName(quality)), {}, quality, "", text(60)}, DType::kBFloat16, true, 20);
  }
  Add({"stand-ins", {}, Quality::kHigh, "", text(24), {{14, 21}}}, DType::kFloat16, true);
  Add({"base", {}, Quality::kHigh, "", text(96), {}, "near"}, DType::kBFloat16, true);
  Add({"residual", {}, Quality::kHigh, "", Edited(text(96), 2, 3, 6), {}, "near"}, DType::kBFloat16, true);
  Add({"residual-from-its-start", {}, Quality::kHigh, "", Edited(text(96), 0, 4, 2), {}, "near"}, DType::kBFloat16,
      true);
  Add({"one-token", {}, Quality::kExact, "", text(1), {}, "alone"}, DType::kFloat8E5M2, false);
  Add({"predictive-float8", {}, Quality::kHigh, "", text(20)}, DType::kFloat8E4M3, true);
  AddArchives();
  std::ofstream(out / "prompts.json") << nlohmann::json(prompts).dump() << '\n';

  v1::Tombstone drop;
  drop.set_tenant("gone");
  node->store().Drop(drop);
  StopNode();
  std::filesystem::copy(settings.data_dirs[0], out / "data", std::filesystem::copy_options::recursive);
}

TEST_F(GoldenWriter, DISABLED_WritesTheFramesOfScaledFloat8) {
  out = GoldenScalesFolder();
  ASSERT_TRUE(std::filesystem::create_directory(out)) << "golden files are never written twice";
  const ToyModel toy(ScaledFloat8(AwkwardGeometry(DType::kBFloat16)));
  const std::vector<Token> text = ToyModel::Text(1, 96);
  Add({"scaled", {}, Quality::kHigh, "", text, {}, "near"}, toy, true);
  Add({"scaled-residual", {}, Quality::kHigh, "", Edited(text, 2, 3, 6), {}, "near"}, toy, true);
  std::ofstream(out / "prompts.json") << nlohmann::json(prompts).dump() << '\n';
}

TEST_F(GoldenWriter, DISABLED_WritesTheFramesOfCodedFirstTokens) {
  out = GoldenFirstTokenFolder();
  profile = out / "toy.kvprofile";
  ASSERT_TRUE(std::filesystem::create_directory(out)) << "golden files are never written twice";
  ToyModel toy;
  toy.ModelFirstToken();
  Save("toy.kvprofile", SafetensorsOf(toy.tensors(), ToyModel::kCheckpoint, "2"));
  const std::vector<Token> text = ToyModel::Text(1, 96);
  Add({"coded", {}, Quality::kHigh, "", text, {}, "near"}, toy, true);
  Add({"coded-residual", {}, Quality::kHigh, "", Edited(text, 0, 4, 2), {}, "near"}, toy, true);
  std::ofstream(out / "prompts.json") << nlohmann::json(prompts).dump() << '\n';
}

// For a format that changes only the data folder. Beside the first format's entries it has a new one, and a gap.
TEST_F(GoldenWriter, DISABLED_WritesTheDataFoldersOfThisFormat) {
  const std::filesystem::path own = GoldenFolder(kDataFolderVersion);
  ASSERT_TRUE(std::filesystem::create_directory(own)) << "golden files are never written twice";
  std::ofstream(own / "disk.key") << std::string(64, '7') << '\n';
  for (const std::string name : {"data", "encrypted"}) {
    StopNode();
    settings.data_dirs = {own / name};
    if (name == "encrypted") settings.disk_key = own / "disk.key";
    std::filesystem::copy(GoldenFolder(1) / "data", own / name, std::filesystem::copy_options::recursive);
    StartNode();
    const std::vector<Token> tokens = ToyModel::Text(9, 20);
    Put(*Connect(), tokens);
    Must(Must(Connect()->Pin({{tokens}}, Soon()).get()[0]).reason);
    Must(node->store().Sync(Soon()));
    Must(Must(Connect()->Unpin({{tokens}}, Soon()).get()[0]).reason);
    Must(node->store().Wipe(Soon()));
  }
  StopNode();
}

}  // namespace
}  // namespace kvtrie::test
