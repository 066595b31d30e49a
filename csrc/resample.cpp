// Bilinear resizing with antialiasing. The sums are integers, so every CPU gives the same pixels.
#include <cmath>
#include <vector>

#include "common.h"

namespace stoker {
namespace {

using Pixels = nb::ndarray<const uint8_t, nb::shape<-1, -1, 4>, nb::c_contig, nb::device::cpu>;
using Canvas = nb::ndarray<uint8_t, nb::shape<-1, -1, 3>, nb::device::cpu>;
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

void resample(Pixels pixels, double top, double bottom, double left, double right, Canvas out) {
  const int64_t height = length(pixels), width = static_cast<int64_t>(pixels.shape(1));
  require(0 <= top && top < bottom && bottom <= height && 0 <= left && left < right && right <= width,
          "the box must lie in the image");
  if (!out.size()) return;
  const NoGil released;
  const Axis down(top, bottom, length(out), height), across(left, right, out.shape(1), width);
  const int64_t first = across.firsts.front(), count = (across.firsts.back() + across.taps - first) * 4;
  std::vector<int32_t> line(count);
  for (int64_t row = 0; row < length(out); ++row) {
    blend_rows(pixels.data() + (down.firsts[row] * width + first) * 4, width * 4, count,
               &down.weights[row * down.taps], down.taps, line.data());
    write_row(line.data(), across, out.data() + row * out.stride(0), out.stride(1), out.stride(2));
  }
}

}  // namespace

void bind_resample(nb::module_& module) {
  module.def("resample", resample, nb::arg("pixels").noconvert(), nb::arg("top"), nb::arg("bottom"), nb::arg("left"),
             nb::arg("right"), nb::arg("out").noconvert());
}

}  // namespace stoker
