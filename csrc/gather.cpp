// Row gather from arrays in memory, even, ragged and kept as records.
#include <vector>

#include "copy.h"
#include "records.h"
#include "stream.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace stoker {
namespace {

template <int64_t kWidth>
STOKER_INLINE void copy_narrow(const char* const* from, int64_t count, char* to) {
  constexpr int64_t kAhead = 32;
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count) __builtin_prefetch(from[i + kAhead]);
    std::memcpy(to + i * kWidth, from[i], kWidth);
  }
}

int64_t rows_ahead(int64_t width) { return width <= 256 ? 16 : width <= 512 ? 8 : 2; }

#ifdef __x86_64__
const bool has_avx = (__builtin_cpu_init(), __builtin_cpu_supports("avx"));

// For rows of whole lines. A line is fetched for each that is written, which keeps more in flight than bursts do.
__attribute__((target("avx"))) void stream_lines(const char* const* from, int64_t count, int64_t width, char* to) {
  const int64_t ahead = rows_ahead(width);
  for (int64_t i = 0; i < std::min(ahead, count); ++i) prefetch(from[i], width);
  for (int64_t i = 0; i < count; ++i, to += width) {
    const char *row = from[i], *next = from[std::min(i + ahead, count - 1)];
    for (int64_t at = 0; at < width; at += kLine) {
      __builtin_prefetch(next + at);
      for (const int64_t half : {at, at + kLine / 2})
        _mm256_stream_si256(reinterpret_cast<__m256i*>(to + half),
                            _mm256_loadu_si256(reinterpret_cast<const __m256i*>(row + half)));
    }
    __builtin_prefetch(next + width - 1);
  }
  fence();
}
#endif

template <class Writer>
STOKER_INLINE void copy_wide(const char* const* from, int64_t count, int64_t width, char* out) {
  Writer writer(out);
  const int64_t ahead = rows_ahead(width);
  for (int64_t i = 0; i < std::min(ahead, count); ++i) prefetch(from[i], width);
  for (int64_t i = 0; i < count; ++i) {
    if (i + ahead < count) prefetch(from[i + ahead], width);
    writer.write(from[i], width);
  }
  writer.finish();
}

void gather(nb::handle source_array, Indices rows, nb::handle out_array) {
  const Rows source(source_array, Rows::kStrided), out(out_array, Rows::kWritable);
  require(out.count == length(rows) && out.width == source.width, "out does not fit the rows");
  const NoGil released(out.count, out.count * out.width);
  const char* from[kGroupRows];
  for (int64_t done = 0; done < out.count; done += kGroupRows) {
    const int64_t count = std::min(kGroupRows, out.count - done);
    locate(source.data, source.count, source.stride, rows.data() + done, count, from);
    copy_rows(from, count, out.width, out.data + done * out.width, worth_streaming(out.count * out.width));
  }
}

void copy(nb::handle source_array, nb::handle out_array) {
  const Rows source(source_array, Rows::kContiguous), out(out_array, Rows::kWritable);
  require(out.count == source.count && out.width == source.width, "out does not fit the rows");
  const NoGil released(0, out.count * out.width);
  StreamWriter writer(out.data);
  writer.write(source.data, out.count * out.width);
  writer.finish();
}

void copy_each(nb::list source_arrays, nb::list out_arrays) {
  require(source_arrays.size() == out_arrays.size(), "there must be an out for each source");
  std::deque<Rows> sources, outs;
  int64_t bytes = 0;
  for (size_t i = 0; i < source_arrays.size(); ++i) {
    const Rows& source = sources.emplace_back(source_arrays[i], Rows::kContiguous);
    const Rows& out = outs.emplace_back(out_arrays[i], Rows::kWritable);
    require(out.count == source.count && out.width == source.width, "out does not fit the rows");
    bytes += out.count * out.width;
  }
  const NoGil released(0, bytes);
  for (size_t i = 0; i < outs.size(); ++i) std::copy_n(sources[i].data, outs[i].count * outs[i].width, outs[i].data);
}

