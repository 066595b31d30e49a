// HDF5's shuffle and fletcher32 filters, for chunks that are decoded outside the library and its lock.
#include "common.h"

namespace stoker {
namespace {

using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using MutableBytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// Byte b of item i is `planes[b * stride + i]`.
template <int kWidth>
STOKER_INLINE void join_fixed(const uint8_t* __restrict planes, int64_t stride, int64_t items, uint8_t* __restrict out) {
  for (int64_t item = 0; item < items; ++item)
    for (int byte = 0; byte < kWidth; ++byte) out[item * kWidth + byte] = planes[byte * stride + item];
}

STOKER_VECTORIZED void join_planes(const uint8_t* planes, int64_t stride, int64_t items, int64_t width, uint8_t* out) {
  if (width == 2) return join_fixed<2>(planes, stride, items, out);
  if (width == 4) return join_fixed<4>(planes, stride, items, out);
  if (width == 8) return join_fixed<8>(planes, stride, items, out);
  // So few items stay in the cache while each plane is passed over.
  constexpr int64_t kTile = 128;
  for (int64_t done = 0; done < items; done += kTile)
    for (int64_t byte = 0, stop = std::min(done + kTile, items); byte < width; ++byte)
      for (int64_t item = done; item < stop; ++item) out[item * width + byte] = planes[byte * stride + item];
}

void unshuffle(Bytes source, int64_t width, int64_t start, MutableBytes out) {
  const int64_t size = length(source);
  require(width > 0, "an item needs at least one byte");
  require(start >= 0 && start <= size - length(out), "out does not fit the source");
  const NoGil released(0, length(out));
  // The bytes after the last whole item are stored as they are.
  const int64_t items = size / width, whole = items * width, stop = start + length(out);
  const uint8_t* from = source.data();
  const auto one_by_one = [&](int64_t first, int64_t last) {
    for (int64_t at = first; at < last; ++at)
      out.data()[at - start] = from[at < whole ? at % width * items + at / width : at];
  };
  const int64_t first = start / width + (start % width != 0), last = stop / width;
  if (first >= last) return one_by_one(start, stop);
  one_by_one(start, first * width);
  join_planes(from + first, items, last - first, width, out.data() + (first * width - start));
  one_by_one(last * width, stop);
}

constexpr uint64_t kModulus = 65535;

// With the words in rows, each column is summed by itself and weighted afterwards.
STOKER_VECTORIZED void add_words(const uint8_t* data, int64_t words, uint64_t& sum, uint64_t& sum_of_sums) {
  constexpr int64_t kColumns = 32, kMostRows = 256;
  while (const int64_t rows = std::min(words / kColumns, kMostRows)) {
    uint32_t sums[kColumns] = {}, earlier[kColumns] = {};
    for (int64_t row = 0; row < rows; ++row, data += 2 * kColumns)
      for (int column = 0; column < kColumns; ++column) {
        earlier[column] += sums[column];
        sums[column] += data[2 * column] << 8 | data[2 * column + 1];
      }
    sum_of_sums += sum * rows * kColumns;
    for (int column = 0; column < kColumns; ++column) {
      sum += sums[column];
      sum_of_sums += uint64_t{earlier[column]} * kColumns + uint64_t{sums[column]} * (kColumns - column);
    }
    sum %= kModulus, sum_of_sums %= kModulus, words -= rows * kColumns;
  }
  for (; words--; data += 2) sum_of_sums += sum += data[0] << 8 | data[1];
}

nb::tuple fletcher32(Bytes data) {
  const int64_t size = length(data);
  uint64_t sum = 0, sum_of_sums = 0;
  {
    const NoGil released(0, size / 4);
    add_words(data.data(), size / 2, sum, sum_of_sums);
    if (size % 2) sum_of_sums += sum += data.data()[size - 1] << 8;
  }
  return nb::make_tuple(sum % kModulus, sum_of_sums % kModulus);
}

}  // namespace

void bind_filters(nb::module_& module) {
  module.def("unshuffle", unshuffle, nb::arg("source"), nb::arg("width"), nb::arg("start"), nb::arg("out").noconvert());
  module.def("fletcher32", fletcher32, nb::arg("data"));
}

}  // namespace stoker
