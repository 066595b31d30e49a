// Mapping positions through a table of spans: into a window, or out of one.
#include <optional>

#include "search.h"

namespace stoker {
namespace {

int64_t translate(Indices positions, Indices starts, Indices stops, Indices bases, MutableIndices out) {
  const int64_t total = length(positions), spans = length(starts);
  require(length(stops) == spans && length(bases) == spans, "starts, stops and bases differ in length");
  require(length(out) == total, "out does not fit the positions");
  if (spans == 0) {
    std::fill_n(out.data(), total, -1);
    return total;
  }
  const NoGil released(total / 2, 0);
  constexpr int64_t kGroup = 64;
  std::optional<Finder> find;
  int64_t found[kGroup], missed = 0, span = 0;
  for (int64_t done = 0; done < total; done += kGroup) {
    const int64_t count = std::min(kGroup, total - done);
    const int64_t* group = positions.data() + done;
    // Rising positions mostly stay in the span that the last group ended in.
    const int64_t low = starts.data()[span], high = stops.data()[span];
    if (std::all_of(group, group + count, [&](int64_t at) { return low <= at && at < high; })) {
      const uint64_t shift = uint64_t(bases.data()[span]) - uint64_t(low);
      for (int64_t i = 0; i < count; ++i) out.data()[done + i] = int64_t(uint64_t(group[i]) + shift);
      continue;
    }
    if (!find) find.emplace(starts.data(), spans, total - done);
    (*find)(group, count, found);
    span = found[count - 1];
    for (int64_t i = 0; i < count; ++i) {
      const int64_t position = group[i], start = starts.data()[found[i]];
      const bool inside = start <= position && position < stops.data()[found[i]];
      const uint64_t moved = uint64_t(bases.data()[found[i]]) + uint64_t(position) - uint64_t(start);
      out.data()[done + i] = inside ? int64_t(moved) : -1;
      missed += !inside;
    }
  }
  return missed;
}

}  // namespace

void bind_spans(nb::module_& module) {
  module.def("translate", translate, nb::arg("positions"), nb::arg("starts"), nb::arg("stops"),
             nb::arg("bases"), nb::arg("out").noconvert());
}

}  // namespace stoker
