// What the index and the migration from format 1 both need of RocksDB.
#pragma once

#include <rocksdb/db.h>
#include <rocksdb/version.h>

#include <algorithm>
#include <filesystem>
#include <system_error>

#include "common/base/result.h"

namespace kvtrie {

// Its errors reach us as statuses. With a log file of its own, Debian's build aborts when that cannot be written.
class NoRocksDbLog final : public rocksdb::Logger {
 public:
  NoRocksDbLog() : Logger(rocksdb::InfoLogLevel::HEADER_LEVEL) {}

  using Logger::Logv;
  void Logv(const char* /*format*/, va_list /*arguments*/) override {}
};

// RocksDB reports some of the system's errors as corruption, so only its text tells them apart.
inline bool NamesError(std::string_view text, int error) {
  return text.find(": " + std::generic_category().message(error)) != std::string_view::npos;
}

// kUnavailable for a cause that lies outside the database's files, and else kDamaged.
inline Status FromRocksDb(const rocksdb::Status& status) {
  if (status.ok()) return {};
  constexpr std::array kPassing = {EMFILE,    ENFILE,    ENOMEM, EIO,    EAGAIN, EINTR, EBUSY,
                                   ETIMEDOUT, ESTALE,    ENOSPC, EDQUOT, ENODEV, ENXIO, ENOTCONN,
                                   ENOLCK,    EREMOTEIO, EROFS,  EACCES, EPERM,  EFBIG};
  const std::string text = status.ToString();
  const bool passes = status.IsNoSpace() || status.IsNotSupported() || status.IsShutdownInProgress() ||
                      std::ranges::any_of(kPassing, [&text](int error) { return NamesError(text, error); });
  return Error(passes ? Code::kUnavailable : Code::kDamaged, "RocksDB: ", Printable(text));
}

// `call` returns RocksDB's status. A table's footer has no checksum, and RocksDB allocates whatever size it gives.
template <typename Call>
Status CallRocksDb(const Call& call) try {
  return FromRocksDb(call());
} catch (const std::exception& thrown) {
  return Damaged("RocksDB: ", thrown.what());
}

inline rocksdb::Options QuietOptions() {
  rocksdb::Options options;
  options.info_log = std::make_shared<NoRocksDbLog>();
  options.stats_dump_period_sec = 0;
  options.max_file_opening_threads = 1;  // The caller's, which catches what a damaged table throws.
  return options;
}

inline rocksdb::Status OpenRocksDb(const rocksdb::Options& options, const std::filesystem::path& path, bool read_only,
                                   std::unique_ptr<rocksdb::DB>& db) {
#if ROCKSDB_MAJOR >= 10
  return read_only ? rocksdb::DB::OpenForReadOnly(options, path, &db) : rocksdb::DB::Open(options, path, &db);
#else
  rocksdb::DB* opened = nullptr;
  rocksdb::Status status =
      read_only ? rocksdb::DB::OpenForReadOnly(options, path, &opened) : rocksdb::DB::Open(options, path, &opened);
  db.reset(opened);
  return status;
#endif
}

}  // namespace kvtrie
