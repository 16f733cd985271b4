#include "tests/support/damage.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <set>

#include "common/frame/frame.h"
#include "services/storage/disk/region_file.h"
#include "tests/support/folder.h"

namespace kvtrie::test {
namespace {

// In place, so that a node which has the file open sees it.
void Overwrite(const std::filesystem::path& file, uint64_t offset, std::string_view bytes) {
  std::fstream(file, std::ios::in | std::ios::out).seekp(static_cast<std::streamoff>(offset)) << bytes;
}

struct FrameOnDisk {
  std::filesystem::path file;
  uint64_t offset = 0;
  std::string bytes;
};

void ForSomeFrames(const std::filesystem::path& data_dir, Random& random,
                   const std::function<void(FrameOnDisk, const OpenedFrame&)>& visit) {
  // Of a large folder, only as much as a small one holds.
  constexpr uint64_t kMostBytes = 32 * kMiB;
  std::vector<std::filesystem::path> paths = FilesUnder(data_dir);
  std::ranges::shuffle(paths, random.engine());
  uint64_t bytes = 0;
  for (const std::filesystem::path& path : paths) {
    if (path.extension() != ".region" || bytes > kMostBytes) continue;
    const RegionFolder folder = {path.parent_path()};
    const Result<RegionFile> file = RegionFile::Open(folder, std::stoull(path.stem()), RegionFile::Access::kRead);
    const std::string contents = ContentsOf(path);
    bytes += contents.size();
    const auto pick = [&](const BlobHeader& header, uint64_t offset) {
      const std::string value = contents.substr(offset + BlobHeader::kBytes, header.size);
      const Result<OpenedFrame> frame = OpenFrame(AsBytes(value));
      if (frame.ok() && random.Between(0, 2) == 0) visit({path, offset + BlobHeader::kBytes, value}, *frame);
      return Status();
    };
    if (file.ok()) static_cast<void>(file->Walk(contents.size(), pick));
  }
}

}  // namespace

void Inflict(Harm harm, const std::filesystem::path& file, Random& random) {
  const std::string old = ContentsOf(file);
  const auto place = random.Between<size_t>(0, std::max<size_t>(old.size(), 1) - 1);
  const auto noise = [&random](size_t size) { return std::string(AsText(random.Many<uint8_t>(size, 0, 255))); };
  std::error_code gone;
  switch (harm) {
    case Harm::kFlipABit:
      Overwrite(file, place, std::string(1, static_cast<char>(old[place] ^ 1 << random.Between(0, 7))));
      break;
    case Harm::kZeroAPage:
      Overwrite(file, place, std::string(std::min<size_t>(4096, old.size() - place), 0));
      break;
    case Harm::kScrambleItsEnd:  // A table's footer, but for its magic number.
      if (old.size() > 52) Overwrite(file, old.size() - 52, noise(40));
      break;
    case Harm::kScramble:
      Overwrite(file, 0, noise(old.size()));
      break;
    case Harm::kCutShort:
      std::filesystem::resize_file(file, place, gone);
      break;
    case Harm::kEmpty:
      std::filesystem::resize_file(file, 0, gone);
      break;
    case Harm::kDelete:
      std::filesystem::remove(file, gone);
      break;
    case Harm::kReplace:
      for (const std::filesystem::path& other : FilesUnder(file.parent_path())) {
        if (other == file || other.extension() != file.extension()) continue;
        std::ofstream(file) << ContentsOf(other);
        break;
      }
  }
}

size_t FlipFrames(const std::filesystem::path& data_dir, Random& random) {
  size_t count = 0;
  ForSomeFrames(data_dir, random, [&](const FrameOnDisk& found, const OpenedFrame& frame) {
    const size_t place = PayloadOffset(frame.header.range) + random.Between<size_t>(0, frame.payload.size() - 1);
    Overwrite(found.file, found.offset + place, std::string(1, static_cast<char>(found.bytes[place] ^ 1)));
    ++count;
  });
  return count;
}

size_t SwapFrames(const std::filesystem::path& data_dir, Random& random) {
  size_t count = 0;
  std::map<std::pair<size_t, std::string>, FrameOnDisk> waiting;  // By size, and by all that precedes the links.
  std::set<std::pair<std::string, Link>> seen;
  ForSomeFrames(data_dir, random, [&](FrameOnDisk found, const OpenedFrame& frame) {
    const std::pair shape = {found.bytes.size(), found.bytes.substr(0, PayloadOffset({}))};
    // Two writes of one prefix give frames that are both its KV, and that no check tells apart.
    if (!seen.emplace(shape.second, frame.links.front()).second) return;
    if (const auto other = waiting.extract(shape)) {
      Overwrite(found.file, found.offset, other.mapped().bytes);
      Overwrite(other.mapped().file, other.mapped().offset, found.bytes);
      count += 2;
    } else {
      waiting.emplace(shape, std::move(found));
    }
  });
  return count;
}

}  // namespace kvtrie::test
