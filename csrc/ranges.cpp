// Reading ranges of uneven size from one file.
#include <cerrno>

#include "common.h"

namespace stoker {
namespace {

bool read_fully(int descriptor, int64_t offset, int64_t size, char* out) {
  while (size > 0) {
    const ssize_t got = pread(descriptor, out, size, offset);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return false;
    offset += got, out += got, size -= got;
  }
  return true;
}

bool read_ranges(int descriptor, Indices offsets, Indices sizes, nb::handle array) {
  const Rows out(array, Rows::kWritable);
  const int64_t count = length(offsets), *starts = offsets.data(), *counts = sizes.data();
  require(length(sizes) == count, "offsets and sizes differ in length");
  int64_t left = out.count * out.width;
  for (int64_t i = 0; i < count; left -= counts[i++]) {
    require(counts[i] >= 0 && counts[i] <= left, "the ranges do not fit out");
    require(starts[i] >= 0 && starts[i] <= INT64_MAX - counts[i], "an offset is out of range");
  }
  require(left == 0, "the ranges do not fill out");
  const NoGil released;
  char* at = out.data;
  for (int64_t i = 0; i < count;) {
    const int64_t start = starts[i];
    int64_t size = counts[i];
    while (++i < count && starts[i] == start + size) size += counts[i];
    if (!read_fully(descriptor, start, size, at)) return false;
    at += size;
  }
  return true;
}

}  // namespace

void bind_ranges(nb::module_& module) {
  module.def("read_ranges", read_ranges, nb::arg("descriptor"), nb::arg("offsets"), nb::arg("sizes"),
             nb::arg("out"));
}

}  // namespace stoker
