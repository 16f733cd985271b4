// How a feature that most clients never use takes part in their calls. The rest of the client knows none by name.
#pragma once

#include <memory>
#include <vector>

#include "client/core/context.h"
#include "client/core/prompt_keys.h"
#include "client/types/requests.h"
#include "common/async/task.h"

namespace kvtrie {

class Loader;
struct LookupOptions;
struct PromptWrite;
struct RowRead;
struct SegmentWrite;

// For one put. Its calls run on a thread of their own, so they may block.
class WriteHook {
 public:
  WriteHook() = default;
  WriteHook(const WriteHook&) = delete;
  WriteHook& operator=(const WriteHook&) = delete;
  virtual ~WriteHook() = default;

  virtual void BeforeSend(std::vector<SegmentWrite>& segment_writes) = 0;

  // With kNotFound, the put starts over.
  virtual Status AfterSend() = 0;

  // Once all is stored. Returns the bytes that it has sent.
  virtual uint64_t AfterSuccess() = 0;
};

// For one read of rows. Its calls run on event loops.
class ReadHook {
 public:
  ReadHook() = default;
  ReadHook(const ReadHook&) = delete;
  ReadHook& operator=(const ReadHook&) = delete;
  virtual ~ReadHook() = default;

  // Whether a frame is the extension's own, and holds no rows.
  [[nodiscard]] virtual bool Owns(ByteSpan frame) const = 0;

  // The hook outlives the loader.
  virtual std::unique_ptr<Loader> Wrap(std::unique_ptr<Loader> next) = 0;

  // The fetch was for the tokens up to `end`.
  virtual Task<> AfterFetch(uint32_t end, Outcome& outcome) = 0;
};

// Immutable, so any thread may call. A hook's arguments outlive it, and it is null for a call that needs none.
class Extension {
 public:
  Extension() = default;
  Extension(const Extension&) = delete;
  Extension& operator=(const Extension&) = delete;
  virtual ~Extension() = default;

  // What views hold in place of the model's KV, or null.
  [[nodiscard]] virtual const Geometry* view_geometry() const { return nullptr; }

  [[nodiscard]] virtual Status CheckRank(const Rank& /*rank*/) const { return {}; }
  [[nodiscard]] virtual Status CheckView(const KvView& /*view*/) const { return {}; }

  // May replace what a writer or a pin has found.
  virtual Task<> AfterClaim(const PipelineContext& /*context*/, const PromptKeys& /*keys*/,
                            const LookupOptions& /*options*/, Deadline /*deadline*/, Findings& /*found*/) const {
    co_return;
  }

  [[nodiscard]] virtual std::unique_ptr<WriteHook> BeginWrite(const PipelineContext& /*context*/,
                                                              const PromptWrite& /*write*/,
                                                              const LookupOptions& /*options*/,
                                                              Deadline /*deadline*/) const {
    return nullptr;
  }

  // `shard` is as in FetchRequest.
  [[nodiscard]] virtual std::unique_ptr<ReadHook> BeginRead(const PipelineContext& /*context*/, const RowRead& /*read*/,
                                                            const std::vector<Part>& /*shard*/,
                                                            Deadline /*deadline*/) const {
    return nullptr;
  }
};

}  // namespace kvtrie
