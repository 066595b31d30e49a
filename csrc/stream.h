// Writing a large result from front to back.
#pragma once

#include "common.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace stoker {

// A result this large was made ahead of its use, in memory that is not in the cache. An ordinary store
// would first read each line from memory, which is slower and evicts the training loop's data.
inline bool worth_streaming([[maybe_unused]] int64_t bytes) {
#ifdef __SSE2__
  return bytes >= (1 << 20);
#else
  return false;
#endif
}

// Copies without bringing `to` into the cache. `fence` must follow before another thread reads it.
STOKER_INLINE void copy_past_cache(char* to, const char* from, int64_t bytes) {
  int64_t done = 0;
#ifdef __SSE2__
  done = std::min<int64_t>(-reinterpret_cast<uintptr_t>(to) % 64, bytes);
  if (done) std::memcpy(to, from, done);
  for (; done + 64 <= bytes; done += 64)
    for (int64_t part = done; part < done + 64; part += 16)
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + part),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + part)));
#endif
  if (done < bytes) std::memcpy(to + done, from + done, bytes - done);
}

inline void fence() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

// Both writers offer `room()` bytes at `at()`, of which `advance` keeps some. Neither has a destructor, so
// they can run under the bus guard; call `finish`.
class PlainWriter {
 public:
  explicit PlainWriter(char* to) : to_(to) {}
  char* at() { return to_; }
  int64_t room() const { return INT64_MAX; }
  void advance(int64_t bytes) { to_ += bytes; }
  void finish() {}

 private:
  char* to_;
};

// Collects whole lines in the L1 cache, and sends them straight to memory.
class StreamWriter {
 public:
  explicit StreamWriter(char* to)
      : first_(reinterpret_cast<uintptr_t>(to) % kLine), used_(first_), to_(to - first_) {}
  char* at() { return staged_ + used_; }
  int64_t room() const { return kBytes - used_; }

  STOKER_INLINE void advance(int64_t bytes) {
    if ((used_ += bytes) == kBytes) flush();
  }

  void finish() {
    flush();
    fence();
  }

 private:
  static constexpr int64_t kLine = 64, kBytes = 2048;

  STOKER_INLINE void flush() {
    copy_past_cache(to_ + first_, staged_ + first_, used_ - first_);
    to_ += used_;
    first_ = used_ = 0;
  }

  alignas(kLine) char staged_[kBytes];
  int64_t first_, used_;
  char* to_;
};

template <class Writer>
STOKER_INLINE void write(Writer& writer, const char* from, int64_t bytes) {
  while (bytes > 0) {
    const int64_t piece = std::min(bytes, writer.room());
    std::memcpy(writer.at(), from, piece);
    writer.advance(piece);
    from += piece, bytes -= piece;
  }
}

}  // namespace stoker
