#include "tests/support/cluster.h"

#include <spdlog/spdlog.h>

#include <numeric>

#include "client/lookup/lookup.h"
#include "common/cluster/greeting.h"
#include "tests/support/ports.h"

namespace kvtrie::test {
namespace {

ClientOptions WithUsualTimeout(ClientOptions options) {
  options.lookup_timeout = ClientOptions().lookup_timeout;
  return options;
}

}  // namespace

Cluster::Cluster() : nodes(kMostNodes), greeting_(GreetingFor("")) {
  StopNode();
  while (addresses.size() < kMostNodes) {
    names.push_back(Concat("node-", addresses.size()));
    addresses.push_back(Concat("127.0.0.1:", ReservePort()));
    channels_.push_back(std::make_shared<Channel>(Must(ParseAddress(addresses.back())), loop_));
  }
}

void Cluster::Start(size_t count, std::vector<std::string> flags) {
  flags_ = std::move(flags);
  if (std::ranges::count(flags_, "--etcd") == 0) {
    flags_.insert(flags_.end(), {"--peers", addresses[0]});
    for (size_t index = 1; index < count; ++index) flags_.back() += ',' + addresses[index];
  }
  for (size_t index = 0; index < count; ++index) Launch(index);
  AwaitSettled();
}

void Cluster::Launch(size_t index, const std::vector<std::string>& own_flags) {
  const std::string& name = names[index];
  std::vector<std::string> words = {"--listen", addresses[index], "--name", name};
  if (!disk.empty()) words.insert(words.end(), {"--data-dir", folder.path() / name, "--disk", disk});
  words.insert(words.end(), {"--memory", memory, "--member-timeout", member_timeout});
  words.insert(words.end(), own_flags.begin(), own_flags.end());
  words.insert(words.end(), flags_.begin(), flags_.end());
  const bool unlisted =
      words[words.size() - 2] == "--peers" && words.back().find(addresses[index]) == std::string::npos;
  if (unlisted) words.back() += ',' + addresses[index];
  words.insert(words.end(), {"--ucx-transports", "sysv"});
  nodes[index] = std::make_unique<NodeProcess>(words);
}

void Cluster::Stop(size_t index, int signal) {
  nodes[index]->End(signal);
  nodes[index].reset();
}

v1::ReportResponse Cluster::ReportOf(size_t index) { return Tell<v1::ReportResponse>(index, v1::ReportRequest()); }

std::vector<double> Cluster::Series(const std::string& name) {
  std::vector<double> values;
  for (size_t index = 0; index < kMostNodes; ++index) {
    if (nodes[index]) values.push_back(SeriesOf(index, name));
  }
  return values;
}

double Cluster::Total(const std::string& name) {
  const std::vector<double> values = Series(name);
  return std::reduce(values.begin(), values.end());
}

void Cluster::AwaitSettled() {
  const auto running = std::ranges::count_if(nodes, [](const auto& process) { return process != nullptr; });
  const auto settled = [&] {
    for (size_t index = 0; index < kMostNodes; ++index) {
      if (!nodes[index]) continue;
      const v1::ReportResponse report = ReportOf(index);
      if (report.view().members_size() != running || report.series().at("kvtrie_rebalancing") != 0 ||
          std::ranges::any_of(report.view().members(), &v1::Member::unsettled)) {
        return false;
      }
    }
    return true;
  };
  if (!Eventually(settled)) throw std::runtime_error("the cluster does not settle:\n" + nodes[0]->Log());
}

ClientOptions Cluster::OptionsVia(size_t index, Quality quality) {
  ClientOptions options = Options(quality);
  options.address = addresses[index];
  options.model_name = "toy-model";
  return options;
}

void Cluster::Store(Client& client, size_t count, uint32_t tokens) {
  for (; count > 0; --count) {
    const std::vector<Token> text = ToyModel::Text(static_cast<uint32_t>(prompts.size()), tokens);
    prompts.push_back({text, model.Prefill(text)});
    Must(Put(client, text, prompts.back().kv).reason);
  }
}

void Cluster::ExpectAllHit(Client& client) {
  for (const StoredPrompt& prompt : prompts) {
    const Loaded hit = Get(client, prompt.tokens);
    ASSERT_EQ(hit.tokens, prompt.tokens.size()) << hit.reason.message();
    ASSERT_TRUE(hit.kv.SameMemory(prompt.kv));
  }
}

Traffic::Traffic(ClientOptions options, const std::vector<StoredPrompt>& prompts)
    : options_(WithUsualTimeout(std::move(options))),
      prompts_(&prompts),
      client_(Must(Client::Connect(options_))),
      thread_([this](const std::stop_token& stop) {
        for (uint32_t number = 0; !stop.stop_requested(); ++number) {
          Call(number);
          std::this_thread::sleep_for(std::chrono::milliseconds(2));
        }
      }) {}

void Traffic::AwaitCalls(int count) const {
  EXPECT_TRUE(Eventually([this, goal = tally_.calls + count] { return tally_.calls >= goal; }));
}

void Traffic::AwaitAnswerOf(const std::string& address) const {
  const auto is_its = [&](const Replica& replica) { return replica.answered && replica.node->address() == address; };
  const auto has_its = [&](const PlacementRange& placement) { return std::ranges::any_of(placement.replicas, is_its); };
  const auto answers_for = [&](const StoredPrompt& prompt) {
    const Findings found = Must(client_->Lookup({{prompt.tokens}}, Soon()).get()[0]).found;
    return found.routes && std::ranges::any_of(found.routes->full.placements, has_its);
  };
  EXPECT_TRUE(Eventually([&] { return std::ranges::any_of(*prompts_, answers_for); }));
  AwaitCalls(2);  // One that is under way may have been planned without it.
}

// A busy machine can stall a sound node for longer than a lookup waits, and it may hold the only replica that is left.
bool Traffic::LeftLateNodeOut(const Findings& found) const {
  const auto is_late = [frozen = frozen_.load()](const Replica& replica) {
    return !replica.answered && replica.node->slow() && (frozen == nullptr || replica.node->address() != *frozen);
  };
  const auto ends_hit_late = [&](const PlacementRange& placement) {
    return placement.range.end == found.longest() && placement.range.size() == 0 &&
           std::ranges::any_of(placement.replicas, is_late);
  };
  return found.routes && std::ranges::any_of(found.routes->full.placements, ends_hit_late);
}

void Traffic::Call(uint32_t number) {
  const StoredPrompt& prompt = (*prompts_)[number / 2 % prompts_->size()];
  const OwnedKv loaded(prompt.kv.geometry(), prompt.kv.view().tokens);
  const Clock::time_point began = Clock::now();
  const Deadline deadline = began + 3 * options_.lookup_timeout;
  if (number % 2 == 0) {
    const Findings found = Must(client_->Lookup({{prompt.tokens}}, deadline).get()[0]).found;
    const bool excused = found.longest() < prompt.tokens.size() && LeftLateNodeOut(found);
    const Outcome hit = Must(client_->Get({{{prompt.tokens}, loaded.view(), found}}, deadline).get()[0]);
    EXPECT_TRUE(loaded.SameMemory(prompt.kv) || loaded.Bits({0, hit.tokens}) == prompt.kv.Bits({0, hit.tokens}));
    if (!hit.reason.ok()) {
      spdlog::warn("a read ended at token {}{}: {}", hit.tokens, excused ? ", for a late node" : "",
                   hit.reason.message());
      if (!excused || hit.tokens < found.longest()) ++tally_.short_reads;
    }
  } else {
    const Prompt fresh = {{prompt.tokens.front()}, std::to_string(number)};
    if (!Must(client_->Put({{fresh, prompt.kv.First(1)}}, deadline).get()[0]).reason.ok()) ++tally_.failed_writes;
  }
  if (Passed(began + options_.lookup_timeout)) ++tally_.timed_out;
  if (Passed(deadline + options_.lookup_timeout)) ++tally_.overdue;
  ++tally_.calls;
}

}  // namespace kvtrie::test
