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

#include "direct.h"

namespace stoker {

struct File {
  std::string path;
  int64_t size, offset;
  std::atomic<char*> map{nullptr};
  std::atomic<bool> touched{false};
};

// `error` is an errno, or 0 if the file is not what it was when it was opened.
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

  int descriptor(int64_t file) {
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
      to += got, offset += got, bytes -= got;
    }
  }

  Cached read_if_cached([[maybe_unused]] const Extent& extent) {
#ifdef RWF_NOWAIT
    const iovec target{extent.to, static_cast<size_t>(extent.bytes)};
    const int64_t got = preadv2(descriptor(extent.file), &target, 1, extent.offset, RWF_NOWAIT);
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
    if (status.st_size != files_[file].size) return kChanged;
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
};

}  // namespace stoker
