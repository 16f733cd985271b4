#include "tests/stress/bulk_user.h"

#include "tests/support/checks.h"

namespace kvtrie::test {
namespace {

// A block has 64 KiB, so that a full node has more entries than it loads before it serves.
constexpr uint32_t kDim = 32;
constexpr uint32_t kBulkTokens = BulkUser::kPromptBytes / (2 * sizeof(float) * kDim);
constexpr auto kBulkCallTime = std::chrono::seconds(3);

Geometry BulkGeometry() { return {DType::kFloat32, {{1, kDim, kDim}}}; }

}  // namespace

BulkUser::BulkUser(const std::string& address, uint32_t seed, User::Fail fail)
    : written_(BulkGeometry(), kBulkTokens),
      read_(BulkGeometry(), kBulkTokens),
      client_(Must(Client::Connect({.address = address,
                                    .model = {.weights = "bulk", .geometry = BulkGeometry()},
                                    .codec = CodecId::kRaw,
                                    .threads = 1,
                                    .log = [](LogLevel /*level*/, const std::string& /*line*/) {}}))),
      random_(seed),
      fail_(fail) {}

std::vector<Token> BulkUser::TextOf(uint64_t prompt) {
  std::vector<Token> text(kBulkTokens, static_cast<Token>(prompt));
  return text;
}

// No two words of any prompts are alike.
void BulkUser::Fill(uint64_t prompt) {
  uint64_t word = prompt << 32;
  for (Bytes& memory : written_.memory()) {
    for (size_t at = 0; at < memory.size(); at += sizeof(word), ++word) std::memcpy(&memory[at], &word, sizeof(word));
  }
}

void BulkUser::PutNext() {
  Fill(++prompts_);
  Must(client_->Put({{{TextOf(prompts_)}, written_.view()}}, After(kBulkCallTime)).get()[0]);
}

bool BulkUser::Read(uint64_t count) {
  const uint64_t prompt = prompts_ - random_.Between<uint64_t>(0, std::min(count, prompts_) - 1);
  for (Bytes& memory : read_.memory()) std::ranges::fill(memory, 0);
  const Outcome hit = Must(client_->Get({{{TextOf(prompt)}, read_.view()}}, After(kBulkCallTime)).get()[0]);
  Fill(prompt);
  for (size_t index = 0; index < read_.memory().size(); ++index) {
    if (std::memcmp(read_.memory()[index].data(), written_.memory()[index].data(), sizeof(float) * kDim * hit.tokens) !=
        0)
      fail_(Concat("WRONG KV: in the bulk prompt ", prompt));
  }
  return hit.tokens > 0;
}

}  // namespace kvtrie::test
