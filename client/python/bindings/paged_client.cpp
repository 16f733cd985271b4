// The client for serving engines: their KV lies in pages, and no call waits.
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>

#include <numeric>

#include "client/python/bindings/hosted_client.h"
#include "common/base/fork.h"

namespace kvtrie::python {
namespace {

using nb::literals::operator""_a;

using Words = nb::ndarray<const uint32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using NamedMedia = std::vector<std::tuple<uint32_t, uint32_t, nb::bytes>>;

Prompt PromptOf(const Words& tokens, std::string salt, const NamedMedia& media, std::string adapter) {
  Prompt prompt = {{tokens.data(), tokens.data() + tokens.size()}, std::move(salt), {}, std::move(adapter)};
  for (const auto& [begin, end, digest] : media) {
    Media& one = prompt.media.emplace_back(Media{{begin, end}});
    if (digest.size() != one.digest.size()) Check(Invalid("the digest of media has 32 bytes, not ", digest.size()));
    std::memcpy(one.digest.data(), digest.data(), digest.size());
  }
  return prompt;
}

// An engine's pool of pages. It keeps their memory alive.
class Pages {
 public:
  Pages(const HostedClient& client, LayerTensors layers, const std::vector<uint32_t>& table_of_layer, uint32_t tables)
      : layers_(std::move(layers)), view_(PagedViewOf(layers_, client.geometry())), pools_(tables) {
    if (table_of_layer.size() != layers_.size()) Check(Invalid("each layer must name its page table"));
    view_.tables = tables;
    view_.page_sizes.resize(tables);
    for (size_t index = 0; index < layers_.size(); ++index) {
      const uint32_t table = table_of_layer[index];
      if (table >= tables) Check(Invalid("there is no page table ", table));
      view_.layers[index].keys.table = view_.layers[index].values.table = table;
      Follow(layers_[index].first, table);
      Follow(layers_[index].second, table);
    }
  }

  [[nodiscard]] KvView View(const Prompt& prompt, const Words& table, uintptr_t stream) const {
    KvView view = view_;
    view.tokens = static_cast<uint32_t>(prompt.tokens.size());
    view.pages.assign(table.data(), table.data() + table.size());
    for (size_t index = 0; index < view.pages.size(); ++index) {
      const uint32_t page = view.pages[index];
      const size_t pool = pools_[index % view.tables];
      if (page >= pool && page != kNoPage) Check(Invalid("there is no page ", page, " in a pool of ", pool));
    }
    if (view.gpu) view.gpu->stream = reinterpret_cast<void*>(stream);  // NOLINT(performance-no-int-to-ptr)
    return view;
  }

 private:
  void Follow(const Tensor& tensor, uint32_t table) {
    const size_t pool = tensor.shape(0);
    const auto tokens = static_cast<uint32_t>(tensor.shape(2));
    if (pool == 0 || tokens == 0) Check(Invalid("the pages are empty"));
    if (pools_[table] > 0 && (pools_[table] != pool || view_.page_sizes[table] != tokens))
      Check(Invalid("the layers of page table ", table, " differ in the number or the size of their pages"));
    pools_[table] = pool;
    view_.page_sizes[table] = tokens;
    view_.page_tokens = std::gcd(view_.page_tokens, tokens);
  }

  LayerTensors layers_;
  KvView view_;
  std::vector<size_t> pools_;  // The pages of each table.
};

// A call under way. Its end waits until the client has let go of the memory.
class Call {
 public:
  explicit Call(Client::Batch batch) : batch_(batch.share()) {}
  explicit Call(std::unique_ptr<HandOff> hand_off) : hand_off_(std::move(hand_off)) {}
  explicit Call(std::unique_ptr<LayerwiseGet> get) : get_(std::move(get)) {}
  Call(Call&&) = default;

  ~Call() {
    if (ForkedAfterFirstCall() || done()) return;
    const nb::gil_scoped_release release;
    if (batch_.valid()) batch_.wait();
    hand_off_.reset();
    get_.reset();
  }

