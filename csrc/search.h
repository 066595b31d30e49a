// Binary search for many values at once.
#pragma once

#include "common.h"

namespace stoker {

// For each value, the last of `edges` (sorted, at least one) that is at or below it, or 0 if none is.
// The searches advance together and without branches, so their loads overlap.
inline void search(const int64_t* edges, int64_t edge_count, const int64_t* values, int64_t count,
                   int64_t* found) {
  std::fill_n(found, count, 0);
  for (int64_t left = edge_count; left > 1; left -= left / 2) {
    const int64_t half = left / 2;
    for (int64_t i = 0; i < count; ++i) found[i] += half & -int64_t{edges[found[i] + half] <= values[i]};
  }
}

}  // namespace stoker
