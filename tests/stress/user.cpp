#include "tests/stress/user.h"

#include <algorithm>
#include <thread>

#include "common/base/random_id.h"
#include "tests/support/checks.h"
#include "tests/support/counters.h"

namespace kvtrie::test {
namespace {

constexpr auto kCallTime = std::chrono::seconds(3);

// For a machine that has other work. A long run asks for less in the end.
constexpr auto kSlack = std::chrono::seconds(10);

// Few, so that frames of one shape are common.
constexpr std::array<uint32_t, 10> kLengths = {7, 16, 16, 21, 32, 32, 40, 48, 64, 112};

}  // namespace

void Ledger::Add(const Story& story) {
  const std::scoped_lock lock(mutex_);
  stories_.push_front(story);
  if (stories_.size() > kKept) stories_.pop_back();
}

std::optional<Story> Ledger::OneOfLatest(size_t count, Random& random) {
  const std::scoped_lock lock(mutex_);
  if (stories_.empty()) return std::nullopt;
  return stories_[random.Between<size_t>(0, std::min(count, stories_.size()) - 1)];
}

User::User(ClientOptions options, const Oracle& oracle, Ledger& ledger, StressTally& tally, uint32_t seed, Fail fail)
    : options_(std::move(options)), oracle_(&oracle), ledger_(&ledger), tally_(&tally), random_(seed), fail_(fail) {
  Connect();
}

void User::Connect() {
  client_ = Must(Client::Connect(options_));
  residual_frames_ = 0;
  ranks_.clear();
  for (ClientOptions options = options_; options.codec && ranks_.size() < Sheet::kHeads;) {
    options.rank = {static_cast<uint32_t>(ranks_.size()), Sheet::kHeads};
    ranks_.push_back(Must(Client::Connect(options)));
  }
}

void User::Act() {
  const int choice = random_.Between(0, 999);
  if (choice < 100) {
    ReadInAHurry();
  } else if (choice < 200) {
    HandOver();
  } else if (choice < 600 && !ranks_.empty()) {
    PutByRanks();
  } else {
    Put();
  }
}

// A new prompt, or one that repeats, extends or branches from what others may be writing too.
Story User::NextToWrite() {
  Story story = {ledger_->NewTopic(), random_.Between(0U, 1U),
                 kLengths.at(random_.Between<size_t>(0, kLengths.size() - 1))};
  if (random_.Between(0, 49) == 0) story.tokens = Sheet::kMostTokens;
  if (random_.Between(0, 2) == 0) story.topic -= std::min(story.topic, random_.Between<uint64_t>(1, 4));
  return story;
}

void User::Read() {
  std::vector<std::vector<Token>> texts;
  std::vector<GetRequest> requests;
  constexpr size_t kRecentGets = kBatch * 3 / 4;
  for (size_t index = 0; index < kBatch; ++index) {
    std::optional<Story> story = ledger_->OneOfLatest(index < kRecentGets ? Ledger::kRecent : Ledger::kKept, random_);
    if (!story) return;
    if (index == kBatch - 1) story->tokens = random_.Between(1U, Sheet::kMostTokens);
    // The rows that are there now must not pass for a hit.
    for (Sheet::Row& row : sheets_[index].rows().first(story->tokens)) row.fill(0);
    requests.push_back({{texts.emplace_back(story->text())}, sheets_[index].View(story->tokens)});
  }
  const Deadline deadline = After(kCallTime);
  const std::vector<Outcome> hits = Await(client_->Get(std::move(requests), deadline), deadline);
  for (size_t index = 0; index < kBatch; ++index) {
    Check(texts[index], hits[index], sheets_[index]);
    if (index >= kRecentGets) continue;
    ++tally_->recent_gets;
    if (hits[index].tokens == texts[index].size()) ++tally_->recent_hits;
  }
}

void User::ReadInAHurry() {
  if (std::ranges::count(abandoned_.rows(), Sheet::Row()) != Sheet::kMostTokens)
    fail_("WRONG KV: a get wrote to its destination after it had returned");
  const std::vector<Token> text = ledger_->OneOfLatest(Ledger::kKept, random_).value_or(NextToWrite()).text();
  const Deadline deadline = After(std::chrono::microseconds(random_.Between(100, 2000)));
  Check(text, Await(client_->Get({{{text}, abandoned_.View(text.size())}}, deadline), deadline)[0], abandoned_);
  std::ranges::fill(abandoned_.rows(), Sheet::Row());
}

void User::Put() {
  const Story story = NextToWrite();
  PutRequest request = {{story.text()}, sheets_[0].View(story.tokens)};
  oracle_->Fill(request.prompt.tokens, random_.Between(0U, Oracle::kWriters - 1), sheets_[0]);
  // Some are cut off by their deadline, and some expire.
  const int fate = random_.Between(0, 19);
  if (fate == 0) request.ttl = std::chrono::milliseconds(300);
  const Deadline deadline = fate == 1 ? After(std::chrono::microseconds(random_.Between(100, 4000))) : After(kCallTime);
  const Outcome outcome = Await(client_->Put({request}, deadline), deadline)[0];
  if (fate != 0) Acknowledge(story, outcome);
}

void User::PutByRanks() {
  const Story story = NextToWrite();
  const std::vector<Token> text = story.text();
  oracle_->Fill(text, random_.Between(0U, Oracle::kWriters - 1), sheets_[0]);
  const uint64_t write_id = RandomId();
  const Deadline deadline = After(kCallTime);
  // Now and then the last rank never writes its heads.
  const uint32_t writers = Sheet::kHeads - (random_.Between(0, 9) == 0 ? 1 : 0);
  std::vector<Client::Batch> puts;
  for (uint32_t rank = 0; rank < writers; ++rank) {
    const PutRequest request = {
        .prompt = {text}, .kv = sheets_[0].View(text.size(), {rank, Sheet::kHeads}), .write_id = write_id};
    puts.push_back(ranks_[rank]->Put({request}, deadline));
  }
  for (Client::Batch& put : puts) Await(std::move(put), deadline);
  // A rank cannot tell whether the others' parts came.
  const Deadline until = After(kCallTime);
  Acknowledge(story, Await(client_->Lookup({{text}}, until), until)[0]);
}

void User::HandOver() {
  const Story story = NextToWrite();
  const std::vector<Token> text = story.text();
  oracle_->Fill(text, random_.Between(0U, Oracle::kWriters - 1), sheets_[0]);
  std::ranges::fill(sheets_[1].rows(), Sheet::Row());
  const Deadline deadline = After(kCallTime);
  const std::unique_ptr<HandOff> hand_off = client_->BeginHandOff({{text}, sheets_[0].View(text.size())}, deadline);
  Must(hand_off->AwaitAnnouncement());
  Client::Batch read = client_->Get({{{text}, sheets_[1].View(text.size())}}, deadline, HandOffs::kAwait);
  for (uint32_t layer = 0; layer < Sheet::kLayers / 2; ++layer) Must(hand_off->LayerReady(layer));
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
  if (random_.Between(0, 4) == 0) {
    hand_off->Cancel();
  } else {
    hand_off->AllReady();
  }
  Check(text, Await(std::move(read), deadline)[0], sheets_[1]);
  AwaitReady(
      [&hand_off](Deadline until) {
        while (!hand_off->done() && !Passed(until)) std::this_thread::sleep_for(std::chrono::milliseconds(1));
        return hand_off->done();
      },
      deadline);
  Acknowledge(story, Must(hand_off->Wait()));
}

void User::Acknowledge(const Story& story, const Outcome& outcome) {
  ++tally_->puts;
  if (outcome.tokens == story.tokens) ledger_->Add(story);
  if (!options_.near_duplicates) return;
  const auto residual_frames = static_cast<uint64_t>(CounterValue(*client_, "kvtrie_client_residual_frames_total"));
  tally_->residual_frames += residual_frames - std::exchange(residual_frames_, residual_frames);
}

void User::Check(std::span<const Token> text, const Outcome& hit, const Sheet& sheet) {
  if (hit.tokens > text.size()) fail_("WRONG KV: a hit is longer than its prompt");
  if (const Status status = oracle_->Check(text.first(hit.tokens), sheet, options_.quality); !status.ok())
    fail_(status.message());
  ++tally_->gets;
  if (hit.tokens == 0) return;
  ++tally_->checked;
  if (options_.quality != Quality::kExact) ++tally_->checked_lossy;
  tally_->checked_tokens += hit.tokens;
}

std::vector<Outcome> User::Await(Client::Batch batch, Deadline deadline) {
  AwaitReady([&batch](Deadline until) { return batch.wait_until(until) == std::future_status::ready; }, deadline);
  std::vector<Outcome> outcomes;
  for (Result<Outcome>& result : batch.get()) outcomes.push_back(Must(std::move(result)));
  return outcomes;
}

void User::AwaitReady(const std::function<bool(Deadline)>& ready_by, Deadline deadline) {
  if (!ready_by(deadline + kSlack)) fail_("a call has missed its deadline");
  const Clock::duration overdue = Clock::now() - deadline;
  for (Clock::duration most = tally_->most_overdue; overdue > most;)
    tally_->most_overdue.compare_exchange_weak(most, overdue);
}

}  // namespace kvtrie::test
