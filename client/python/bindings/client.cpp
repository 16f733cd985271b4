// The client, with blocking calls that let go of the GIL.
#include <nanobind/stl/chrono.h>

#include "client/python/bindings/hosted_client.h"
#include "common/base/fork.h"
#include "kernels/codecs/registry.h"

namespace kvtrie::python {
namespace {

using nb::literals::operator""_a;
using std::literals::operator""sv;

// So that one client serves every adapter, a salt may be this, a variant of the model, a zero and the user's salt.
constexpr std::string_view kVariantMark = "\0variant\0"sv;

std::string_view UsersSalt(std::string_view salt) {
  return salt.starts_with(kVariantMark) ? salt.substr(salt.find('\0', kVariantMark.size()) + 1) : salt;
}

// The bits of keys and of values.
using Widths = std::optional<std::pair<uint8_t, uint8_t>>;

// It keeps the memory that it reads alive.
class BlockingHandOff {
 public:
  BlockingHandOff(LayerTensors kv, std::optional<StateBytes> state, std::unique_ptr<HandOff> hand_off)
      : kv_(std::move(kv)), state_(std::move(state)), hand_off_(std::move(hand_off)) {}
  BlockingHandOff(BlockingHandOff&&) = default;

  ~BlockingHandOff() {
    const nb::gil_scoped_release release;
    hand_off_.reset();
  }

  HandOff* operator->() const { return hand_off_.get(); }

 private:
  LayerTensors kv_;
  std::optional<StateBytes> state_;
  std::unique_ptr<HandOff> hand_off_;
};

class BlockingClient : public HostedClient {
 public:
  using HostedClient::HostedClient;

  Outcome Lookup(std::vector<Token> tokens, std::string salt, double seconds, bool wait, bool uncounted) {
    return Wait(client().Lookup({{.tokens = std::move(tokens), .salt = std::move(salt), .uncounted = uncounted}},
                                In(seconds), wait ? HandOffs::kAwait : HandOffs::kIgnore));
  }

  template <Client::Batch (Client::*Call)(std::vector<Prompt>, Deadline)>
  Outcome Keep(std::vector<Token> tokens, std::string salt, double seconds) {
    return Wait((client().*Call)({{std::move(tokens), std::move(salt)}}, In(seconds)));
  }

  Outcome Get(std::vector<Token> tokens, std::string salt, const LayerTensors& destination, const Outcome* lookup,
              double seconds, uintptr_t stream) {
    KvView view = ViewOf(destination, geometry(), tokens.size(), stream);
    const std::optional<Findings> found = lookup != nullptr ? std::optional(lookup->found) : std::nullopt;
    return Wait(client().Get({{{std::move(tokens), std::move(salt)}, std::move(view), found}}, In(seconds)));
  }

  Outcome Put(std::vector<Token> tokens, std::string salt, const LayerTensors& kv, Provenance provenance,
              double seconds, const std::optional<StateBytes>& state, double ttl, uintptr_t stream,
              std::vector<float> log_probs) {
    PutRequest request = RequestFor({std::move(tokens), std::move(salt)}, kv, provenance, state, ttl, stream);
    request.log_probs = std::move(log_probs);
    return Wait(client().Put({std::move(request)}, In(seconds)));
  }

  BlockingHandOff BeginHandOff(std::vector<Token> tokens, std::string salt, const LayerTensors& kv,
                               Provenance provenance, double seconds, const std::optional<StateBytes>& state,
                               double ttl, uintptr_t stream) {
    return {kv, state,
            client().BeginHandOff(RequestFor({std::move(tokens), std::move(salt)}, kv, provenance, state, ttl, stream),
                                  In(seconds))};
  }

  Explanation Explain(std::vector<Token> tokens, std::string salt, double seconds) {
    return Checked(client().Explain({std::move(tokens), std::move(salt)}, In(seconds)));
  }

  Nearness Nearest(std::vector<Token> tokens, std::string salt, std::vector<float> surprisals, uint32_t count,
                   double seconds) {
    return Checked(client().Nearest({{std::move(tokens), std::move(salt)}, std::move(surprisals), count}, In(seconds)));
  }

 private:
  [[nodiscard]] PutRequest RequestFor(Prompt prompt, const LayerTensors& kv, Provenance provenance,
                                      const std::optional<StateBytes>& state, double ttl, uintptr_t stream) const {
    prompt.salt_tag = TagOfSalt(UsersSalt(prompt.salt));
    KvView view = ViewOf(kv, state ? geometry().FullAttention() : geometry(), prompt.tokens.size(), stream);
    return {std::move(prompt), std::move(view), provenance, state ? ByteSpan(state->data(), state->size()) : ByteSpan(),
            TimeToLive(ttl)};
  }

