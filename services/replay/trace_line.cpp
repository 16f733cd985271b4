#include "services/replay/trace_line.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>

namespace kvtrie {
namespace {

// Takes a line's values as they are parsed. A tree of them could be 80 times as large as the line.
class TraceLineReader final : public nlohmann::json::json_sax_t {
 public:
  explicit TraceLineReader(double milliseconds) : line_{milliseconds} {}

  Result<TraceLine> Read(std::string_view text) && {
    if (!nlohmann::json::sax_parse(text, this)) return refusal_;
    if (!has_ids_) return NoIds();
    if (has_log_probs_ && line_.log_probs.size() != line_.ids.size()) return TooFewLogProbs();
    if (!line_.link_ids.empty() && line_.block_tokens == 0) return Invalid("link_ids needs block_size");
    return std::move(line_);
  }

  bool null() override { return Value(); }
  bool boolean(bool /*value*/) override { return Value(); }
  bool string(std::string& /*value*/) override { return Value(); }
  bool binary(binary_t& /*value*/) override { return Value(); }
  bool number_integer(int64_t value) override {
    return Value(static_cast<double>(value), static_cast<uint64_t>(value));
  }
  bool number_unsigned(uint64_t value) override { return Value(static_cast<double>(value), value); }
  bool number_float(double value, const std::string& /*text*/) override { return Value(value); }
  bool end_object() override { return depth_-- > 0; }
  bool end_array() override { return depth_-- > 0; }
  bool parse_error(size_t /*place*/, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    return false;
  }

  bool start_object(size_t /*size*/) override {
    if (depth_ > 0 && !Value()) return false;
    return ++depth_ > 0;
  }

  bool key(std::string& name) override {
    if (depth_ == 1) field_ = name;
    return true;
  }

  bool start_array(size_t /*size*/) override {
    if (depth_ == 1 && field_ == "hash_ids") {
      has_ids_ = true;
      line_.ids.clear();
    } else if (depth_ == 1 && field_ == "link_ids") {
      line_.link_ids.clear();
    } else if (depth_ == 1 && field_ == "log_probs") {
      has_log_probs_ = true;
      line_.log_probs.clear();
    } else if (!Value()) {
      return false;
    }
    return ++depth_ > 0;
  }

 private:
  static Status NoIds() { return Invalid("it needs hash_ids, a list of whole numbers"); }
  static Status TooFewLogProbs() { return Invalid("log_probs needs a number for each id"); }

  bool Value(std::optional<double> number = std::nullopt, std::optional<uint64_t> whole = std::nullopt) {
    if (depth_ == 0) return false;
    Status status = Take(number, whole);
    if (status.ok()) return true;
    refusal_ = std::move(status);
    return false;
  }

  Status Take(std::optional<double> number, std::optional<uint64_t> whole) {
    const auto length = static_cast<uint32_t>(whole && *whole <= kMaxPromptTokens ? *whole : 0);
    if (field_ == "timestamp") {
      if (!number) return Invalid("timestamp must be a number of milliseconds");
      line_.milliseconds = *number;
    } else if (field_ == "hash_ids") {
      return TakeId(whole, line_.ids);
    } else if (field_ == "link_ids") {
      return TakeId(whole, line_.link_ids);
    } else if (field_ == "block_size") {
      if (length == 0) return Invalid("block_size must be a number of tokens from 1 to ", kMaxPromptTokens);
      line_.block_tokens = length;
    } else if (field_ == "input_length") {
      line_.tokens = length;
    } else if (field_ == "log_probs") {
      if (depth_ == 1) return TooFewLogProbs();
      if (!number || *number > 0) return Invalid("log_probs must be numbers of zero or less");
      line_.log_probs.push_back(static_cast<float>(std::max(*number, -1e30)));
    }
    return {};
  }

  Status TakeId(std::optional<uint64_t> id, std::vector<uint64_t>& ids) const {
    if (depth_ == 1) return Invalid("it needs ", field_, ", a list of whole numbers");
    if (ids.size() == kMaxRequestBlocks) return Invalid("it is past the limit of ", kMaxRequestBlocks, " blocks");
    if (!id) return Invalid("item ", ids.size() + 1, " of ", field_, " is not a whole number of at most 64 bits");
    ids.push_back(*id);
    return {};
  }

  TraceLine line_;
  Status refusal_ = Invalid("it is not one JSON object in UTF-8");
  size_t depth_ = 0;
  std::string field_;
  bool has_ids_ = false;
  bool has_log_probs_ = false;
};

}  // namespace

Result<TraceLine> ParseTraceLine(std::string_view text, double milliseconds) {
  return TraceLineReader(milliseconds).Read(text);
}

}  // namespace kvtrie
