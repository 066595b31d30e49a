// Turning columns into records, whose fields lie together by row, and back.
#pragma once

#include <deque>

#include "copy.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace stoker {

// So many records are moved at a time: a line or more of each column, and few enough to stay in the CPU's cache.
constexpr int64_t kTileRows = 32;

// Columns of one length, as the fields of a record in their order.
class Fields {
 public:
  Fields(nb::list arrays, Rows::Access access, int64_t count) {
    for (nb::handle array : arrays) {
      const Rows& column = columns_.emplace_back(array, access);
      require(column.count == count, "the columns differ in length");
      width += column.width;
    }
  }

  // Copies between `count` records and the columns' rows from `first` on.
  template <bool kToColumns>
  void move(char* const* records, int64_t first, int64_t count) const {
    int64_t offset = 0;
    for (auto column = columns_.begin(); column != columns_.end();) {
      const int64_t size = column->width;
      int64_t fields = 1, done = 0;
#ifdef __x86_64__
      if ((size == 4 || size == 8) && is_square(column, 16 / size)) {
        fields = 16 / size;
        done = size == 4 ? move_squares<kToColumns, 4>(column, records, offset, first, count)
                         : move_squares<kToColumns, 2>(column, records, offset, first, count);
      }
#endif
      for (; fields--; ++column, offset += size) {
        const auto move_as = size == 1   ? move_field<kToColumns, 1>
                             : size == 2 ? move_field<kToColumns, 2>
                             : size == 4 ? move_field<kToColumns, 4>
                             : size == 8 ? move_field<kToColumns, 8>
                                         : move_field<kToColumns, 0>;
        if (done < count) move_as(*column, records + done, offset, first + done, count - done);
      }
    }
  }

  int64_t width = 0;

 private:
  using Column = std::deque<Rows>::const_iterator;

  // A `kSize` of 0 stands for any.
  template <bool kToColumns, int64_t kSize>
  static void move_field(const Rows& column, char* const* records, int64_t offset, int64_t first, int64_t count) {
    const int64_t size = kSize ? kSize : column.width, stride = column.stride;
    char* cell = column.data + first * stride;
    for (int64_t i = 0; i < count; ++i, cell += stride) {
      if (kToColumns) std::memcpy(cell, records[i] + offset, size);
      else std::memcpy(records[i] + offset, cell, size);
    }
  }

#ifdef __x86_64__
  bool is_square(Column column, int64_t side) const {
    const auto alike = [size = column->width](const Rows& other) { return other.width == size && other.stride == size; };
    return columns_.end() - column >= side && std::all_of(column, column + side, alike);
  }

  // Transposes `kSide` fields of `kSide` records at a time in registers, and returns how many records that covers.
  template <bool kToColumns, int kSide>
  static int64_t move_squares(Column column, char* const* records, int64_t offset, int64_t first, int64_t count) {
    char* cells[kSide];
    for (int k = 0; k < kSide; ++k) cells[k] = column[k].data + first * (16 / kSide);
    int64_t i = 0;
    for (; i + kSide <= count; i += kSide) {
      const auto in_column = [&](int k) { return reinterpret_cast<__m128i_u*>(cells[k] + i * (16 / kSide)); };
      const auto in_record = [&](int k) { return reinterpret_cast<__m128i_u*>(records[i + k] + offset); };
      __m128i in[kSide], out[kSide];
      for (int k = 0; k < kSide; ++k) in[k] = _mm_loadu_si128(kToColumns ? in_record(k) : in_column(k));
      if constexpr (kSide == 4) {
        const __m128i a = _mm_unpacklo_epi32(in[0], in[1]), b = _mm_unpacklo_epi32(in[2], in[3]);
        const __m128i c = _mm_unpackhi_epi32(in[0], in[1]), d = _mm_unpackhi_epi32(in[2], in[3]);
        out[0] = _mm_unpacklo_epi64(a, b), out[1] = _mm_unpackhi_epi64(a, b);
        out[2] = _mm_unpacklo_epi64(c, d), out[3] = _mm_unpackhi_epi64(c, d);
      } else {
        out[0] = _mm_unpacklo_epi64(in[0], in[1]), out[1] = _mm_unpackhi_epi64(in[0], in[1]);
      }
      for (int k = 0; k < kSide; ++k) _mm_storeu_si128(kToColumns ? in_column(k) : in_record(k), out[k]);
    }
    for (int k = 0; k < kSide; ++k) __builtin_prefetch(cells[k] + 2 * kTileRows * (16 / kSide), kToColumns);
    return i;
  }
#endif

  std::deque<Rows> columns_;
};

}  // namespace stoker