  [[nodiscard]] bool done() const {
    if (hand_off_) return hand_off_->done();
    if (get_) return get_->done();
    return !batch_.valid() || batch_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  [[nodiscard]] Outcome Wait() const {
    if (get_) return Checked(get_->Wait());
    return Checked(hand_off_ ? hand_off_->Wait() : batch_.get().front());
  }

  [[nodiscard]] uint32_t AwaitLayer(uint32_t layer) const {
    if (!get_) Check(Invalid("the call is not a layerwise get"));
    return Checked(get_->AwaitLayer(layer));
  }

  [[nodiscard]] HandOff& hand_off() const {
    if (!hand_off_) Check(Invalid("the call is not a hand-off"));
    return *hand_off_;
  }

 private:
  std::shared_future<std::vector<Result<Outcome>>> batch_;
  std::unique_ptr<HandOff> hand_off_;
  std::unique_ptr<LayerwiseGet> get_;
};

class PagedClient : public HostedClient {
 public:
  using HostedClient::HostedClient;

  [[nodiscard]] Call Lookup(Prompt prompt, double seconds, bool wait, bool uncounted) const {
    prompt.uncounted = uncounted;
    return Call(client().Lookup({std::move(prompt)}, In(seconds), Waiting(wait)));
  }

  [[nodiscard]] std::vector<Outcome> LookupEach(std::vector<Prompt> prompts, double seconds, bool uncounted) const {
    for (Prompt& prompt : prompts) prompt.uncounted = uncounted;
    std::vector<Outcome> outcomes;
    for (Result<Outcome>& outcome : client().Lookup(std::move(prompts), In(seconds)).get())
      outcomes.push_back(Checked(std::move(outcome)));
    return outcomes;
  }

  [[nodiscard]] Call Get(const Prompt& prompt, const Pages& pages, const Words& table, double seconds, bool wait,
                         uintptr_t stream, uint64_t read_id, bool layerwise) const {
    GetRequest request = {prompt, pages.View(prompt, table, stream), std::nullopt, read_id};
    request.prompt.uncounted = true;  // An engine has looked it up before.
    if (layerwise) return Call(client().BeginLayerwiseGet(std::move(request), In(seconds), Waiting(wait)));
    return Call(client().Get({std::move(request)}, In(seconds), Waiting(wait)));
  }

  [[nodiscard]] Call Put(const Prompt& prompt, const Pages& pages, const Words& table, Provenance provenance,
                         double seconds, double ttl, uintptr_t stream, uint64_t write_id, bool hand_off) const {
    PutRequest request = {prompt, pages.View(prompt, table, stream), provenance, {}, TimeToLive(ttl), write_id};
    if (hand_off) return Call(client().BeginHandOff(std::move(request), In(seconds)));
    return Call(client().Put({std::move(request)}, In(seconds)));
  }

