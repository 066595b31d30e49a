// Bilinear resizing with antialiasing. The sums are integers, so every CPU gives the same pixels.
// Each row has its colours changed and is normalized as it is made, while it is still in the CPU's cache.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <cmath>
#include <vector>

#include "colours.h"
#include "common.h"

// GCC will not vectorize a choice between floats if it must keep their exceptions, which nothing here reads.
#if defined(__GNUC__) && !defined(__clang__)
#define STOKER_FLOATS STOKER_VECTORIZED __attribute__((optimize("no-trapping-math")))
#else
#define STOKER_FLOATS
#endif

namespace stoker {
namespace {

using Pixels = nb::ndarray<const uint8_t, nb::shape<-1, -1, 4>, nb::device::cpu>;
using Canvas = nb::ndarray<nb::shape<-1, -1, 3>, nb::device::cpu>;
using Channels = std::array<float, 3>;
using Pixel = int32_t __attribute__((vector_size(16)));

constexpr int kWeightBits = 14, kFractionBits = 8;

// Pixel i of the result is made from the `taps` that start at `firsts[i]`, which all lie in the image.
struct Axis {
  int64_t taps;
  std::vector<int64_t> firsts;
  std::vector<int16_t> weights;

  Axis(double start, double stop, int64_t count, int64_t extent) : firsts(count) {
    const double scale = (stop - start) / count, support = std::max(scale, 1.0);
    taps = std::min(static_cast<int64_t>(std::ceil(2 * support)), extent);
    weights.resize(count * taps);
    for (int64_t i = 0; i < count; ++i) {
      const double centre = start + (i + 0.5) * scale - 0.5;
      const int64_t first = static_cast<int64_t>(std::floor(centre - support)) + 1;
      firsts[i] = std::clamp<int64_t>(first, 0, extent - taps);
      const auto height = [&](int64_t tap) { return std::max(support - std::abs(firsts[i] + tap - centre), 0.0); };
      double total = 0, sum = 0;
      for (int64_t tap = 0; tap < taps; ++tap) total += height(tap);
      // Rounding the running sum keeps the total at exactly one.
      for (int64_t tap = 0, given = 0; tap < taps; ++tap) {
        sum += height(tap);
        given += weights[i * taps + tap] = static_cast<int64_t>(sum / total * (1 << kWeightBits) + 0.5) - given;
      }
    }
  }
};

STOKER_VECTORIZED void blend_rows(const uint8_t* __restrict rows, int64_t stride, int64_t count,
                                  const int16_t* weights, int64_t taps, int32_t* __restrict line) {
  std::fill_n(line, count, 0);
  for (int64_t tap = 0; tap < taps; tap += 2) {
    const bool pair = tap + 1 < taps;
    const uint8_t *upper = rows + tap * stride, *lower = upper + pair * stride;
    const int16_t above = weights[tap], below = pair ? weights[tap + 1] : 0;
    for (int64_t i = 0; i < count; ++i) line[i] += upper[i] * above + lower[i] * below;
  }
  for (int64_t i = 0; i < count; ++i) line[i] >>= kWeightBits - kFractionBits;
}

template <int kTaps>
STOKER_INLINE void blend_columns(const int32_t* line, const Axis& axis, uint8_t* out, int64_t step, int64_t channel) {
  constexpr int kBits = kWeightBits + kFractionBits;
  const int64_t taps = kTaps ? kTaps : axis.taps, origin = axis.firsts.front();
  const int16_t* weights = axis.weights.data();
  for (const int64_t first : axis.firsts) {
    Pixel sum = Pixel{} + (1 << (kBits - 1)), pixel;
    for (int64_t tap = 0; tap < taps; ++tap) {
      std::memcpy(&pixel, line + (first - origin + tap) * 4, sizeof pixel);
      sum += pixel * static_cast<int32_t>(*weights++);
    }
    sum >>= kBits;
    out[0] = sum[0], out[channel] = sum[1], out[2 * channel] = sum[2];
    out += step;
  }
}

STOKER_VECTORIZED void write_row(const int32_t* line, const Axis& axis, uint8_t* out, int64_t step, int64_t channel) {
  if (axis.taps == 2) return blend_columns<2>(line, axis, out, step, channel);
  if (axis.taps == 3) return blend_columns<3>(line, axis, out, step, channel);
  if (axis.taps == 4) return blend_columns<4>(line, axis, out, step, channel);
  blend_columns<0>(line, axis, out, step, channel);
}

// Makes the rows of a box of the pixels, at another size.
class Resizer {
 public:
  Resizer(const Pixels& pixels, Axis down, Axis across)
      : down_(std::move(down)),
        across_(std::move(across)),
        pixels_(pixels.data() + across_.firsts.front() * 4),
        stride_(pixels.stride(0)),
        line_((across_.firsts.back() + across_.taps - across_.firsts.front()) * 4) {}

