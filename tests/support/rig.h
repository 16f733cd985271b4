// A real node on loopback, with RocksDB in a temporary folder, and clients of the toy model.
#pragma once

#include <functional>
#include <mutex>

#include "client/api/client.h"
#include "common/rpc/channel.h"
#include "services/rpc/node.h"
#include "tests/support/checks.h"
#include "tests/support/counters.h"
#include "tests/support/folder.h"
#include "tests/support/safetensors.h"
#include "tests/support/toy_model.h"
#include "tests/support/waiting.h"

namespace kvtrie::test {

struct CaughtFrame {
  uint32_t path = 0;
  uint64_t segment_id = 0;
  uint32_t matched_end = 0;
  Bytes bytes;
};

// Hooks into the frames between a client and the node.
struct Meddling {
  std::function<void()> before_transfer;
  std::function<void(const Address& sender)> on_frame;
  std::function<void(std::vector<CaughtFrame>&)> fetched;  // May change, drop or reorder the frames.
  std::function<void(Bytes&)> sent;                        // May change a frame, which the node then stores.
  TransportChoice transport = TransportChoice::kGrpc;
};

// KV that a get has loaded.
struct Loaded : Outcome {
  OwnedKv kv;
};

class Rig : public testing::Test {
 protected:
  Rig();

  // Writes its profile too.
  void UseModel(ToyModel toy);

  // Starts the node, or starts it again on the same port and folder.
  void StartNode();
  void StopNode() { node.reset(); }

  // For a lossy quality it is a writer's, with the toy profile.
  ClientOptions Options(Quality quality = Quality::kExact);
  std::unique_ptr<Client> Connect(Quality quality = Quality::kExact) { return Must(Client::Connect(Options(quality))); }

  // For tests that count bytes, or look for the KV in them.
  std::unique_ptr<Client> ConnectRaw();
  static std::unique_ptr<Client> Connect(ClientOptions options, Meddling meddling);
  std::unique_ptr<Client> ConnectReader(Quality quality, Meddling meddling = {});

  // Has the node drop a segment, as a reader would that found it damaged.
  void Lose(uint64_t segment_id);
  [[nodiscard]] std::shared_ptr<Channel> Wire();

  Outcome Put(Client& client, const std::vector<Token>& tokens);
  static Outcome Put(Client& client, const std::vector<Token>& tokens, const OwnedKv& kv, Provenance provenance = {});
  Loaded Get(Client& client, const std::vector<Token>& tokens, Layout layout = Layout::kHeadsFirst);
  static uint32_t Stored(Client& client, const std::vector<Token>& tokens);

  // Gets the prompt, and checks that the hit has this length and is the model's KV, bit for bit or within the quality.
  void ExpectHit(Client& client, const std::vector<Token>& tokens, uint32_t length);

  std::string Log();

  ToyModel model;
  TemporaryFolder folder;
  TimeSource node_time;  // For a test that names it in the settings.
  NodeSettings settings;
  std::unique_ptr<Node> node;

 private:
  RpcLoop loop_;
  std::mutex log_mutex_;
  std::string log_;
};

// `tokens` up to `shared`, then other tokens up to `length`.
std::vector<Token> Branch(std::vector<Token> tokens, size_t shared, size_t length, uint32_t seed = 99);

}  // namespace kvtrie::test
