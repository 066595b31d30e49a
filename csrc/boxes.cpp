// Copying boxes between arrays of many axes, as patches are put together from tiles.
#include <vector>

#include "common.h"

namespace stoker {
namespace {

// A NumPy array of any plain dtype and any strides.
struct Strided {
  Strided(nb::handle array, int flags) {
    require(!nb::cast<bool>(array.attr("dtype").attr("hasobject")), "kernels cannot copy Python objects");
    if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES | flags) != 0) throw nb::python_error();
  }
  Strided(const Strided&) = delete;
  ~Strided() { PyBuffer_Release(&view); }

  // The address at which a box begins. The box takes one place along the first axis, and has `sizes` on the next.
  char* box(const int64_t* corner, const int64_t* sizes, int axes) const {
    char* at = static_cast<char*>(view.buf) + checked(corner[0], view.shape[0]) * view.strides[0];
    for (int axis = 1; axis <= axes; ++axis) {
      const int64_t size = sizes[axis - 1];
      require(size >= 0 && corner[axis] >= 0 && corner[axis] <= view.shape[axis] - size, "a box lies outside its array");
      at += corner[axis] * view.strides[axis];
    }
    return at;
  }

  Py_buffer view{};
};

struct Axis {
  int64_t size, from_stride, to_stride;
};

void copy_runs(const char* from, char* to, const Axis* axis, const Axis* end, int64_t run) {
  if (axis == end) {
    std::memcpy(to, from, run);
    return;
  }
  const auto [size, from_stride, to_stride] = *axis;
  for (int64_t i = 0; i < size; ++i, from += from_stride, to += to_stride) {
    if (axis + 1 == end) std::memcpy(to, from, run);
    else copy_runs(from, to, axis + 1, end, run);
  }
}

using Table = nb::ndarray<const int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void copy_boxes(nb::handle source_array, Table from, nb::handle out_array, Table to, Table sizes) {
  const Strided source(source_array, 0), out(out_array, PyBUF_WRITABLE);
  const int64_t count = length(sizes);
  const int axes = static_cast<int>(sizes.shape(1)), ndim = out.view.ndim;
  require(length(from) == count && length(to) == count && from.shape(1) == sizes.shape(1) + 1 &&
              to.shape(1) == from.shape(1),
          "each box needs two corners and a size");
  require(source.view.ndim == ndim && axes < ndim && source.view.itemsize == out.view.itemsize &&
              std::equal(out.view.shape + axes + 1, out.view.shape + ndim, source.view.shape + axes + 1),
          "out does not fit the boxes");
  const NoGil released(count, out.view.len);
  std::vector<Axis> loops(ndim - 1);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t* size = sizes.data() + i * axes;
    const char* source_at = source.box(from.data() + i * (axes + 1), size, axes);
    char* out_at = out.box(to.data() + i * (axes + 1), size, axes);
    for (int axis = 1; axis < ndim; ++axis)
      loops[axis - 1] = {axis <= axes ? size[axis - 1] : out.view.shape[axis], source.view.strides[axis],
                         out.view.strides[axis]};
    // The last axes are one run of bytes for as long as they are contiguous on both sides.
    int64_t run = out.view.itemsize, outer = ndim - 1;
    while (outer && loops[outer - 1].from_stride == run && loops[outer - 1].to_stride == run) run *= loops[--outer].size;
    copy_runs(source_at, out_at, loops.data(), loops.data() + outer, run);
  }
}

}  // namespace

void bind_boxes(nb::module_& module) { module.def("copy_boxes", copy_boxes); }

}  // namespace stoker