 private:
  static HandOffs Waiting(bool wait) { return wait ? HandOffs::kAwait : HandOffs::kIgnore; }
};

void BindCall(nb::module_& module) {
  nb::class_<Call>(module, "Call", "A call under way. Dropping it waits for its end, and cancels a hand-off.")
      .def_prop_ro("done", &Call::done)
      .def("wait", &Call::Wait, nb::call_guard<nb::gil_scoped_release>(),
           "Raises ValueError for a request that is wrong in itself.")
      .def("wait_for_layer", &Call::AwaitLayer, "layer"_a, nb::call_guard<nb::gil_scoped_release>(),
           "Of a layerwise get: the tokens that the layer holds. They count only if `wait` gives as many.")
      .def("layer_ready", [](const Call& self, uint32_t layer) { Check(self.hand_off().LayerReady(layer)); })
      .def("all_ready", [](const Call& self) { self.hand_off().AllReady(); })
      .def("cancel", [](const Call& self) { self.hand_off().Cancel(); });
}

}  // namespace

void BindPagedClient(nb::module_& module) {
  module.attr("NO_PAGE") = kNoPage;
  module.attr("MAX_BLOCKING_CALLS") = Client::kMaxBlockingCalls;
  BindCall(module);

  nb::class_<Prompt>(module, "Prompt")
      .def(
          "__init__",
          [](Prompt* self, const Words& tokens, std::string salt, const NamedMedia& media, std::string adapter,
             std::optional<SaltTag> salt_tag, std::string weights_label) {
            new (self) Prompt(PromptOf(tokens, std::move(salt), media, std::move(adapter)));
            self->salt_tag = salt_tag;
            self->weights_label = std::move(weights_label);
          },
          "tokens"_a, "salt"_a = "", "media"_a = NamedMedia(), "adapter"_a = "", "salt_tag"_a = nb::none(),
          "weights_label"_a = "", "Media are (begin, end, digest of 32 bytes), in order.")
      .def(
          "set_block_hashes",
          [](Prompt& self, std::vector<uint64_t> hashes, uint32_t tokens) {
            self.block_hashes = {std::move(hashes), tokens};
          },
          "hashes"_a, "block_tokens"_a);
  module.attr("UNKNOWN_SALT") = kUnknownSalt;
  module.def("tag_of_salt", [](const nb::bytes& salt) { return TagOfSalt({salt.c_str(), salt.size()}); }, "salt"_a);

  nb::class_<Pages>(module, "Pages")
      .def(nb::init<const HostedClient&, LayerTensors, const std::vector<uint32_t>&, uint32_t>(), "client"_a,
           "layers"_a.noconvert(), "table_of_layer"_a, "tables"_a,
           "Each of the rank's layers has keys and values as [page, head, token, dim], with any strides. "
           "An entry of a call's table stands for the greatest common divisor of the pages' tokens.");

  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<PagedClient, HostedClient>(module, "PagedClient",
                                        "A call's `table` is [page][table], with NO_PAGE for rows that it leaves out.")
      .def(nb::init<ClientOptions>(), "options"_a)
      .def("lookup", &PagedClient::Lookup, "prompt"_a, "seconds"_a, "wait"_a = false, "uncounted"_a = false,
           nb::keep_alive<0, 1>())
      .def("lookup_each", &PagedClient::LookupEach, "prompts"_a, "seconds"_a, "uncounted"_a = false, unlocked,
           "It waits, for one round trip.")
      .def("get", &PagedClient::Get, "prompt"_a, "pages"_a, "table"_a, "seconds"_a, "wait"_a = false, "stream"_a = 0,
           "read_id"_a = 0, "layerwise"_a = false, nb::keep_alive<0, 1>(), nb::keep_alive<0, 3>())
      .def("put", &PagedClient::Put, "prompt"_a, "pages"_a, "table"_a, "provenance"_a, "seconds"_a, "ttl"_a = 0.0,
           "stream"_a = 0, "write_id"_a = 0, "hand_off"_a = false, nb::keep_alive<0, 1>(), nb::keep_alive<0, 3>())
      .def_static("new_team_id",
                  [] {
                    const Bytes id = Checked(Client::NewTeamId());
                    return nb::bytes(id.data(), id.size());
                  })
      .def(
          "join_team",
          [](const PagedClient& self, int ordinal, const nb::bytes& id, double seconds) {
            const ByteSpan bytes(static_cast<const uint8_t*>(id.data()), id.size());
            const nb::gil_scoped_release release;
            Check(self.client().JoinTeam(ordinal, bytes, In(seconds)));
          },
          "ordinal"_a, "team_id"_a, "seconds"_a)
      .def(
          "step",
          [](const PagedClient& self, uintptr_t stream) {
            Check(self.client().Step(reinterpret_cast<void*>(stream)));  // NOLINT(performance-no-int-to-ptr)
          },
          "stream"_a = 0, unlocked,
          "First waits for the engine's stream, and for the others. Raises ValueError once the team has broken up.");
}

}  // namespace kvtrie::python
