// Dividing a mix's turns between two halves of its parts.
#include <vector>

#include "common.h"

namespace stoker {
namespace {

int64_t split_turns(MutableIndices turns, MutableIndices places, int64_t share, int64_t whole) {
  const int64_t total = length(turns);
  require(length(places) == total, "turns and places differ in length");
  require(0 <= share && share <= whole && 0 < whole && whole <= (int64_t{1} << 31), "the share is out of range");
  const NoGil released(total / 2, 0);
  std::vector<int64_t> later(2 * total);
  int64_t *turn = turns.data(), *place = places.data(), *later_turn = later.data();
  int64_t* later_place = later_turn + total;
  // Before turn `next`, the first half has had `taken` turns and `rest` / `whole` of another.
  int64_t first = 0, second = 0, next = -1, taken = 0, rest = 0;
  for (int64_t i = 0; i < total; ++i) {
    const int64_t at = turn[i], where = place[i];
    require(0 <= at && at < INT64_MAX, "a turn is out of range");
    if (at != next) {
      const int64_t part = at % whole * share + whole / 2;
      taken = at / whole * share + part / whole, rest = part % whole;
    }
    const bool is_first = rest + share >= whole;
    turn[first] = taken, place[first] = where;
    later_turn[second] = at - taken, later_place[second] = where;
    first += is_first, second += !is_first, taken += is_first;
    rest += share - (is_first ? whole : 0), next = at + 1;
  }
  std::copy_n(later_turn, second, turn + first);
  std::copy_n(later_place, second, place + first);
  return first;
}

}  // namespace

void bind_turns(nb::module_& module) {
  module.def("split_turns", split_turns, nb::arg("turns").noconvert(), nb::arg("places").noconvert(),
             nb::arg("share"), nb::arg("whole"));
}

}  // namespace stoker