  void write(int64_t row, uint8_t* out, int64_t step, int64_t channel) {
    blend_rows(pixels_ + down_.firsts[row] * stride_, stride_, line_.size(), &down_.weights[row * down_.taps],
               down_.taps, line_.data());
    write_row(line_.data(), across_, out, step, channel);
  }

 private:
  const Axis down_, across_;
  const uint8_t* pixels_;
  int64_t stride_;
  std::vector<int32_t> line_;
};

// `levels` are three planes of `count`. `work` has room for as many floats.
STOKER_FLOATS void recolour(uint8_t* __restrict levels, int64_t count, const colours::Change* first,
                            const colours::Change* last, float mean, float* __restrict work) {
  if (first == last) return;
  for (int64_t i = 0; i < 3 * count; ++i) work[i] = levels[i];
  colours::change(work, count, first, last, mean);
  for (int64_t i = 0; i < 3 * count; ++i) levels[i] = static_cast<int32_t>(work[i] + 0.5f);
}

STOKER_VECTORIZED double total_grey(const uint8_t* levels, int64_t count) {
  int64_t sums[3] = {};
  for (int64_t i = 0; i < count; ++i) {
    for (int channel = 0; channel < 3; ++channel) sums[channel] += levels[channel * count + i];
  }
  return colours::grey(sums[0], sums[1], sums[2]);
}

template <class Value>
STOKER_INLINE void store(const uint8_t* __restrict levels, int64_t count, Channels scale, Channels shift,
                         Value* __restrict out, int64_t step, int64_t plane) {
  const auto value = [&](int64_t i, int channel) -> Value {
    const uint8_t level = levels[channel * count + i];
    return std::is_same_v<Value, float> ? level * scale[channel] + shift[channel] : level;
  };
  if (step == 1) {
    for (int channel = 0; channel < 3; ++channel) {
      for (int64_t i = 0; i < count; ++i) out[channel * plane + i] = value(i, channel);
    }
  } else if (step == 3 && plane == 1) {
    for (int64_t i = 0; i < count; ++i) {
      out[3 * i] = value(i, 0), out[3 * i + 1] = value(i, 1), out[3 * i + 2] = value(i, 2);
    }
  } else {
    for (int64_t i = 0; i < count; ++i) {
      for (int channel = 0; channel < 3; ++channel) out[i * step + channel * plane] = value(i, channel);
    }
  }
}

STOKER_VECTORIZED void store_row(const uint8_t* levels, int64_t count, Channels scale, Channels shift, bool floats,
                                 void* out, int64_t start, int64_t step, int64_t plane) {
  if (floats) return store(levels, count, scale, shift, static_cast<float*>(out) + start, step, plane);
  store(levels, count, scale, shift, static_cast<uint8_t*>(out) + start, step, plane);
}

// The contrast depends on the whole image, so with it the rows wait as bytes until all have been made.
void write_changed(Resizer& resizer, const colours::Changes& changes, Channels scale, Channels shift, bool floats,
                   const Canvas& out) {
  const int64_t rows = length(out), count = out.shape(1);
  const colours::Change *first = changes.data(), *last = first + changes.size();
  const auto* contrast = std::find_if(first, last, [](auto change) { return change.first == colours::kContrast; });
  const int64_t band = contrast == last ? 1 : rows;
  // A mirrored row is reversed in the planes, so that it is stored forwards.
  const bool mirrored = out.stride(1) < 0;
  const int64_t left = mirrored ? count - 1 : 0;
  std::vector<uint8_t> planes(band * 3 * count);
  std::vector<float> work(3 * count);
  for (int64_t top = 0; top < rows; top += band) {
    double total = 0;
    for (int64_t row = 0; row < band; ++row) {
      uint8_t* levels = &planes[row * 3 * count];
      resizer.write(top + row, levels + left, mirrored ? -1 : 1, count);
      recolour(levels, count, first, contrast, 0, work.data());
      if (contrast != last) total += total_grey(levels, count);
    }
    for (int64_t row = 0; row < band; ++row) {
      uint8_t* levels = &planes[row * 3 * count];
      recolour(levels, count, contrast, last, total / (rows * count), work.data());
      store_row(levels, count, scale, shift, floats, out.data(), (top + row) * out.stride(0) + left * out.stride(1),
                std::abs(out.stride(1)), out.stride(2));
    }
  }
}

void resample(Pixels pixels, double top, double bottom, double left, double right, Canvas out,
              const colours::Changes& changes, Channels scale, Channels shift) {
  const int64_t height = length(pixels), width = static_cast<int64_t>(pixels.shape(1));
  require(0 <= top && top < bottom && bottom <= height && 0 <= left && left < right && right <= width,
          "the box must lie in the image");
  require((pixels.stride(1) == 4 || width == 1) && pixels.stride(2) == 1, "each row of pixels must be contiguous");
  const bool floats = out.dtype() == nb::dtype<float>();
  require(floats || out.dtype() == nb::dtype<uint8_t>(), "the result must be uint8 or float32");
  if (!out.size()) return;
  const NoGil released;
  Resizer resizer(pixels, Axis(top, bottom, length(out), height), Axis(left, right, out.shape(1), width));
  if (floats || !changes.empty()) return write_changed(resizer, changes, scale, shift, floats, out);
  for (int64_t row = 0; row < length(out); ++row) {
    resizer.write(row, static_cast<uint8_t*>(out.data()) + row * out.stride(0), out.stride(1), out.stride(2));
  }
}

template <class Number>
void pick(nb::ndarray<const Number, nb::ndim<2>, nb::device::cpu> numbers, Indices rows, Indices columns,
          nb::ndarray<int64_t, nb::ndim<2>, nb::device::cpu> out) {
  const int64_t count = length(columns), step = numbers.stride(1), *chosen = columns.data();
  require(length(out) == length(rows) && static_cast<int64_t>(out.shape(1)) == count, "out has the wrong shape");
  require(out.stride(1) == 1 || count <= 1, "each row of out must be contiguous");
  for (int64_t i = 0; i < length(rows); ++i) checked(rows(i), length(numbers));
  for (int64_t i = 0; i < count; ++i) checked(chosen[i], numbers.shape(1));
  const NoGil released;
  for (int64_t row = 0; row < length(rows); ++row) {
    const Number* from = numbers.data() + rows(row) * numbers.stride(0);
    int64_t* __restrict to = out.data() + row * out.stride(0);
    for (int64_t i = 0; i < count; ++i) to[i] = from[chosen[i] * step];
  }
}

}  // namespace

void bind_resample(nb::module_& module) {
  module.def("resample", resample, nb::arg("pixels").noconvert(), nb::arg("top"), nb::arg("bottom"), nb::arg("left"),
             nb::arg("right"), nb::arg("out").noconvert(), nb::arg("changes") = colours::Changes(),
             nb::arg("scale") = Channels{1, 1, 1}, nb::arg("shift") = Channels{});
  const auto bind_pick = [&](auto function) {
    module.def("pick", function, nb::arg("numbers").noconvert(), nb::arg("rows").noconvert(),
               nb::arg("columns").noconvert(), nb::arg("out").noconvert());
  };
  bind_pick(pick<uint8_t>), bind_pick(pick<uint16_t>), bind_pick(pick<int64_t>);
}

}  // namespace stoker
