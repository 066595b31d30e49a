// System calls on one file after another, through a single descriptor.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <string>
#include <utility>

#include "direct.h"

namespace stoker {

inline uint64_t mixed(uint64_t sum, uint64_t word) {
  sum = (sum ^ word) * 0x9e3779b97f4a7c15;
  return sum ^ sum >> 29;
}

// One word for an inode and its times of modification and of change, so that it can be swapped atomically.
inline uint64_t stamp_of(uint64_t inode, int64_t modified, int64_t changed) {
  return mixed(mixed(mixed(1, inode), modified), changed) | 1;
}

struct File {
  std::string path;
  int64_t size, offset;
  std::atomic<char*> map{nullptr};
  std::atomic<uint64_t> stamp{0};   // 0 if only the size is known
  std::atomic<uint64_t> sample{0};  // of the first bytes, from when it was mapped
  std::atomic<bool> touched{false};

  bool matches(const struct stat& status) const {
#ifdef __APPLE__
    const timespec &modified = status.st_mtimespec, &changed = status.st_ctimespec;
#else
    const timespec &modified = status.st_mtim, &changed = status.st_ctim;
#endif
    const auto nanoseconds = [](const timespec& time) { return uint64_t(time.tv_sec) * 1000000000 + time.tv_nsec; };
    const uint64_t expected = stamp;
    return status.st_size == size &&
           (!expected || expected == stamp_of(status.st_ino, nanoseconds(modified), nanoseconds(changed)));
  }
};

// `error` is an errno, or 0 if the file may not be what it was when it was opened.
struct Fault {
  int64_t file;
  int error;
};

class Reader {
 public:
  enum Cached { kYes, kNo, kUnknown };

  explicit Reader(File* files) : files_(files) {}
  Reader(const Reader&) = delete;
  ~Reader() { shut(); }

  // Follows the last read. A write changes a file's times before its bytes, so if they are still as expected, what
  // has been read is old.
  void confirm() {
    if (!std::exchange(unconfirmed_, false)) return;
    struct stat status;
    if (fstat(descriptor_, &status) != 0) throw Fault{file_, errno};
    if (!files_[file_].matches(status)) throw Fault{file_, 0};
  }

  int descriptor(int64_t file) {
    if (file != file_) confirm();
    if (const int error = switch_to(file, 0)) throw Fault{file, error == kChanged ? 0 : error};
    return descriptor_;
  }

  int open_direct([[maybe_unused]] int64_t file) noexcept {
#ifdef O_DIRECT
    if (switch_to(file, O_DIRECT) == 0) return descriptor_;
#endif
    return -1;
  }

  void read(Extent extent) {
    auto [file, offset, bytes, to] = extent;
    while (bytes > 0) {
      const int64_t got = pread(descriptor(file), to, std::min<int64_t>(bytes, 1 << 30), offset);
      if (got < 0 && errno == EINTR) continue;
      if (got <= 0) throw Fault{file, got < 0 ? errno : 0};
      unconfirmed_ = true;
      to += got, offset += got, bytes -= got;
    }
  }

  Cached read_if_cached([[maybe_unused]] const Extent& extent) {
#ifdef RWF_NOWAIT
    const iovec target{extent.to, static_cast<size_t>(extent.bytes)};
    const int64_t got = preadv2(descriptor(extent.file), &target, 1, extent.offset, RWF_NOWAIT);
    unconfirmed_ |= got == extent.bytes;
    if (got == extent.bytes) return kYes;
    if (got >= 0 || errno == EAGAIN) return kNo;
#endif
    return kUnknown;
  }

  // Starts reading into the page cache, and does not wait.
  void advise(const Extent& extent) {
    constexpr int64_t kPiece = 128 << 10;  // Linux takes at most one readahead window from each call
    for (int64_t at = 0; at < extent.bytes; at += kPiece) {
      const int64_t piece = std::min(kPiece, extent.bytes - at);
#ifdef POSIX_FADV_WILLNEED
      posix_fadvise(descriptor(extent.file), extent.offset + at, piece, POSIX_FADV_WILLNEED);
#else
      radvisory advice{extent.offset + at, static_cast<int>(piece)};
      fcntl(descriptor(extent.file), F_RDADVISE, &advice);
#endif
    }
  }

 private:
  static constexpr int kChanged = -1;

  int switch_to(int64_t file, int flags) noexcept {
    if (file == file_ && flags == flags_) return 0;
    shut();
    files_[file].touched = true;
    descriptor_ = open(files_[file].path.c_str(), O_RDONLY | O_CLOEXEC | flags);
    struct stat status;
    if (descriptor_ < 0 || fstat(descriptor_, &status) != 0) return errno;
    if (!files_[file].matches(status)) return kChanged;
    file_ = file, flags_ = flags;
    return 0;
  }

  void shut() {
    if (descriptor_ >= 0) close(descriptor_);
    file_ = descriptor_ = -1;
  }

  File* files_;
  int64_t file_ = -1;
  int descriptor_ = -1, flags_ = 0;
  bool unconfirmed_ = false;
};

}  // namespace stoker