void gather_ragged(nb::handle values_array, Indices starts, Indices offsets, nb::handle out_array) {
  const Rows values(values_array, Rows::kContiguous), out(out_array, Rows::kWritable);
  const int64_t count = length(starts), width = values.width;
  require(length(offsets) == count + 1 && out.width == width, "out does not fit the rows");
  const NoGil released(count, out.count * width);
  constexpr int64_t kAhead = 6;
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count) {
      const int64_t next = starts.data()[i + kAhead];
      if (next >= 0 && next < values.count) prefetch(values.data + next * width, 256);
    }
    const int64_t start = starts.data()[i], first = offsets.data()[i], last = offsets.data()[i + 1];
    require(0 <= first && first <= last && last <= out.count, "offsets must rise, and stay inside out");
    require(start >= 0 && start <= values.count - (last - first), "a row lies outside the values");
    std::memcpy(out.data + first * width, values.data + start * width, (last - first) * width);
  }
}

void interleave(nb::list columns, nb::handle out_array) {
  const Rows out(out_array, Rows::kWritable);
  const Fields fields(columns, Rows::kStrided, out.count);
  require(fields.width == out.width, "out does not fit the columns");
  const NoGil released(0, out.count * out.width);
  std::vector<char> tile(std::min(kTileRows, out.count) * out.width);
  char* records[kTileRows];
  for (int64_t i = 0; i < std::min(kTileRows, out.count); ++i) records[i] = tile.data() + i * out.width;
  const auto write_all = [&](auto writer) {
    for (int64_t done = 0; done < out.count; done += kTileRows) {
      const int64_t count = std::min(kTileRows, out.count - done);
      fields.move<false>(records, done, count);
      writer.write(tile.data(), count * out.width);
    }
    writer.finish();
  };
  if (!out.width) return;
  if (worth_streaming(out.count * out.width)) write_all(StreamWriter(out.data));
  else write_all(PlainWriter(out.data));
}

void gather_columns(nb::handle source_array, Indices rows, nb::list outs) {
  const Rows source(source_array, Rows::kContiguous);
  const int64_t total = length(rows);
  const Fields fields(outs, Rows::kWritable, total);
  require(fields.width == source.width, "the columns do not fit the records");
  const NoGil released(total, total * source.width);
  const char* from[2 * kTileRows];
  for (int64_t done = 0; done < total; done += kTileRows) {
    const int64_t known = std::min(2 * kTileRows, total - done);
    locate(source.data, source.count, source.stride, rows.data() + done, known, from);
    for (int64_t i = kTileRows; i < known; ++i) prefetch(from[i], source.width);
    fields.move<true>(const_cast<char* const*>(from), done, std::min(kTileRows, known));
  }
}

}  // namespace

STOKER_VECTORIZED void copy_rows(const char* const* from, int64_t count, int64_t width, char* to,
                                 bool stream) {
  switch (width) {
    case 0: return;
    case 1: return copy_narrow<1>(from, count, to);
    case 2: return copy_narrow<2>(from, count, to);
    case 4: return copy_narrow<4>(from, count, to);
    case 8: return copy_narrow<8>(from, count, to);
    case 16: return copy_narrow<16>(from, count, to);
  }
#ifdef __x86_64__
  if (stream && has_avx && width % kLine == 0 && width <= kPrefetchBytes && !bytes_to_line(to))
    return stream_lines(from, count, width, to);
#endif
  if (stream && width >= kLine) return copy_wide<StreamWriter>(from, count, width, to);
  copy_wide<PlainWriter>(from, count, width, to);
}

void bind_gather(nb::module_& module) {
  module.def("copy", copy);
  module.def("copy_each", copy_each);
  module.def("gather", gather);
  module.def("gather_columns", gather_columns);
  module.def("interleave", interleave);
  module.def("gather_ragged", gather_ragged);
}

}  // namespace stoker
