#include "services/storage/disk/direct_read.h"

#include <cerrno>
#include <utility>

#include "services/storage/disk/bad_sectors.h"
#include "services/storage/disk/blob_file.h"

namespace kvtrie {
namespace {

thread_local DirectRead* current_read = nullptr;

// A compaction or a start would meet a bad sector again and again, so it must lead to a rebuild.
struct ReadJudge {
  rocksdb::IOStatus operator()(uint64_t offset, const rocksdb::IOStatus& status) const {
    const int error = errno;
    if (status.ok()) NoteSoundRead(file, offset);
    if (!status.IsIOError() || error != EIO || !IsBadSector(file, offset, timeout)) return status;
    return rocksdb::IOStatus::Corruption("a bad sector in " + file.string());
  }

  std::filesystem::path file;
  Clock::duration timeout;
};

template <typename Wrapper>
class JudgedFile : public Wrapper {
 public:
  template <typename File>
  JudgedFile(std::unique_ptr<File> file, ReadJudge judge) : Wrapper(std::move(file)), judge_(std::move(judge)) {}

 protected:
  ReadJudge judge_;
};

class JudgedSequentialFile final : public JudgedFile<rocksdb::FSSequentialFileOwnerWrapper> {
 public:
  using JudgedFile::JudgedFile;

  rocksdb::IOStatus Read(size_t size, const rocksdb::IOOptions& options, rocksdb::Slice* result, char* scratch,
                         rocksdb::IODebugContext* debug) override {
    return judge_(std::exchange(offset_, offset_ + size), target()->Read(size, options, result, scratch, debug));
  }

 private:
  uint64_t offset_ = 0;
};

class JudgedRandomFile final : public JudgedFile<rocksdb::FSRandomAccessFileOwnerWrapper> {
 public:
  using JudgedFile::JudgedFile;

  rocksdb::IOStatus Read(uint64_t offset, size_t size, const rocksdb::IOOptions& options, rocksdb::Slice* result,
                         char* scratch, rocksdb::IODebugContext* debug) const override {
    return judge_(offset, target()->Read(offset, size, options, result, scratch, debug));
  }
};

}  // namespace

class DirectBlobFile final : public rocksdb::FSRandomAccessFileOwnerWrapper {
 public:
  using FSRandomAccessFileOwnerWrapper::FSRandomAccessFileOwnerWrapper;

  rocksdb::IOStatus Read(uint64_t offset, size_t size, const rocksdb::IOOptions& options, rocksdb::Slice* result,
                         char* scratch, rocksdb::IODebugContext* debug) const override {
    DirectRead* read = current_read;
    if (read == nullptr || size != read->header_size_ + read->out_.size()) {
      return target()->Read(offset, size, options, result, scratch, debug);
    }
    char* out = reinterpret_cast<char*>(read->out_.data());
    rocksdb::Slice value;
    rocksdb::IOStatus status =
        target()->Read(offset + read->header_size_, read->out_.size(), options, &value, out, debug);
    *result = {};
    if (!status.ok()) return status;
    read->done_ = value.data() == out && value.size() == read->out_.size();
    return read->done_ ? rocksdb::IOStatus::Aborted() : rocksdb::IOStatus::Corruption("a blob file is cut short");
  }

  // RocksDB turns read-ahead off, but a prompt's blobs lie in the order in which they are read.
  void Hint(AccessPattern /*pattern*/) override {}
};

namespace {

class DirectReadFileSystem final : public rocksdb::FileSystemWrapper {
 public:
  explicit DirectReadFileSystem(Clock::duration timeout) : FileSystemWrapper(Default()), timeout_(timeout) {}

  [[nodiscard]] const char* Name() const override { return "DirectReadFileSystem"; }

  rocksdb::IOStatus NewRandomAccessFile(const std::string& path, const rocksdb::FileOptions& options,
                                        std::unique_ptr<rocksdb::FSRandomAccessFile>* file,
                                        rocksdb::IODebugContext* debug) override {
    rocksdb::IOStatus status = target()->NewRandomAccessFile(path, options, file, debug);
    if (!status.ok()) return status;
    *file = std::make_unique<JudgedRandomFile>(std::move(*file), ReadJudge{path, timeout_});
    if (path.ends_with(".blob")) *file = std::make_unique<DirectBlobFile>(std::move(*file));
    return status;
  }

  rocksdb::IOStatus NewSequentialFile(const std::string& path, const rocksdb::FileOptions& options,
                                      std::unique_ptr<rocksdb::FSSequentialFile>* file,
                                      rocksdb::IODebugContext* debug) override {
    rocksdb::IOStatus status = target()->NewSequentialFile(path, options, file, debug);
    if (status.ok()) *file = std::make_unique<JudgedSequentialFile>(std::move(*file), ReadJudge{path, timeout_});
    return status;
  }

 private:
  Clock::duration timeout_;
};

}  // namespace

std::shared_ptr<rocksdb::FileSystem> MakeDirectReadFileSystem(Clock::duration bad_sector_timeout) {
  return std::make_shared<DirectReadFileSystem>(bad_sector_timeout);
}

DirectRead::DirectRead(size_t key_size, std::span<uint8_t> out)
    : header_size_(kBlobRowHeaderBytes + key_size), out_(out) {
  current_read = this;
}

DirectRead::~DirectRead() { current_read = nullptr; }

}  // namespace kvtrie
