#pragma once

#include <spdlog/sinks/ostream_sink.h>
#include <spdlog/spdlog.h>

#include "services/storage/disk/blob_file.h"
#include "tests/support/folder.h"
#include "tests/support/made_up_blocks.h"

namespace kvtrie::test {

// A closed data folder with prompts in several blob files, a copy of it, and the node's log.
class StoredPrompts : public testing::Test {
 protected:
  static constexpr uint64_t kFiles = 4;
  static constexpr uint64_t kPromptsAFile = 40;
  static constexpr uint64_t kPrompts = kFiles * kPromptsAFile;

  StoredPrompts() {
    spdlog::set_default_logger(
        std::make_shared<spdlog::logger>("", std::make_shared<spdlog::sinks::ostream_sink_mt>(log)));
    Open();
    for (uint64_t file = 0; file < kFiles; ++file) Write(file * kPromptsAFile, kPromptsAFile);
    store.reset();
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

  // How many of these prompts are read whole. Wrong bytes fail the test.
  uint64_t Readable(uint64_t first = 0, uint64_t count = kPrompts) {
    uint64_t whole = 0;
    for (uint64_t prompt = first; prompt < first + count; ++prompt) {
      const BlockPath path = MadeUpPath(prompt, 0);
      for (const Delivery& segment : store->Resolve(PatientCaller(), {&path, 1}, nullptr)) {
        const auto is_right = [&](const Delivery& frame) {
          const Result<SharedBlob> bytes = store->Read(PatientCaller(), frame.segment, frame.blob);
          EXPECT_TRUE(!bytes.ok() || std::ranges::equal((*bytes)->bytes(), path.placement_key));
          return bytes.ok();
        };
        whole += std::ranges::count_if(Must(store->FramesOf(segment)), is_right) == 2 ? 1U : 0U;
      }
    }
    return whole;
  }

  const TemporaryFolder folder;
  const std::filesystem::path data = folder.path() / "data";
  const std::filesystem::path database = data / "kvtrie-rocksdb-1";
  const std::filesystem::path original = folder.path() / "original";
  NodeSettings settings = {.data_dir = data, .memory_bytes = 16 * kMiB, .disk_bytes = 64 * kMiB};
  std::ostringstream log;
  prometheus::Registry registry;
  NodeMetrics metrics{registry};
  std::unique_ptr<CacheStore> store;
};

}  // namespace kvtrie::test