  static Outcome Wait(Client::Batch batch) {
    const nb::gil_scoped_release release;
    return Checked(std::move(batch.get().front()));
  }
};

void BindOptions(nb::module_& module) {
  nb::class_<Credentials>(module, "Credentials")
      .def(
          "__init__",
          [](Credentials* self, const std::string& ca, const std::string& cert, const std::string& key,
             const std::string& server_name,
             const std::string& token_file) { new (self) Credentials{ca, cert, key, server_name, token_file}; },
          "tls_ca"_a, "tls_cert"_a, "tls_key"_a, "tls_server_name"_a, "token_file"_a);
  nb::class_<ClientOptions>(module, "ClientOptions")
      .def(
          "__init__",
          [](ClientOptions* self, std::string address, ModelIdentity model, const std::string& quality,
             const std::optional<std::string>& codec) {
            new (self) ClientOptions{.address = std::move(address),
                                     .model = std::move(model),
                                     .quality = Checked(ParseQuality(quality)),
                                     .codec = codec ? std::optional(Checked(ParseCodec(*codec))) : std::nullopt};
          },
          "address"_a, "model"_a, "quality"_a, "codec"_a.none())
      .def_rw("key_bits", &ClientOptions::key_bits, nb::arg().none())
      .def_rw("value_bits", &ClientOptions::value_bits, nb::arg().none())
      .def_rw("profile", &ClientOptions::profile)
      .def_rw("profile_cache", &ClientOptions::profile_cache)
      .def_rw("near_duplicates", &ClientOptions::near_duplicates)
      .def_rw("checkpoint", &ClientOptions::checkpoint)
      .def_rw("follow_published", &ClientOptions::follow_published)
      .def_rw("published_checkpoint", &ClientOptions::published_checkpoint)
      .def_rw("model_name", &ClientOptions::model_name)
      .def_rw("peeks", &ClientOptions::peeks)
      .def("set_transport",
           [](ClientOptions& self, const std::string& name) { self.transport = Checked(ParseTransport(name)); })
      .def_rw("credentials", &ClientOptions::credentials)
      .def(
          "set_rank",
          [](ClientOptions& self, uint32_t rank, uint32_t width, std::vector<uint32_t> layers) {
            self.rank = {rank, width, std::move(layers)};
          },
          "tensor_rank"_a, "tensor_width"_a, "layers"_a)
      .def_rw("gpu_memory", &ClientOptions::gpu_memory)
      .def_rw("lookup_timeout", &ClientOptions::lookup_timeout)
      .def_rw("threads", &ClientOptions::threads)
      .def_rw("backend", &ClientOptions::backend);
}

void BindNearness(nb::module_& module) {
  module.attr("MAX_NEIGHBOURS") = NearestRequest::kMaxCount;
  nb::class_<SharedRun>(module, "SharedRun")
      .def_ro("own", &SharedRun::own)
      .def_ro("stored", &SharedRun::stored)
      .def_ro("length", &SharedRun::length);
  nb::class_<Neighbour>(module, "Neighbour")
      .def_ro("tokens", &Neighbour::tokens)
      .def_ro("bits", &Neighbour::bits)
      .def_ro("runs", &Neighbour::runs);
  nb::class_<Nearness>(module, "Nearness")
      .def_ro("bits", &Nearness::bits)
      .def_ro("prefixes", &Nearness::prefixes)
      .def_ro("near_duplicates", &Nearness::near_duplicates)
      .def_prop_ro("reason", [](const Nearness& self) { return std::string(CodeName(self.trouble.code())); });
}

}  // namespace

void BindClient(nb::module_& module) {
  BindOptions(module);
  BindNearness(module);
  module.attr("RECOMPUTED_TOKENS") = kRecomputedTokens;
  module.def("loadable_tokens", LoadableTokens, "prompt_tokens"_a, "How much of a prompt a lossy hit may load.");
  module.def("forked_after_first_call", ForkedAfterFirstCall, "If so, every request of every client is a miss.");

  nb::class_<Provenance>(module, "Provenance")
      .def(
          "__init__",
          [](Provenance* self, const std::string& quality, uint32_t decoded_tokens, const Widths& turbo) {
            new (self) Provenance{Checked(ParseQuality(quality)), decoded_tokens};
            if (turbo) self->turbo = {turbo->first, turbo->second};
          },
          "quality"_a, "decoded_tokens"_a, "turbo"_a = nb::none())
      .def_prop_ro("turbo",
                   [](const Provenance& self) {
                     return self.turbo ? Widths({self.turbo->keys, self.turbo->values}) : std::nullopt;
                   })
      .def_prop_ro("quality", [](const Provenance& self) { return std::string(QualityName(self.quality)); })
      .def_ro("decoded_tokens", &Provenance::decoded_tokens);

  module.attr("VARIANT_MARK") = nb::str(kVariantMark.data(), kVariantMark.size());

  nb::class_<Outcome>(module, "Outcome")
      .def_ro("tokens", &Outcome::tokens)
      .def_ro("bytes", &Outcome::bytes)
      .def_ro("seconds", &Outcome::seconds)
      .def_ro("seconds_since_first_frame", &Outcome::seconds_since_first_frame)
      .def_ro("seconds_since_last_frame", &Outcome::seconds_since_last_frame)
      .def_ro("provenance", &Outcome::provenance)
      .def_prop_ro(
          "state",
          [](Outcome& self) { return nb::ndarray<nb::numpy, uint8_t>(self.state.data(), {self.state.size()}); })
      .def_prop_ro("reason", [](const Outcome& self) { return std::string(CodeName(self.reason.code())); });

  nb::class_<Explanation>(module, "Explanation")
      .def_ro("tokens", &Explanation::tokens)
      .def_prop_ro("cause", [](const Explanation& self) { return std::string(MissCauseName(self.cause)); })
      .def_ro("fields", &Explanation::fields)
      .def_ro("text", &Explanation::text);

  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<BlockingHandOff>(module, "HandOff")
      .def("layer_ready", [](BlockingHandOff& self, uint32_t layer) { Check(self->LayerReady(layer)); })
      .def("all_ready", [](BlockingHandOff& self) { self->AllReady(); })
      .def("cancel", [](BlockingHandOff& self) { self->Cancel(); })
      .def(
          "announced", [](BlockingHandOff& self) { return Checked(self->AwaitAnnouncement()); }, unlocked)
      .def("wait", [](BlockingHandOff& self) { return Checked(self->Wait()); }, unlocked);

  nb::class_<HostedClient>(module, "ClientBase")
      .def(
          "open_gpu", [](HostedClient& self, int ordinal) { Check(self.client().OpenGpu(ordinal)); }, "ordinal"_a,
          unlocked)
      .def(
          "take_published",
          [](HostedClient& self) -> std::optional<nb::bytes> {
            const std::optional<ProfileFile> file = self.TakePublished();
            return file ? std::optional(nb::bytes(file->bytes.data(), file->bytes.size())) : std::nullopt;
          },
          "With a published_checkpoint: a profile that is new, or no bytes if the last was rolled back.")
      .def(
          "use_profile",
          [](HostedClient& self, const std::optional<std::filesystem::path>& path) {
            Check(self.client().UseProfile(path.value_or("")));
          },
          "path"_a.none(), unlocked)
      .def(
          "report_usage",
          [](HostedClient& self, uint32_t prompt, uint32_t local, uint32_t reused, uint32_t hand_off, bool missed,
             double seconds) { self.client().ReportUsage({prompt, local, reused, hand_off, missed, seconds}); },
          nb::kw_only(), "prompt_tokens"_a = 0, "local_tokens"_a = 0, "reused_tokens"_a = 0, "hand_off_tokens"_a = 0,
          "missed_hand_off"_a = false, "saved_seconds"_a = 0.0, unlocked)
      .def_prop_ro("model_id", [](const HostedClient& self) { return self.client().model_id(); })
      .def("metrics", &HostedClient::Metrics)
      .def("take_log", &HostedClient::TakeLog);

  nb::class_<BlockingClient, HostedClient>(module, "Client")
      .def(nb::init<ClientOptions>(), "options"_a)
      .def("lookup", &BlockingClient::Lookup, "tokens"_a, "salt"_a, "seconds"_a, "wait"_a = false,
           "uncounted"_a = false)
      .def("pin", &BlockingClient::Keep<&Client::Pin>, "tokens"_a, "salt"_a, "seconds"_a)
      .def("unpin", &BlockingClient::Keep<&Client::Unpin>, "tokens"_a, "salt"_a, "seconds"_a)
      .def("get", &BlockingClient::Get, "tokens"_a, "salt"_a, "destination"_a.noconvert(), "lookup"_a.none(),
           "seconds"_a, "stream"_a = 0,
           "Loads a prompt that is cut to what `lookup` found. Without one, it makes its own.")
      .def("put", &BlockingClient::Put, "tokens"_a, "salt"_a, "kv"_a, "provenance"_a, "seconds"_a,
           "state"_a = nb::none(), "ttl"_a = 0.0, "stream"_a = 0, "log_probs"_a = std::vector<float>())
      .def("hand_off", &BlockingClient::BeginHandOff, "tokens"_a, "salt"_a, "kv"_a.noconvert(), "provenance"_a,
           "seconds"_a, "state"_a.noconvert() = nb::none(), "ttl"_a = 0.0, "stream"_a = 0, nb::keep_alive<0, 1>())
      .def("nearest", &BlockingClient::Nearest, "tokens"_a, "salt"_a, "surprisals"_a, "count"_a, "seconds"_a, unlocked)
      .def("explain", &BlockingClient::Explain, "tokens"_a, "salt"_a, "seconds"_a, unlocked);
}

}  // namespace kvtrie::python
