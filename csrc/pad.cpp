// Ragged rows to rectangles, for several batches in one call.
#include <vector>

#include "copy.h"
#include "stream.h"

namespace stoker {
namespace {

// Writes one item over and over.
class Filler {
 public:
  Filler(const char* item, int64_t width) : byte_(item[0]) {
    if (std::all_of(item, item + width, [&](char byte) { return byte == byte_; })) return;
    while (pattern_.size() < 4096) pattern_.insert(pattern_.end(), item, item + width);
  }

  template <class Writer>
  STOKER_INLINE void operator()(Writer& writer, int64_t bytes) const {
    if (pattern_.empty()) return writer.fill(byte_, bytes);
    for (const int64_t step = pattern_.size(); bytes > 0; bytes -= step)
      writer.write(pattern_.data(), std::min(step, bytes));
  }

 private:
  char byte_;
  std::vector<char> pattern_;
};

struct Layout {
  Indices starts, lengths, bounds, widths;
  int64_t least_rows;
  bool left;
};

template <class Writer>
void lay_out(const Rows& values, const Layout& layout, const Filler& filler, const Rows& out) {
  constexpr int64_t kAhead = 4;
  const int64_t rows = length(layout.starts), item = values.width;
  const int64_t *starts = layout.starts.data(), *lengths = layout.lengths.data();
  Writer writer(out.data);
  int64_t room = out.count;
  for (int64_t batch = 0; batch < length(layout.widths); ++batch) {
    const int64_t first = layout.bounds.data()[batch], last = layout.bounds.data()[batch + 1];
    const int64_t width = layout.widths.data()[batch];
    require(0 <= first && first <= last && last <= rows, "bounds must rise, and stay inside the rows");
    const int64_t height = std::max(last - first, layout.least_rows);
    require(width >= 0 && (width == 0 || height <= room / width), "out is too small");
    room -= height * width;
    for (int64_t row = first; row < last; ++row) {
      if (row + kAhead < rows) {
        const int64_t next = starts[row + kAhead], size = std::clamp<int64_t>(lengths[row + kAhead], 0, 512);
        if (next >= 0 && next < values.count) prefetch(values.data + next * item, size * item);
      }
      const int64_t start = starts[row], kept = std::min(lengths[row], width);
      require(kept >= 0 && start >= 0 && start <= values.count - kept, "a row lies outside the values");
      if (layout.left) filler(writer, (width - kept) * item);
      writer.write(values.data + start * item, kept * item);
      if (!layout.left) filler(writer, (width - kept) * item);
    }
    filler(writer, (height - (last - first)) * width * item);
  }
  writer.finish();
  require(room == 0, "out is too large");
}

void pad(nb::handle values_array, Indices starts, Indices lengths, Indices bounds, Indices widths,
         int64_t least_rows, nb::handle fill_array, bool left, nb::handle out_array) {
  const Rows values(values_array, Rows::kContiguous), fill(fill_array, Rows::kContiguous);
  const Rows out(out_array, Rows::kWritable);
  const int64_t item = values.width;
  require(length(lengths) == length(starts), "starts and lengths differ in length");
  require(length(bounds) == length(widths) + 1, "there must be one width a batch");
  require(fill.count == 1 && fill.width == item && out.width == item, "fill and out must match the values");
  if (item == 0) return;
  const Filler filler(fill.data, item);
  const Layout layout{starts, lengths, bounds, widths, least_rows, left};
  const NoGil released(length(starts), out.count * item);
  (worth_streaming(out.count * item) ? lay_out<StreamWriter> : lay_out<PlainWriter>)(values, layout, filler, out);
}

}  // namespace

void bind_pad(nb::module_& module) { module.def("pad", pad); }

}  // namespace stoker
