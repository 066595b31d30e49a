// Copying rows from scattered addresses, with the next ones already on their way from memory.
#pragma once

#include "common.h"

namespace stoker {

// Addresses are worked out, and checked, for this many rows at a time.
constexpr int64_t kGroupRows = 512;

// Past this the hardware prefetcher follows a row by itself.
constexpr int64_t kPrefetchBytes = 2048;

STOKER_INLINE void prefetch(const char* row, int64_t bytes) {
  bytes = std::min(bytes, kPrefetchBytes);
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(row + at);
  if (bytes > 8) __builtin_prefetch(row + bytes - 1);
}

// The addresses of some of the `total` rows that lie `stride` apart from `first`.
STOKER_INLINE void locate(const char* first, int64_t total, int64_t stride, const int64_t* rows, int64_t count,
                          const char** out) {
  for (int64_t i = 0; i < count; ++i) out[i] = first + checked(rows[i], total) * stride;
}

void copy_rows(const char* const* from, int64_t count, int64_t width, char* to, bool stream);

}  // namespace stoker
