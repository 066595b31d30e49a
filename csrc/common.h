// What every kernel shares: checked views of arrays, and letting go of the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>

// Builds a function once for each instruction set; the dynamic loader picks the one that fits the CPU.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define STOKER_VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define STOKER_VECTORIZED
#endif
#define STOKER_INLINE inline __attribute__((always_inline))

namespace stoker {

namespace nb = nanobind;

using Indices = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using MutableIndices = nb::ndarray<int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <class Array>
int64_t length(const Array& array) {
  return static_cast<int64_t>(array.shape(0));
}

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

[[noreturn]] inline void out_of_range(int64_t row, int64_t rows) {
  throw std::out_of_range("row " + std::to_string(row) + " is out of range for " + std::to_string(rows) +
                          " rows");
}

STOKER_INLINE int64_t checked(int64_t row, int64_t rows) {
  if (__builtin_expect(static_cast<uint64_t>(row) >= static_cast<uint64_t>(rows), 0)) out_of_range(row, rows);
  return row;
}

// A NumPy array of any plain dtype, seen as rows of bytes. Each row is contiguous.
class Rows {
 public:
  enum Access { kStrided, kContiguous, kWritable };

  Rows(nb::handle array, Access access) {
    require(!nb::cast<bool>(array.attr("dtype").attr("hasobject")), "kernels cannot copy Python objects");
    const int flags = access == kStrided ? PyBUF_STRIDES
                                         : PyBUF_C_CONTIGUOUS | (access == kWritable ? PyBUF_WRITABLE : 0);
    if (PyObject_GetBuffer(array.ptr(), &buffer_.view, flags) != 0) throw nb::python_error();
    const Py_buffer& view = buffer_.view;
    require(view.ndim >= 1, "an array of rows needs at least one axis");
    data = static_cast<char*>(view.buf);
    count = view.shape[0];
    width = view.itemsize;
    for (int axis = view.ndim - 1; axis > 0; --axis) {
      require(view.len == 0 || view.shape[axis] == 1 || view.strides[axis] == width,
              "each row must be contiguous");
      width *= view.shape[axis];
    }
    stride = access == kStrided ? view.strides[0] : width;
  }

  char* data;
  int64_t count, width, stride;

 private:
  struct Buffer {
    Py_buffer view{};
    Buffer() = default;
    Buffer(const Buffer&) = delete;
    ~Buffer() { PyBuffer_Release(&view); }
  } buffer_;
};

// Releases the GIL for a scope, unless the work is too small to repay the wait to get it back.
class NoGil {
 public:
  NoGil() : state_(PyEval_SaveThread()) {}
  NoGil(int64_t rows, int64_t bytes)
      : state_(rows >= kFewRows || bytes >= kFewBytes ? PyEval_SaveThread() : nullptr) {}
  NoGil(const NoGil&) = delete;

  ~NoGil() {
    if (!state_) return;
    // Python ends a daemon thread that gets to the GIL during shutdown. With glibc that unwinds, and would abort here.
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) sleep(60);
    }
  }

 private:
  static constexpr int64_t kFewRows = 2048, kFewBytes = 64 << 10;

  PyThreadState* state_;
};

void bind_boxes(nb::module_&);
void bind_files(nb::module_&);
void bind_filters(nb::module_&);
void bind_gather(nb::module_&);
void bind_packing(nb::module_&);
void bind_pad(nb::module_&);
void bind_parquet(nb::module_&);
void bind_permute(nb::module_&);
void bind_ranges(nb::module_&);
void bind_resample(nb::module_&);
void bind_spans(nb::module_&);
void bind_sparse(nb::module_&);
void bind_tfrecord(nb::module_&);
void bind_tokens(nb::module_&);
void bind_turns(nb::module_&);

}  // namespace stoker
