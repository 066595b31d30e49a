#include "direct.h"

#ifdef __linux__

#include <linux/aio_abi.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>

namespace stoker {
namespace {

constexpr int64_t kAlignment = 4096, kBufferBytes = 6 << 20;
constexpr size_t kDepth = 128;

// Destroying a kernel context takes tens of milliseconds, so they are kept for the life of the process.
struct Queue {
  std::atomic<bool> busy{false};
  pid_t owner = 0, mapper = 0;  // a forked child inherits neither the context nor the buffer
  aio_context_t context = 0;
  char* buffer = nullptr;

  bool prepare() {
    if (owner == getpid()) return true;
    context = 0;
    if (mapper != getpid()) {
      void* made = mmap(nullptr, kBufferBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (made == MAP_FAILED) return false;
      madvise(made, kBufferBytes, MADV_HUGEPAGE);
      // Else a fork could leave a read in flight to fill the child's copy of a page.
      madvise(made, kBufferBytes, MADV_DONTFORK);
      buffer = static_cast<char*>(made);
      mapper = getpid();
    }
    if (syscall(SYS_io_setup, kDepth, &context) != 0) return false;
    owner = getpid();
    return true;
  }

  // One round of requests. Returns how many extents, from the first on, were read in full.
  size_t read(const Extent* extents, size_t count, const std::function<int(int64_t)>& open_direct) {
    iocb requests[kDepth] = {}, *pointers[kDepth];
    size_t planned = 0, submitted = 0;
    for (int64_t used = 0; planned < std::min(count, kDepth); ++planned) {
      const Extent& extent = extents[planned];
      const int64_t lead = extent.offset % kAlignment;
      const int64_t bytes = (lead + extent.bytes + kAlignment - 1) / kAlignment * kAlignment;
      if (used + bytes > kBufferBytes) break;
      iocb& request = *(pointers[planned] = &requests[planned]);
      request.aio_data = planned;
      request.aio_buf = reinterpret_cast<uintptr_t>(buffer + used);
      request.aio_nbytes = bytes;
      request.aio_offset = extent.offset - lead;
      used += bytes;
    }
    while (submitted < planned) {  // a file at a time, as its descriptor closes when the next opens
      const int descriptor = open_direct(extents[submitted].file);
      if (descriptor < 0) break;
      size_t last = submitted;
      for (; last < planned && extents[last].file == extents[submitted].file; ++last)
        requests[last].aio_fildes = descriptor;
      const long taken = syscall(SYS_io_submit, context, last - submitted, pointers + submitted);
      if (taken <= 0) break;
      submitted += taken;
    }
    size_t good = submitted;
    for (size_t left = submitted; left > 0;) {
      io_event events[kDepth];
      const long got = syscall(SYS_io_getevents, context, std::min<size_t>(left, 16), left, events, nullptr);
      if (got < 0 && errno == EINTR) continue;
      if (got < 0) {
        syscall(SYS_io_destroy, context);  // waits for what is in flight
        owner = 0;
        return 0;
      }
      for (long i = 0; i < got; ++i, --left) {
        const size_t index = events[i].data;
        const Extent& extent = extents[index];
        const int64_t lead = extent.offset % kAlignment;
        if (events[i].res < lead + extent.bytes) good = std::min(good, index);
        else std::memcpy(extent.to, reinterpret_cast<char*>(requests[index].aio_buf) + lead, extent.bytes);
      }
    }
    return good;
  }
};

Queue queues[16];

}  // namespace

size_t read_direct(const Extent* extents, size_t count, const std::function<int(int64_t)>& open_direct) {
  for (Queue& queue : queues) {
    if (queue.busy.exchange(true)) continue;
    size_t done = 0;
    while (done < count && queue.prepare()) {
      const size_t got = queue.read(extents + done, count - done, open_direct);
      if (got == 0) break;
      done += got;
    }
    queue.busy = false;
    return done;
  }
  return 0;
}

}  // namespace stoker

#else

size_t stoker::read_direct(const Extent*, size_t, const std::function<int(int64_t)>&) { return 0; }

#endif
