// With windowed or recurrent layers, a hit ends only where what they need is stored too.
#include "common/frame/object_frame.h"
#include "tests/support/rig.h"

namespace kvtrie::test {
namespace {

using Fetched = std::vector<CaughtFrame>;

class States : public Rig {
 protected:
  static constexpr uint32_t kFullLayers = 2;
  static constexpr uint32_t kWindow = 100;

  ClientOptions Windowed(Quality quality = Quality::kExact) {
    ClientOptions options = Options(quality);
    std::vector<LayerGeometry>& layers = options.model.geometry.layers;
    for (size_t layer = kFullLayers; layer < layers.size(); ++layer) layers[layer].window = kWindow;
    options.model.state_format = "toy 1";
    return options;
  }

  ClientOptions Recurrent() {
    ClientOptions options = Windowed();
    options.model.geometry = options.model.geometry.FullAttention();
    options.model.geometry.recurrent = true;
    return options;
  }

  static Bytes StateAfter(uint32_t length, size_t size = 1000) {
    Bytes state(size);
    for (size_t index = 0; index < size; index += 97) state[index] = static_cast<uint8_t>(length + index / 97 % 251);
    return state;
  }

  static KvView FullOnly(KvView view) {
    view.layers.resize(kFullLayers);
    return view;
  }

  [[nodiscard]] std::vector<Token> First(uint32_t length) const { return Branch(tokens, length, length); }

  Outcome PutState(Client& client, const std::vector<Token>& prompt, size_t size = 1000) {
    const OwnedKv kv = model.Prefill(prompt);
    const Bytes state = StateAfter(static_cast<uint32_t>(prompt.size()), size);
    return Must(client.Put({{{prompt}, FullOnly(kv.view()), {}, state}}, Soon()).get().at(0));
  }

  Outcome ExpectState(Client& client, const std::vector<Token>& prompt, uint32_t length, size_t size = 1000) {
    const Geometry full = Recurrent().model.geometry;
    const OwnedKv back(full, static_cast<uint32_t>(prompt.size()));
    Outcome hit = Must(client.Get({{{prompt}, back.view()}}, Soon()).get().at(0));
    EXPECT_EQ(hit.tokens, length) << hit.reason.message();
    EXPECT_TRUE(hit.state == (length > 0 ? StateAfter(length, size) : Bytes()));
    const OwnedKv truth = model.Prefill(prompt);
    for (uint32_t token = 0; token < hit.tokens; ++token) {
      const std::vector<float> row = back.Row(token);
      EXPECT_TRUE(std::equal(row.begin(), row.end(), truth.Row(token).begin()));
    }
    return hit;
  }

  // Checks the rows that the next token attends to.
  Loaded ExpectRows(Client& client, const std::vector<Token>& prompt, uint32_t length, float tolerance = 0) {
    Loaded hit = Get(client, prompt);
    EXPECT_EQ(hit.tokens, length) << hit.reason.message();
    EXPECT_TRUE(hit.state.empty());
    EXPECT_LE(LargestError(hit.kv, model.Prefill(prompt), {length - std::min(length, kWindow - 1), length}), tolerance);
    return hit;
  }

  // A reader whose `nth` fetch is meddled with, counting from 1.
  static std::unique_ptr<Client> Meddled(const ClientOptions& options, int nth,
                                         const std::function<void(Fetched&)>& meddle) {
    return Connect(options, {.fetched = [nth, meddle](Fetched& frames) mutable {
                     if (--nth == 0) meddle(frames);
                   }});
  }

