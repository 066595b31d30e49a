// Reads that bypass the page cache, many in flight at once. Linux only.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace stoker {

struct Extent {
  int64_t file, offset, bytes;
  char* to;
};

// Reads as many of `extents` as it can, from the first on, and returns how many. `open_direct` gives a
// file's O_DIRECT descriptor, or -1. Nothing here is an error: the caller reads the rest the usual way.
size_t read_direct(const Extent* extents, size_t count, const std::function<int(int64_t)>& open_direct);

}  // namespace stoker
