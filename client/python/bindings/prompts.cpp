// What works on an engine's prompts and moves no KV. All of it blocks.
#include <google/protobuf/descriptor.pb.h>

#include "client/python/bindings/hosted_client.h"
#include "kvtrie/v1/prompts.pb.h"

namespace kvtrie::python {
namespace {

// Trouble is an answer here: the name of its code, and its message.
std::pair<std::string, std::string> ReasonOf(const Status& status) {
  return {std::string(CodeName(status.code())), Printable(status.message())};
}

}  // namespace

void BindPrompts(nb::module_& module) {
  using nb::literals::operator""_a;
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::enum_<HoldEnd>(module, "HoldEnd")
      .value("UNPIN", HoldEnd::kUnpin)
      .value("RELEASE", HoldEnd::kRelease)
      .value("INVALIDATE", HoldEnd::kInvalidate);
  module.def(
      "hold",
      [](const HostedClient& self, Prompt prompt, uint64_t name, double duration, uint32_t own_from, double seconds) {
        const HoldTerms terms = {name, TimeToLive(duration), own_from};
        const Outcome outcome = Checked(self.client().Hold(std::move(prompt), terms, In(seconds)));
        return std::pair(outcome.tokens, ReasonOf(outcome.reason));
      },
      "client"_a, "prompt"_a, "name"_a, "duration"_a, "own_from"_a, "seconds"_a, unlocked,
      "The tokens that it holds, and why they are not all.");
  module.def(
      "end_hold",
      [](const HostedClient& self, uint64_t name, HoldEnd end, double seconds) {
        return ReasonOf(self.client().EndHold(name, end, In(seconds)));
      },
      "client"_a, "name"_a, "end"_a, "seconds"_a, unlocked);
  module.def(
      "explain",
      [](const HostedClient& self, Prompt prompt, double seconds) {
        return Checked(self.client().Explain(std::move(prompt), In(seconds)));
      },
      "client"_a, "prompt"_a, "seconds"_a, unlocked);
  module.def(
      "put_description",
      [](const HostedClient& self, const std::string& name, const std::string& text, double ttl, double seconds) {
        return ReasonOf(self.client().PutDescription(name, AsBytes(text), TimeToLive(ttl), In(seconds)));
      },
      "client"_a, "name"_a, "text"_a, "ttl"_a, "seconds"_a, unlocked);
  module.def(
      "get_descriptions",
      [](const HostedClient& self, const std::string& name, double seconds) {
        const Result<std::vector<Bytes>> found = [&] {
          const nb::gil_scoped_release release;
          return self.client().GetDescriptions(name, In(seconds));
        }();
        std::vector<nb::bytes> descriptions;
        if (found.ok()) {
          for (const Bytes& one : *found) descriptions.emplace_back(one.data(), one.size());
        }
        return std::pair(std::move(descriptions), ReasonOf(found.status()));
      },
      "client"_a, "name"_a, "seconds"_a);
  module.def(
      "prompts_proto",
      [] {
        google::protobuf::FileDescriptorProto file;
        v1::LookupPromptRequest::descriptor()->file()->CopyTo(&file);
        const std::string bytes = file.SerializeAsString();
        return nb::bytes(bytes.data(), bytes.size());
      },
      "The descriptor of prompts.proto, so that Python needs no generated code.");
}

}  // namespace kvtrie::python
