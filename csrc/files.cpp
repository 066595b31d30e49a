#include "files.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <chrono>
#include <cstring>

#include "bus_guard.h"
#include "copy.h"
#include "reader.h"
#include "search.h"
#include "stream.h"

namespace stoker {
namespace {

// Half of Linux's default vm.max_map_count. Files past it are read with pread.
constexpr int64_t kMostMaps = 32768;
std::atomic<int64_t> live_maps{0};

// From this many bytes a run, a system call costs less than faulting the pages in.
constexpr int64_t kLongRunBytes = 16 << 10;
// Scattered runs that are not cached bypass the page cache: filling it page by page costs more than a
// fast disk does. On a slower disk the cache is the better bargain, since later epochs may find it warm.
constexpr size_t kFewestDirectRuns = 8;
constexpr int64_t kDirectTrialBytes = 32 << 20;
constexpr double kFastDiskBytesPerSecond = 400e6;
constexpr int64_t kLeastDiskWait = 15'000;  // nanoseconds

// A map shows whatever is written to its file, and only stat tells that anything was. So many files are all asked
// about after each read. For more, asking gets one part in kAskingShare of the time, in rounds that are some
// nanoseconds apart.
constexpr size_t kAlwaysAsked = 2;
constexpr int64_t kLeastPause = 40'000, kPauseAFile = 1000, kMostPause = 250'000;
constexpr int64_t kAskingShare = 100;
constexpr int64_t kSampleBytes = 64;

int64_t now() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

// A checksum of the start of a file and of its records, which a writer reaches first. It needs the bus guard.
uint64_t sample_of(const File& file, const char* base) {
  uint64_t sum = 0, factor = 0x9e3779b97f4a7c15;
  for (const int64_t start : {int64_t{0}, file.offset}) {
    uint64_t words[kSampleBytes / 8] = {};
    if (file.size - start >= kSampleBytes) std::memcpy(words, base + start, kSampleBytes);
    else std::memcpy(words, base + start, file.size - start);
    for (const uint64_t word : words) sum += (word ^ word >> 32) * (factor += 0x632be59bd9b4e01a);
  }
  return sum;
}

long major_faults() {
  rusage usage;
#ifdef RUSAGE_THREAD
  getrusage(RUSAGE_THREAD, &usage);
#else
  getrusage(RUSAGE_SELF, &usage);
#endif
  return usage.ru_majflt;
}

}  // namespace

Files::Files(std::vector<std::string> paths, Indices sizes, Indices offsets, Indices counts, int64_t stride,
             int64_t width, bool read_whole)
    : files_(new File[paths.size()]),
      starts_{0},
      file_count_(paths.size()),
      stride_(stride),
      width_(width),
      read_whole_(read_whole) {
  require(file_count_ > 0 && length(sizes) == file_count_ && length(offsets) == file_count_ &&
              length(counts) == file_count_,
          "each file needs a size, an offset and a count");
  require(stride >= 0 && width >= 0, "stride and width cannot be negative");
  for (int64_t i = 0; i < file_count_; ++i) {
    const int64_t size = sizes.data()[i], offset = offsets.data()[i], count = counts.data()[i];
    require(0 <= offset && offset <= size && count >= 0, "an offset or a count is out of range");
    require(count == 0 || __int128{count - 1} * stride + width <= size - offset, "records overrun a file");
    require(count <= INT64_MAX - starts_.back(), "there are too many records");
    files_[i].path = std::move(paths[i]);
    files_[i].size = size;
    files_[i].offset = offset;
    starts_.push_back(starts_.back() + count);
  }
  install_bus_guard();
}

Files::~Files() {
  for (int64_t i = 0; i < file_count_; ++i) {
    if (char* map = files_[i].map) {
      munmap(map, files_[i].size);
      --live_maps;
    }
  }
}

// Null if the file cannot be mapped. A map lives as long as this object, so none goes while in use.
const char* Files::map(int64_t index) const {
  File& file = files_[index];
  char* existing = file.map.load(std::memory_order_acquire);
  if (existing || live_maps >= kMostMaps) return existing;
  Reader reader(files_.get());
  void* made = mmap(nullptr, file.size, PROT_READ, MAP_SHARED, reader.descriptor(index), 0);
  if (made == MAP_FAILED) return nullptr;
  madvise(made, file.size, MADV_RANDOM);
  if (size_t(file_count_) > kAlwaysAsked) {
    uint64_t sample = 0;
    struct stat status;
    if (guarded([&] { sample = sample_of(file, static_cast<char*>(made)); }) ||
        fstat(reader.descriptor(index), &status) != 0 || !file.matches(status)) {
      munmap(made, file.size);
      throw Fault{index, 0};
    }
    file.sample = sample;
  }
  if (file.map.compare_exchange_strong(existing, static_cast<char*>(made))) {
    ++live_maps;
    return static_cast<char*>(made);
  }
  munmap(made, file.size);
  return existing;
}

std::vector<int64_t> Files::Used::list() const {
  std::vector<int64_t> files;
  files.reserve(std::min<size_t>(marks_.size() * 64, 1024));
  for (size_t word = 0; word < marks_.size(); ++word)
    for (uint64_t left = marks_[word]; left; left &= left - 1) files.push_back(word * 64 + __builtin_ctzll(left));
  return files;
}

// A file that has lost its name keeps its bytes.
void Files::confirm_path(int64_t file) const {
  struct stat status;
  if (stat(files_[file].path.c_str(), &status) != 0 || files_[file].matches(status)) return;
  suspect_ = true;
  throw Fault{file, 0};
}

// A stat costs as much as copying fifty small records. So of many files, those whose first bytes have changed are
// asked about at once, and the others in turn, for as long as the time since the last round allows.
void Files::confirm_mapped(const Used& used) const {
  if (file_count_ == 1) return confirm_path(0);
  const int64_t began = now(), elapsed = began - last_confirmed_;
  const bool all = size_t(file_count_) <= kAlwaysAsked || suspect_;
  if (!all && elapsed < std::min(kLeastPause + file_count_ * kPauseAFile, kMostPause)) return;
  last_confirmed_ = began;
  const std::vector<int64_t> files = used.list();
  if (all || files.size() <= kAlwaysAsked) {
    for (const int64_t file : files) confirm_path(file);
    return;
  }
  for (size_t next = 0; next < files.size();) {
    volatile size_t at = next;
    guarded([&] {
      for (; at < files.size(); at = at + 1) {
        const File& file = files_[files[at]];
        const char* base = file.map.load(std::memory_order_acquire);
        if (!base || sample_of(file, base) != file.sample.load(std::memory_order_relaxed)) break;
      }
    });
    if (at < files.size()) confirm_path(files[at]);
    next = at + 1;
  }
  const int64_t deadline = began + elapsed / kAskingShare;
  size_t asked = 0;
  do confirm_path(files[turn_++ % files.size()]);
  while (++asked < files.size() && now() < deadline);
}

void Files::confirm(const int64_t* rows, int64_t count) const {
  Used used(file_count_);
  for (int64_t done = 0; done < count && file_count_ > 1; done += kGroupRows) {
    const int64_t group = std::min(kGroupRows, count - done);
    int64_t row[kGroupRows], file[kGroupRows];
    for (int64_t i = 0; i < group; ++i) row[i] = checked(rows[done + i], starts_.back());
    search(starts_.data(), file_count_, row, group, file);
    for (int64_t i = 0; i < group; ++i) {
      used.add(file[i]);
      if (size_t(file_count_) > kAlwaysAsked && !files_[file[i]].map.load(std::memory_order_acquire)) map(file[i]);
    }
  }
  confirm_mapped(used);
}

void Files::expect(int64_t file, uint64_t inode, int64_t modified, int64_t changed) {
  files_[checked(file, file_count_)].stamp = stamp_of(inode, modified, changed);
  suspect_ = false;
}

// The stretch of one file that starts at rows[0], and goes on while rows rise by at most `slack`.
Files::Run Files::run_at(const int64_t* rows, int64_t count, int64_t slack) const {
  const int64_t first = checked(rows[0], starts_.back());
  const int64_t file = std::upper_bound(starts_.begin(), starts_.end(), first) - starts_.begin() - 1;
  int64_t last = first, taken = 1;
  for (; taken < count; ++taken) {
    const int64_t row = rows[taken];
    if (row <= last || row - last > slack || row >= starts_[file + 1]) break;
    last = row;
  }
  const int64_t offset = files_[file].offset + (first - starts_[file]) * stride_;
  return {{file, offset, (last - first) * stride_ + width_, nullptr}, taken};
}

void Files::advise(const int64_t* rows, int64_t count) const {
  Reader reader(files_.get());
  const int64_t slack = std::max<int64_t>(1, 8192 / std::max<int64_t>(stride_, 1));
  for (int64_t done = 0; done < count;) {
    const Run run = run_at(rows + done, count - done, slack);
    reader.advise(run.extent);
    done += run.rows;
  }
}

void Files::advise_whole() const {
  Reader reader(files_.get());
  for (int64_t i = 0; i < file_count_; ++i) reader.advise({i, 0, files_[i].size, nullptr});
}

// The addresses of some records in the maps, or in `unmapped` for a file that has none.
void Files::find(const int64_t* rows, int64_t count, const char** records, std::unique_ptr<char[]>& unmapped,
                 Used& used) const {
  const int64_t total = starts_.back();
  if (const char* base = file_count_ == 1 ? map(0) : nullptr)
    return locate(base + files_[0].offset, total, stride_, rows, count, records);
  int64_t row[kGroupRows], file[kGroupRows];
  for (int64_t i = 0; i < count; ++i) row[i] = checked(rows[i], total);
  search(starts_.data(), file_count_, row, count, file);
  Reader reader(files_.get());
  for (int64_t i = 0; i < count; ++i) {
    const int64_t offset = files_[file[i]].offset + (row[i] - starts_[file[i]]) * stride_;
    const char* base = files_[file[i]].map.load(std::memory_order_acquire);
    if (base || (base = map(file[i]))) {
      records[i] = base + offset;
      used.add(file[i]);
      continue;
    }
    if (!unmapped) unmapped.reset(new char[count * width_]);
    reader.read({file[i], offset, width_, &unmapped[i * width_]});
    records[i] = &unmapped[i * width_];
  }
  reader.confirm();
}

void Files::visit_group(const int64_t* rows, int64_t count, int64_t done, const Visitor& visitor, Used& used) const {
  const char* records[kGroupRows];
  std::unique_ptr<char[]> unmapped;
  find(rows, count, records, unmapped, used);
  const char* fault = guarded([&] { visitor(records, count, done); });
  if (!fault) return;
  for (int64_t file = 0; file < file_count_; ++file) {
    const char* base = files_[file].map;
    if (base && base <= fault && fault < base + files_[file].size) throw Fault{file, 0};
  }
  throw Fault{run_at(rows, 1, 0).extent.file, 0};
}

// Advice costs a system call a record, far more than copying one from the page cache. So it is given
// only once a record has had to wait for the disk, which is looked for at growing intervals. Looking is a
// system call too, so after a read that did not wait it begins only when the clock shows a delay.
void Files::visit(const int64_t* rows, int64_t count, const Visitor& visitor) const {
  bool looking = count > 2 && !warm_, waited = false;
  long faults = looking ? major_faults() : 0;
  int64_t next_look = 2, looking_from = 0, last_time = now();
  Used used(file_count_);
  for (int64_t done = 0; done < count;) {
    const int64_t group = std::min({kGroupRows, count - done, next_look - done});
    visit_group(rows + done, group, done, visitor, used);
    done += group;
    if (done < next_look || done == count) continue;
    next_look = looking_from + (done - looking_from) * 8;
    if (!looking) {
      const int64_t time = now();
      if (time - std::exchange(last_time, time) < kLeastDiskWait) continue;
      looking = true, faults = major_faults(), looking_from = done, next_look = done + 2;
    } else if (major_faults() != faults) {
      if (read_whole_.exchange(false)) advise_whole();
      else advise(rows + done, count - done);
      waited = true, next_look = count;
    }
  }
  if (looking && warm_ == waited) warm_ = !waited;
  if (count > 0) confirm_mapped(used);
}

size_t Files::try_direct(const Extent* extents, size_t count) const {
  const int64_t tried = direct_bytes_;
  const bool slow = tried >= kDirectTrialBytes && tried < kFastDiskBytesPerSecond * 1e-9 * direct_nanoseconds_;
  if (count < kFewestDirectRuns || slow) return 0;
  Reader reader(files_.get());
  const auto began = std::chrono::steady_clock::now();
  const size_t done = read_direct(extents, count, [&](int64_t file) { return reader.open_direct(file); });
  direct_nanoseconds_ += std::chrono::nanoseconds(std::chrono::steady_clock::now() - began).count();
  for (size_t i = 0; i < done; ++i) {
    direct_bytes_ += extents[i].bytes;
    if (i == 0 || extents[i].file != extents[i - 1].file) confirm_path(extents[i].file);
  }
  return done;
}

void Files::read_runs(const std::vector<Extent>& runs) const {
  Reader reader(files_.get());
  if (runs.size() == 1) {
    reader.read(runs[0]);
    return reader.confirm();
  }
  std::vector<Extent> waiting;
  size_t next = 0;
  // A miss may itself start a read into the cache, so looking stops once most have missed.
  for (bool can_tell = true; next < runs.size() && can_tell; ++next) {
    const Reader::Cached cached = reader.read_if_cached(runs[next]);
    can_tell = cached != Reader::kUnknown;
    if (cached != Reader::kYes) waiting.push_back(runs[next]);
    if (cached == Reader::kNo && waiting.size() >= 2 && waiting.size() * 2 > next + 1) {
      next += 1 + try_direct(runs.data() + next + 1, runs.size() - next - 1);
      break;
    }
  }
  waiting.insert(waiting.end(), runs.begin() + next, runs.end());
  for (const Extent& run : waiting) reader.advise(run);
  for (const Extent& run : waiting) reader.read(run);
  reader.confirm();
}

void Files::gather(const int64_t* rows, int64_t count, char* out) const {
  const size_t most_runs = stride_ == width_ ? std::min(count * width_ / kLongRunBytes, count / 2) : 0;
  std::vector<Extent> runs;
  for (int64_t done = 0; done < count && runs.size() <= most_runs;) {
    Run run = run_at(rows + done, count - done, 1);
    run.extent.to = out + done * width_;
    runs.push_back(run.extent);
    done += run.rows;
  }
  if (runs.size() <= most_runs) return read_runs(runs);
  visit(rows, count, [&](const char* const* records, int64_t group, int64_t done) {
    copy_rows(records, group, width_, out + done * width_, worth_streaming(count * width_));
  });
}

std::vector<int64_t> Files::touched() const {
  std::vector<int64_t> indices;
  for (int64_t i = 0; i < file_count_; ++i)
    if (files_[i].touched) indices.push_back(i);
  return indices;
}

void bind_files(nb::module_& module) {
  PyObject* fault_type = PyErr_NewException("stoker._kernels.FileFault", nullptr, nullptr);
  module.attr("FileFault") = nb::handle(fault_type);
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Fault& fault) {
          PyErr_SetObject(static_cast<PyObject*>(type), nb::make_tuple(fault.file, fault.error).ptr());
        }
      },
      fault_type);

  nb::class_<Files>(module, "Files")
      .def("__init__",
           [](Files* self, const std::vector<nb::bytes>& paths, Indices sizes, Indices offsets,
              Indices counts, int64_t stride, int64_t width, bool read_whole) {
             std::vector<std::string> names;
             for (const nb::bytes& path : paths) names.emplace_back(path.c_str(), path.size());
             new (self) Files(std::move(names), sizes, offsets, counts, stride, width, read_whole);
           })
      .def("gather",
           [](const Files& self, Indices rows, nb::handle out_array) {
             const Rows out(out_array, Rows::kWritable);
             require(out.count == length(rows) && out.width == self.width(), "out does not fit the rows");
             const NoGil released;
             self.gather(rows.data(), out.count, out.data);
           })
      .def("confirm", [](const Files& self, Indices rows) { self.confirm(rows.data(), length(rows)); })
      .def("expect", &Files::expect)
      .def("touched", &Files::touched);
}

}  // namespace stoker