  std::vector<Token> tokens = ToyModel::Text(1, 900);
};

TEST_F(States, AHitEndsExactlyWhereAStateWasTaken) {
  const auto client = Connect(Recurrent(), {});
  for (const uint32_t length : {1U, 15U, 16U, 17U, 600U, 256U, 301U}) {
    const Outcome sent = PutState(*client, First(length));
    EXPECT_EQ(sent.tokens, length);
    EXPECT_GT(sent.bytes, 1000);
  }
  EXPECT_EQ(PutState(*client, First(301)).bytes, 0);
  for (const auto& [shared, hit] :
       {std::pair(0U, 0U), {14, 1}, {15, 15}, {16, 16}, {255, 17}, {300, 256}, {599, 301}, {700, 600}}) {
    ExpectState(*client, Branch(tokens, shared, 800), hit);
    ExpectState(*client, First(shared), hit);
    EXPECT_EQ(Stored(*client, First(shared)), hit);
  }
}

TEST_F(States, AReadTakesOneLookupAndCountsTheState) {
  const Outcome sent = PutState(*Connect(Recurrent(), {}), First(301));
  const Outcome hit = ExpectState(*Connect(Recurrent(), {}), tokens, 301);
  EXPECT_EQ(node->metrics().lookups.Value(), 1);
  EXPECT_EQ(hit.bytes, sent.bytes);
}

TEST_F(States, AHandOffIsFoundAmongMoreStatesThanALookupLists) {
  const auto client = Connect(Recurrent(), {});
  for (Token last = 0; last < 70; ++last) PutState(*client, {7, last});
  ExpectState(*client, {7, 0}, 2);
}

TEST_F(States, AStateOfAnotherFormatIsNotServed) {
  PutState(*Connect(Recurrent(), {}), First(40));
  ClientOptions options = Recurrent();
  options.model.state_format = "toy 2";
  ExpectState(*Connect(options, {}), tokens, 0);
}

TEST_F(States, ADamagedStateGivesTheHitBeforeItAndIsHealed) {
  constexpr size_t kSize = 2 * kObjectPieceBytes + 5;
  const auto writer = Connect(Recurrent(), {});
  PutState(*writer, First(30), kSize);
  const std::vector<std::function<void(Fetched&)>> faults = {
      [](Fetched& pieces) { pieces[1].bytes[500] ^= 1; },
      [](Fetched& pieces) { std::swap(pieces[0], pieces[1]); },
      [](Fetched& pieces) { pieces.pop_back(); },
      [](Fetched& pieces) { pieces.push_back(pieces.back()); },
  };
  PutState(*writer, First(70), kSize);
  for (const auto& fault : faults)
    EXPECT_EQ(ExpectState(*Meddled(Recurrent(), 2, fault), tokens, 30, kSize).reason.code(), Code::kDamaged);
  ExpectState(*writer, tokens, 70, kSize);

  const auto spoil_state = [](Bytes& frame) {
    if (frame.size() > kObjectPieceBytes) frame[500] ^= 1U;
  };
  PutState(*Connect(Recurrent(), {.sent = spoil_state}), First(90), kSize);
  EXPECT_EQ(ExpectState(*writer, tokens, 70, kSize).reason.code(), Code::kDamaged);
  EXPECT_GT(PutState(*writer, First(90), kSize).bytes, kSize);
  StartNode();
  ExpectState(*writer, tokens, 90, kSize);
}

TEST_F(States, ASoundStateOfAnotherPositionIsCaught) {
  const auto writer = Connect(Recurrent(), {});
  PutState(*writer, First(33));
  PutState(*writer, First(34));
  Fetched earlier;
  ExpectState(*Meddled(Recurrent(), 2, [&earlier](Fetched& pieces) { earlier = pieces; }), First(33), 33);
  ExpectState(*Meddled(Recurrent(), 2, [&earlier](Fetched& pieces) { pieces[0].bytes = earlier[0].bytes; }), tokens,
              33);
}

TEST_F(States, AStateOrRowsThatAreLostAfterTheLookupShortenTheHit) {
  const auto writer = Connect(Recurrent(), {});
  PutState(*writer, First(200));
  PutState(*writer, First(600));
  ExpectState(*Meddled(Recurrent(), 2, [](Fetched& pieces) { pieces.clear(); }), tokens, 200);
  ExpectState(*Meddled(Recurrent(), 1, [](Fetched& frames) { frames.pop_back(); }), tokens, 200);
}

TEST_F(States, AStateThatDoesNotFitTheNodeIsNotCountedAsStored) {
  settings.data_dirs.clear();
  settings.memory_bytes = 8 * kMiB;
  StartNode();
  const auto client = Connect(Recurrent(), {});
  const Outcome sent = PutState(*client, First(40), settings.memory_bytes);
  EXPECT_EQ(sent.tokens, 0);
  EXPECT_EQ(sent.reason.code(), Code::kExhausted);
  ExpectState(*client, tokens, 0);
}

TEST_F(States, WindowedRowsHitAtAnyPrefixAndOnlyTheirLastBlocksAreFetched) {
  for (const Quality quality : {Quality::kExact, Quality::kHigh}) {
    const float tolerance = quality == Quality::kExact ? 0 : ToyModel::Tolerance(quality);
    const auto client = Connect(Windowed(quality), {});
    const Outcome sent = Put(*client, tokens);
    EXPECT_EQ(sent.tokens, 900);
    EXPECT_LT(ExpectRows(*client, tokens, 900, tolerance).bytes, sent.bytes * 9 / 10);
    ExpectRows(*client, Branch(tokens, 530, 900), 528, tolerance);
    ExpectRows(*client, Branch(tokens, 40, 900), 32, tolerance);
    EXPECT_EQ(CounterValue(*client, "kvtrie_client_fallback_frames_total"), 0);
  }
}

TEST_F(States, TheLongerOfRowsAndStateWinsAndTheyShareFullAttention) {
  const auto client = Connect(Windowed(), {});
  Put(*client, First(300));
  EXPECT_EQ(PutState(*client, First(300)).bytes, 0);
  EXPECT_LT(PutState(*client, First(301)).bytes, 3000);
  EXPECT_TRUE(Get(*client, tokens).state == StateAfter(301));
  ExpectRows(*client, Branch(tokens, 300, 400), 300);
  Put(*client, First(400));
  ExpectRows(*client, tokens, 400);
  ExpectState(*client, tokens, 301);
}

TEST_F(States, DamagedWindowedRowsEndTheHitBeforeTheirBlock) {
  Put(*Connect(Windowed(), {}), tokens);
  const auto reader = Meddled(Windowed(), 2, [](Fetched& frames) { frames.back().bytes[200] ^= 1; });
  EXPECT_EQ(ExpectRows(*reader, tokens, 768).reason.code(), Code::kDamaged);
}

TEST_F(States, APutThatLacksItsStateOrHasOneTooManyIsRefused) {
  const OwnedKv kv = model.Prefill(First(9));
  const Bytes state = StateAfter(9);
  const auto refuses = [&](const ClientOptions& options, const KvView& view, ByteSpan bytes, const char* cause) {
    return Fails(Connect(options, {})->Put({{{First(9)}, view, {}, bytes}}, Soon()).get()[0], Code::kInvalidArgument,
                 cause);
  };
  EXPECT_TRUE(refuses(Recurrent(), FullOnly(kv.view()), {}, "needs their state"));
  EXPECT_TRUE(refuses(Windowed(), FullOnly(kv.view()), {}, "has 2 layers"));
  EXPECT_TRUE(refuses(Options(), kv.view(), state, "takes no state"));
  ClientOptions options = Recurrent();
  options.model.state_format.clear();
  EXPECT_TRUE(refuses(options, FullOnly(kv.view()), state, "needs a state_format"));
  options.model.geometry.layers[0].window = 8;
  EXPECT_TRUE(Fails(Client::Connect(options), Code::kInvalidArgument, "listed before the windowed"));
}

}  // namespace
}  // namespace kvtrie::test
