// Sparse rows, whose entries are records of an int32 index and a value of any plain dtype.
#include <type_traits>
#include <vector>

#include "common.h"

namespace stoker {
namespace {

constexpr int64_t kIndexBytes = sizeof(int32_t);

STOKER_INLINE int32_t index_at(const char* entry) {
  int32_t index;
  std::memcpy(&index, entry, kIndexBytes);
  return index;
}

// Calls `loop` with the size of a value, as a constant where that is a usual one.
template <class Loop>
auto with_value_size(int64_t size, Loop loop) {
  switch (size) {
    case 1: return loop(std::integral_constant<int64_t, 1>());
    case 2: return loop(std::integral_constant<int64_t, 2>());
    case 4: return loop(std::integral_constant<int64_t, 4>());
    case 8: return loop(std::integral_constant<int64_t, 8>());
  }
  return loop(size);
}

// The number of entries in row `i`, once it is known that they lie among the `stored` ones.
int64_t entries_of(const Indices& starts, const Indices& offsets, int64_t i, int64_t stored) {
  const int64_t start = starts.data()[i], first = offsets.data()[i], last = offsets.data()[i + 1];
  require(0 <= first && first <= last, "offsets must rise");
  require(start >= 0 && start <= stored - (last - first), "a row lies outside the entries");
  return last - first;
}

// Writes a row's entries in the order of their indices, and says whether one of those repeats.
bool write_sorted(const int32_t* indices, const char* values, int64_t count, int64_t size, char* to) {
  std::vector<uint64_t> order(count);
  for (int64_t i = 0; i < count; ++i) order[i] = uint64_t{static_cast<uint32_t>(indices[i])} << 32 | i;
  std::sort(order.begin(), order.end());
  bool repeats = false;
  for (int64_t i = 0; i < count; ++i, to += kIndexBytes + size) {
    const int64_t from = order[i] & 0xFFFFFFFF;
    std::memcpy(to, indices + from, kIndexBytes);
    std::memcpy(to + kIndexBytes, values + from * size, size);
    repeats |= i && order[i] >> 32 == order[i - 1] >> 32;
  }
  return repeats;
}

bool join_sparse(nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu> index_array,
                 nb::handle value_array, Indices offsets, nb::handle out_array) {
  const Rows values(value_array, Rows::kContiguous), out(out_array, Rows::kWritable);
  require(out.count == length(index_array) && out.count == values.count && out.width == kIndexBytes + values.width,
          "out does not fit the entries");
  const NoGil released(0, out.count * out.width);
  return with_value_size(values.width, [&](auto size) {
    bool repeats = false;
    for (int64_t row = 0; row + 1 < length(offsets); ++row) {
      const int64_t count = entries_of(offsets, offsets, row, out.count), first = offsets.data()[row];
      const int32_t* __restrict indices = index_array.data() + first;
      const char* __restrict from = values.data + first * size;
      char* __restrict to = out.data + first * (kIndexBytes + size);
      int unsorted = 0;
      for (int64_t i = 1; i < count; ++i) unsorted |= indices[i] <= indices[i - 1];
      if (unsorted) {
        repeats |= write_sorted(indices, from, count, size, to);
        continue;
      }
      for (int64_t i = 0; i < count; ++i) {
        std::memcpy(to + i * (kIndexBytes + size), indices + i, kIndexBytes);
        std::memcpy(to + i * (kIndexBytes + size) + kIndexBytes, from + i * size, size);
      }
    }
    return repeats;
  });
}

void split_sparse(nb::handle entry_array, Indices starts, Indices offsets, nb::handle index_array,
                  nb::handle value_array) {
  const Rows entries(entry_array, Rows::kContiguous);
  const Rows indices(index_array, Rows::kWritable), values(value_array, Rows::kWritable);
  require(length(offsets) == length(starts) + 1 && indices.count == values.count && indices.width == kIndexBytes &&
              entries.width == kIndexBytes + values.width,
          "the indices and values do not fit the entries");
  const NoGil released(length(starts), values.count * entries.width);
  with_value_size(values.width, [&](auto size) {
    for (int64_t row = 0; row < length(starts); ++row) {
      const int64_t count = entries_of(starts, offsets, row, entries.count), first = offsets.data()[row];
      require(first <= values.count - count, "offsets must stay inside the values");
      const char* __restrict from = entries.data + starts.data()[row] * (kIndexBytes + size);
      char* __restrict to_indices = indices.data + first * kIndexBytes;
      char* __restrict to_values = values.data + first * size;
      for (int64_t i = 0; i < count; ++i) {
        std::memcpy(to_indices + i * kIndexBytes, from + i * (kIndexBytes + size), kIndexBytes);
        std::memcpy(to_values + i * size, from + i * (kIndexBytes + size) + kIndexBytes, size);
      }
    }
  });
}

void scatter_sparse(nb::handle entry_array, Indices starts, Indices offsets, nb::handle out_array) {
  const Rows entries(entry_array, Rows::kContiguous), out(out_array, Rows::kWritable);
  const int64_t value_size = entries.width - kIndexBytes;
  require(value_size > 0 && out.width % value_size == 0 && out.count == length(starts) &&
              length(offsets) == out.count + 1,
          "out does not fit the rows");
  const NoGil released(out.count, out.count * out.width);
  with_value_size(value_size, [&](auto size) {
    const int64_t columns = out.width / size;
    for (int64_t row = 0; row < out.count; ++row) {
      const int64_t count = entries_of(starts, offsets, row, entries.count);
      const char* from = entries.data + starts.data()[row] * entries.width;
      char* to = out.data + row * out.width;
      std::memset(to, 0, out.width);
      for (int64_t i = 0; i < count; ++i, from += kIndexBytes + size)
        std::memcpy(to + checked(index_at(from), columns) * size, from + kIndexBytes, size);
    }
  });
}

}  // namespace

void bind_sparse(nb::module_& module) {
  module.def("join_sparse", join_sparse);
  module.def("split_sparse", split_sparse);
  module.def("scatter_sparse", scatter_sparse);
}

}  // namespace stoker
