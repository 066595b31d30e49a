// Binary search for many values at once.
#pragma once

#include <vector>

#include "common.h"

namespace stoker {

// Moves each of `found` on, by less than `reach`, to the last edge that is at or below its value.
// The searches advance together and without branches, so their loads overlap.
inline void narrow(const int64_t* edges, int64_t reach, const int64_t* values, int64_t count, int64_t* found) {
  for (int64_t left = reach; left > 1; left -= left / 2) {
    const int64_t half = left / 2;
    for (int64_t i = 0; i < count; ++i) found[i] += half & -int64_t{edges[found[i] + half] <= values[i]};
  }
}

// For each value, the last of `edges` (sorted, at least one) that is at or below it, or 0 if none is.
inline void search(const int64_t* edges, int64_t edge_count, const int64_t* values, int64_t count,
                   int64_t* found) {
  std::fill_n(found, count, 0);
  narrow(edges, edge_count, values, count, found);
}

// The same search, from a table of where each of some equal stretches of values begins among the edges.
// Where they are evenly spread, one step is left. The table is as large as `searches` repay.
class Finder {
 public:
  Finder(const int64_t* edges, int64_t count, int64_t searches) : edges_(edges), low_(edges[0]), reach_(count) {
    if (searches < count || edges[count - 1] < low_) return;
    const uint64_t range = uint64_t(edges[count - 1]) - uint64_t(low_);
    while (shift_ < 63 && range >> shift_ >= uint64_t(std::min(searches / 2, 8 * count)) + 1) ++shift_;
    firsts_.resize((range >> shift_) + 1);
    reach_ = 1;
    for (int64_t stretch = 0, edge = 0; stretch < int64_t(firsts_.size()); ++stretch) {
      firsts_[stretch] = edge;
      while (edge + 1 < count && stretch_of(edges[edge + 1]) <= uint64_t(stretch)) ++edge;
      reach_ = std::max(reach_, edge - firsts_[stretch] + 1);
    }
    for (int64_t& first : firsts_) first = std::min(first, count - reach_);
  }

  void operator()(const int64_t* values, int64_t count, int64_t* found) const {
    const uint64_t last = firsts_.size() - 1;
    for (int64_t i = 0; i < count; ++i) found[i] = firsts_[std::min(stretch_of(values[i]), last)];
    narrow(edges_, reach_, values, count, found);
  }

 private:
  uint64_t stretch_of(int64_t value) const { return (uint64_t(std::max(value, low_)) - uint64_t(low_)) >> shift_; }

  const int64_t* edges_;
  int64_t low_, reach_;
  int shift_ = 0;
  std::vector<int64_t> firsts_{0};
};

}  // namespace stoker
