// Records of one size, numbered through many files.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "common.h"
#include "reader.h"

namespace stoker {

// Scattered records are read through memory maps, and long runs with pread. A descriptor is held only
// during a call, so any number of files fits any descriptor limit. Thread-safe, and safe across a fork.
// Each read ends by confirming that its files have not changed, and throws a Fault if they may have.
class Files {
 public:
  // Gets the addresses of `count` records, the first of which is number `done` of those asked for.
  // It runs under the bus guard.
  using Visitor = std::function<void(const char* const* records, int64_t count, int64_t done)>;

  // Record i of file f is the `width` bytes at offsets[f] + i * stride.
  Files(std::vector<std::string> paths, Indices sizes, Indices offsets, Indices counts, int64_t stride,
        int64_t width, bool read_whole);
  Files(const Files&) = delete;
  ~Files();

  int64_t width() const { return width_; }
  void visit(const int64_t* rows, int64_t count, const Visitor& visitor) const;
  void gather(const int64_t* rows, int64_t count, char* out) const;
  std::vector<int64_t> touched() const;
  void expect(int64_t file, uint64_t inode, int64_t modified, int64_t changed);
  // For one who maps the files itself: throws if any that holds one of these records has changed.
  void confirm(const int64_t* rows, int64_t count) const;

 private:
  struct Run {
    Extent extent;
    int64_t rows;
  };

  // The mapped files that one call has read from, each once.
  class Used {
   public:
    explicit Used(int64_t file_count) : marks_((file_count + 63) / 64) {}
    void add(int64_t file) { marks_[file / 64] |= uint64_t{1} << file % 64; }
    std::vector<int64_t> list() const;

   private:
    std::vector<uint64_t> marks_;
  };

  void confirm_path(int64_t file) const;
  void confirm_mapped(const Used& used) const;
  const char* map(int64_t file) const;
  Run run_at(const int64_t* rows, int64_t count, int64_t slack) const;
  void find(const int64_t* rows, int64_t count, const char** records, std::unique_ptr<char[]>& unmapped,
            Used& used) const;
  void visit_group(const int64_t* rows, int64_t count, int64_t done, const Visitor& visitor, Used& used) const;
  void advise(const int64_t* rows, int64_t count) const;
  void advise_whole() const;
  void read_runs(const std::vector<Extent>& runs) const;
  size_t try_direct(const Extent* extents, size_t count) const;

  std::unique_ptr<File[]> files_;
  std::vector<int64_t> starts_;  // of each file, then the number of records
  int64_t file_count_, stride_, width_;
  mutable std::atomic<bool> read_whole_;
  mutable std::atomic<int64_t> direct_bytes_{0}, direct_nanoseconds_{0};
  mutable std::atomic<int64_t> last_confirmed_{0};  // in nanoseconds
  mutable std::atomic<uint64_t> turn_{0};
  mutable std::atomic<bool> suspect_{false};  // from when a file is found changed, until that is explained
  mutable std::atomic<bool> warm_{false};     // whether the last read that looked did not wait for the disk
};

}  // namespace stoker
