// Grouping sequences by their lengths.
#include <vector>

#include "common.h"

namespace stoker {
namespace {

// The rows that have room left, by how much. A bit for each amount says whether any row has it.
class Shelves {
 public:
  explicit Shelves(int64_t capacity) : top_(capacity + 1, -1), words_(capacity / 64 + 1) {}

  // Takes out a row with the least room that is at least `wanted`. Its number is -1 if there is none.
  std::pair<int64_t, int64_t> take(int64_t wanted) {
    size_t word = wanted / 64;
    uint64_t bits = words_[word] & (~uint64_t(0) << wanted % 64);
    while (!bits && ++word < words_.size()) bits = words_[word];
    if (!bits) return {-1, 0};
    const int64_t room = word * 64 + __builtin_ctzll(bits), row = top_[room];
    if ((top_[room] = below_[row]) < 0) words_[word] &= ~(uint64_t(1) << room % 64);
    return {row, room};
  }

  void put(int64_t row, int64_t room) {
    if (row == int64_t(below_.size())) below_.push_back(-1);
    below_[row] = top_[room];
    top_[room] = row;
    words_[room / 64] |= uint64_t(1) << room % 64;
  }

 private:
  std::vector<int64_t> top_, below_;
  std::vector<uint64_t> words_;
};

int64_t best_fit(Indices lengths, int64_t capacity, MutableIndices out) {
  require(length(out) == length(lengths), "out does not fit the lengths");
  require(0 < capacity && capacity <= 1 << 26, "the capacity is out of range");
  const NoGil released(length(lengths), 0);
  Shelves shelves(capacity);
  int64_t rows = 0;
  for (int64_t i = 0; i < length(lengths); ++i) {
    const int64_t size = lengths.data()[i];
    require(0 <= size && size <= capacity, "a length is out of range");
    auto [row, room] = shelves.take(size);
    if (row < 0) row = rows++, room = capacity;
    shelves.put(row, room - size);
    out.data()[i] = row;
  }
  return rows;
}

int64_t follow(Indices steps, MutableIndices out) {
  require(length(out) == length(steps), "out does not fit the steps");
  const NoGil released(length(steps), 0);
  int64_t count = 0;
  for (int64_t at = 0; at < length(steps);) {
    require(steps.data()[at] > 0, "a step must be positive");
    out.data()[count++] = at;
    at += std::min(steps.data()[at], length(steps));
  }
  return count;
}

STOKER_VECTORIZED void mark_segments(Indices sizes, Indices bounds, int64_t width, bool left, MutableIndices positions,
                                     MutableIndices segments) {
  const int64_t rows = length(bounds) - 1, cells = length(positions), *edges = bounds.data();
  require(rows >= 0 && width > 0 && cells / width == rows && cells % width == 0 && length(segments) == cells,
          "out does not fit the rows");
  const NoGil released(0, cells * 16);
  for (int64_t row = 0; row < rows; ++row) {
    require(0 <= edges[row] && edges[row] <= edges[row + 1] && edges[row + 1] <= length(sizes), "bounds must rise");
    int64_t padding = width;
    for (int64_t piece = edges[row]; piece < edges[row + 1]; padding -= sizes.data()[piece++])
      require(0 <= sizes.data()[piece] && sizes.data()[piece] <= padding, "the pieces do not fit their row");
    int64_t *position = positions.data() + row * width, *segment = segments.data() + row * width;
    std::fill_n(position + (left ? 0 : width - padding), padding, 0);
    std::fill_n(segment + (left ? 0 : width - padding), padding, 0);
    for (int64_t piece = edges[row], at = left ? padding : 0; piece < edges[row + 1]; ++piece) {
      const int64_t size = sizes.data()[piece], number = piece - edges[row] + 1;
      for (int64_t i = 0; i < size; ++i) position[at + i] = i, segment[at + i] = number;
      at += size;
    }
  }
}

}  // namespace

void bind_packing(nb::module_& module) {
  module.def("best_fit", best_fit, nb::arg("lengths"), nb::arg("capacity"), nb::arg("out").noconvert());
  module.def("mark_segments", mark_segments, nb::arg("sizes"), nb::arg("bounds"), nb::arg("width"), nb::arg("left"),
             nb::arg("positions").noconvert(), nb::arg("segments").noconvert());
  module.def("follow", follow, nb::arg("steps"), nb::arg("out").noconvert());
}

}  // namespace stoker
