#pragma once

#include <spdlog/sinks/ostream_sink.h>
#include <spdlog/spdlog.h>

#include "tests/support/folder.h"
#include "tests/support/made_up_blocks.h"

namespace kvtrie::test {

// A closed data folder with prompts in several regions, a copy of it, and the node's log.
class StoredPrompts : public testing::Test {
 protected:
  static constexpr uint64_t kStarts = 4;         // Each begins new regions.
  static constexpr uint64_t kPromptsAFile = 40;  // At most.
  static constexpr uint64_t kPrompts = kStarts * kPromptsAFile;

  StoredPrompts() {
    spdlog::set_default_logger(
        std::make_shared<spdlog::logger>("", std::make_shared<spdlog::sinks::ostream_sink_mt>(log)));
    for (uint64_t start = 0; start < kStarts; ++start) {
      Open();
      Write(start * kPromptsAFile, kPromptsAFile);
    }
    store.reset();
    drive = DriveIn(data);
    std::filesystem::copy(data, original, std::filesystem::copy_options::recursive);
  }

  void TearDown() override {
    store.reset();
    spdlog::set_default_logger(std::make_shared<spdlog::logger>(""));
  }

  void Open() {
    store.reset();
    log.str("");
    store = Must(CacheStore::Open(settings, metrics));
    Must(store->AwaitLoaded(After(std::chrono::minutes(1))));
  }

  void Restore() {
    store.reset();
    std::filesystem::remove_all(data);
    std::filesystem::copy(original, data, std::filesystem::copy_options::recursive);
  }

  Status TryWrite(uint64_t first, uint64_t count) {
    MadeUpWriter writer(*store, 2);
    for (uint64_t prompt = first; prompt < first + count; ++prompt) writer.Write(prompt, 0);
    return store->Sync(After(std::chrono::minutes(1)));
  }

  void Write(uint64_t first, uint64_t count) { Must(TryWrite(first, count)); }

  // How many of these prompts are read whole.
  [[nodiscard]] uint64_t Readable(uint64_t first = 0, uint64_t count = kPrompts) const {
    uint64_t whole = 0;
    for (uint64_t prompt = first; prompt < first + count; ++prompt) whole += ReadsWhole(*store, prompt) ? 1U : 0U;
    return whole;
  }

  const TemporaryFolder folder;
  const std::filesystem::path data = folder.path() / "data";
  std::filesystem::path drive;
  const std::filesystem::path original = folder.path() / "original";
  NodeSettings settings = {.data_dirs = {data}, .memory_bytes = 16 * kMiB, .disk_bytes = 64 * kMiB};
  std::ostringstream log;
  prometheus::Registry registry;
  NodeMetrics metrics{registry};
  std::unique_ptr<CacheStore> store;
};

}  // namespace kvtrie::test
