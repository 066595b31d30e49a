// Writing a large result from front to back, past the cache.
#pragma once

#include "common.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace stoker {

constexpr int64_t kLine = 64;

// A result this large was made ahead of its use, in memory that is not in the cache. An ordinary store
// would first read each line from memory, which is slower and evicts the training loop's data.
inline bool worth_streaming([[maybe_unused]] int64_t bytes) {
#ifdef __SSE2__
  return bytes >= (1 << 20);
#else
  return false;
#endif
}

STOKER_INLINE int64_t bytes_to_line(const void* address) { return -reinterpret_cast<uintptr_t>(address) % kLine; }

// `to` starts a line. `fence` must follow before another thread reads it.
STOKER_INLINE void stream_line(void* to, const void* from) {
#ifdef __SSE2__
  for (int part = 0; part < 4; ++part)
    _mm_stream_si128(static_cast<__m128i*>(to) + part, _mm_loadu_si128(static_cast<const __m128i*>(from) + part));
#else
  std::memcpy(to, from, kLine);
#endif
}

inline void fence() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

// Both writers have `write`, `fill` and `finish`. Neither has a destructor, so they can run under the bus guard.
class PlainWriter {
 public:
  explicit PlainWriter(char* to) : to_(to) {}

  STOKER_INLINE void write(const char* from, int64_t bytes) {
    if (bytes < 32 || bytes > 1024) {
      std::memcpy(to_, from, bytes);
    } else {
      for (int64_t at = 0; at + 32 < bytes; at += 32) std::memcpy(to_ + at, from + at, 32);
      std::memcpy(to_ + bytes - 32, from + bytes - 32, 32);
    }
    to_ += bytes;
  }

  STOKER_INLINE void fill(char byte, int64_t bytes) {
    std::memset(to_, byte, bytes);
    to_ += bytes;
  }

  void finish() {}

 private:
  char* to_;
};

// Only whole lines can be streamed, so the parts of one are collected first.
class StreamWriter {
 public:
  explicit StreamWriter(char* to)
      : first_(reinterpret_cast<uintptr_t>(to) % kLine), used_(first_), line_(to - first_) {}

  STOKER_INLINE void write(const char* from, int64_t bytes) {
    if (used_) {
      const int64_t piece = std::min(bytes, kLine - used_);
      std::memcpy(staged_ + used_, from, piece);
      from += piece, bytes -= piece;
      if ((used_ += piece) < kLine) return;
      flush();
    }
    for (; bytes >= kLine; bytes -= kLine, from += kLine, line_ += kLine) stream_line(line_, from);
    if ((used_ = bytes)) std::memcpy(staged_, from, bytes);
  }

  STOKER_INLINE void fill(char byte, int64_t bytes) {
    std::memset(staged_ + used_, byte, kLine);
    if ((used_ += bytes) < kLine) return;
    bytes = used_ - kLine;
    flush();
    std::memset(staged_, byte, kLine);
    for (; bytes >= kLine; bytes -= kLine, line_ += kLine) stream_line(line_, staged_);
    used_ = bytes;
  }

  void finish() {
    std::memcpy(line_ + first_, staged_ + first_, used_ - first_);
    fence();
  }

 private:
  STOKER_INLINE void flush() {
    if (first_) std::memcpy(line_ + first_, staged_ + first_, kLine - first_);
    else stream_line(line_, staged_);
    line_ += kLine, first_ = 0;
  }

  alignas(kLine) char staged_[2 * kLine];
  int64_t first_, used_;  // the part of the current line that is staged
  char* line_;
};

}  // namespace stoker
