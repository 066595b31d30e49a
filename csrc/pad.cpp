// Ragged rows to rectangles, for several batches in one call.
#include <vector>

#include "copy.h"

namespace stoker {
namespace {

// Writes one item over and over.
class Filler {
 public:
  Filler(const char* item, int64_t width) : byte_(item[0]) {
    if (std::all_of(item, item + width, [&](char byte) { return byte == byte_; })) return;
    while (pattern_.size() < 4096) pattern_.insert(pattern_.end(), item, item + width);
  }

  void operator()(char* to, int64_t bytes) const {
    if (pattern_.empty()) {
      std::memset(to, byte_, bytes);
      return;
    }
    const int64_t step = pattern_.size();
    for (int64_t at = 0; at < bytes; at += step)
      std::memcpy(to + at, pattern_.data(), std::min(step, bytes - at));
  }

 private:
  char byte_;
  std::vector<char> pattern_;
};

void pad(nb::handle values_array, Indices starts, Indices lengths, Indices bounds, Indices widths,
         int64_t least_rows, nb::handle fill_array, bool left, nb::handle out_array) {
  const Rows values(values_array, Rows::kContiguous), fill(fill_array, Rows::kContiguous);
  const Rows out(out_array, Rows::kWritable);
  const int64_t rows = length(starts), item = values.width;
  require(length(lengths) == rows, "starts and lengths differ in length");
  require(length(bounds) == length(widths) + 1, "there must be one width a batch");
  require(fill.count == 1 && fill.width == item && out.width == item, "fill and out must match the values");
  if (item == 0) return;
  const Filler filler(fill.data, item);
  const NoGil released(rows, out.count * item);

  constexpr int64_t kAhead = 4;
  char* to = out.data;
  int64_t room = out.count;
  for (int64_t batch = 0; batch < length(widths); ++batch) {
    const int64_t first = bounds.data()[batch], last = bounds.data()[batch + 1], width = widths.data()[batch];
    require(0 <= first && first <= last && last <= rows, "bounds must rise, and stay inside the rows");
    const int64_t height = std::max(last - first, least_rows);
    require(width >= 0 && (width == 0 || height <= room / width), "out is too small");
    room -= height * width;
    for (int64_t row = first; row < last; ++row, to += width * item) {
      if (row + kAhead < rows) {
        const int64_t next = starts.data()[row + kAhead];
        if (next >= 0 && next < values.count) prefetch(values.data + next * item, 384);
      }
      const int64_t start = starts.data()[row], kept = std::min(lengths.data()[row], width);
      require(kept >= 0 && start >= 0 && start <= values.count - kept, "a row lies outside the values");
      const int64_t gap = (width - kept) * item;
      std::memcpy(left ? to + gap : to, values.data + start * item, kept * item);
      filler(left ? to : to + kept * item, gap);
    }
    const int64_t rest = (height - (last - first)) * width * item;
    filler(to, rest);
    to += rest;
  }
  require(room == 0, "out is too large");
}

}  // namespace

void bind_pad(nb::module_& module) { module.def("pad", pad); }

}  // namespace stoker
