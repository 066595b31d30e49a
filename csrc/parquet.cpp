// Parquet's hybrid of run lengths and bit packing, for the levels and the dictionary codes of a page.
#include <nanobind/stl/optional.h>

#include "common.h"

namespace stoker {
namespace {

using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// `repeat(at, count, value)` gets each run of one value, and `single(at, value)` each packed one. False as soon as
// either is, or if the bytes hold fewer than `count` values.
template <class Repeat, class Single>
STOKER_INLINE bool each_run(const uint8_t* data, const uint8_t* end, int width, int64_t count, Repeat repeat,
                            Single single) {
  const uint64_t mask = (uint64_t{1} << width) - 1;
  for (int64_t at = 0; at < count;) {
    uint64_t header = 0;
    for (int shift = 0;; shift += 7) {
      if (data == end || shift > 28) return false;
      header |= uint64_t{*data & 0x7Fu} << shift;
      if (*data++ < 0x80) break;
    }
    const bool packed = header & 1;
    const int64_t run = std::min<int64_t>((header >> 1) * (packed ? 8 : 1), count - at);
    const int64_t bytes = ((packed ? run : 1) * width + 7) / 8;
    if (run == 0 || bytes > end - data) return false;
    if (packed) {
      const bool roomy = bytes + 8 <= end - data;
      for (int64_t i = 0, bit = 0; i < run; ++i, bit += width) {
        uint64_t word = 0;
        if (__builtin_expect(roomy, 1)) std::memcpy(&word, data + bit / 8, 8);
        else std::memcpy(&word, data + bit / 8, std::min<int64_t>(8, bytes - bit / 8));
        if (!single(at + i, (word >> bit % 8) & mask)) return false;
      }
    } else {
      uint64_t value = 0;
      std::memcpy(&value, data, bytes);
      if (!repeat(at, run, value)) return false;
    }
    data += bytes, at += run;
  }
  return true;
}

bool all_present(const Bytes& levels, int64_t count, uint32_t present) {
  return each_run(
      levels.data(), levels.data() + levels.size(), 32 - __builtin_clz(present), count,
      [&](int64_t, int64_t, uint64_t level) { return level == present; },
      [&](int64_t, uint64_t level) { return level == present; });
}

std::optional<int64_t> list_starts(Bytes repetition, Bytes definition, uint32_t present, MutableIndices out) {
  require(present > 0, "a list has a definition level");
  const NoGil released(length(out) / 16, 0);
  int64_t* const starts = out.data();
  int64_t found = 0;
  const auto repeat = [&](int64_t at, int64_t run, uint64_t level) {
    for (int64_t i = 0; i < run && level == 0; ++i) starts[found++] = at + i;
    return level <= 1;
  };
  const auto single = [&](int64_t at, uint64_t level) {
    starts[found] = at;
    found += level == 0;
    return true;
  };
  if (!all_present(definition, length(out), present)) return std::nullopt;
  if (!each_run(repetition.data(), repetition.data() + repetition.size(), 1, length(out), repeat, single))
    return std::nullopt;
  return found;
}

template <int64_t kWidth>
bool look_up_as(const Bytes& codes, const Rows& dictionary, const Rows& out) {
  const auto single = [entries = dictionary.data, size = uint64_t(dictionary.count), to = out.data](int64_t at,
                                                                                                    uint64_t code) {
    if (code >= size) return false;
    std::memcpy(to + at * kWidth, entries + code * kWidth, kWidth);
    return true;
  };
  const auto repeat = [&](int64_t at, int64_t run, uint64_t code) {
    for (int64_t i = 0; i < run; ++i)
      if (!single(at + i, code)) return false;
    return true;
  };
  return each_run(codes.data() + 1, codes.data() + codes.size(), codes.data()[0], out.count, repeat, single);
}

bool look_up(Bytes codes, nb::handle dictionary_array, nb::handle out_array) {
  const Rows dictionary(dictionary_array, Rows::kContiguous), out(out_array, Rows::kWritable);
  require(out.width == dictionary.width && (out.width == 4 || out.width == 8), "values have 4 or 8 bytes");
  if (codes.size() == 0 || codes.data()[0] > 32) return false;
  const NoGil released(0, out.count * out.width);
  return (out.width == 4 ? look_up_as<4> : look_up_as<8>)(codes, dictionary, out);
}

}  // namespace

void bind_parquet(nb::module_& module) {
  module.def("list_starts", list_starts, nb::arg("repetition"), nb::arg("definition"), nb::arg("present"),
             nb::arg("out").noconvert());
  module.def("look_up", look_up, nb::arg("codes"), nb::arg("dictionary"), nb::arg("out"));
}

}  // namespace stoker
