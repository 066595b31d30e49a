// torchvision's ColorJitter, on a row of pixels that has a plane for each channel.
#pragma once

#include <utility>
#include <vector>

#include "common.h"

namespace stoker::colours {

enum Kind { kBrightness, kContrast, kSaturation, kHue };
// A `Kind`, and its factor. That of the hue is a shift, in turns of the colour wheel.
using Change = std::pair<int, float>;
using Changes = std::vector<Change>;

// These take values, not references as those of std do, so that loops over them are vectorized.
STOKER_INLINE float least(float first, float second) { return first < second ? first : second; }
STOKER_INLINE float most(float first, float second) { return first > second ? first : second; }
STOKER_INLINE float grey(float red, float green, float blue) { return 0.299f * red + 0.587f * green + 0.114f * blue; }

// Moves a value towards `other`, or with a factor above 1 away from it.
STOKER_INLINE float blend(float value, float other, float factor) {
  return least(most(other + (value - other) * factor, 0), 255);
}

// The share of the chroma by which a channel is below the highest, at an angle in sixths of a turn.
STOKER_INLINE float lacking(float angle) {
  const float within = angle - 6 * static_cast<float>(static_cast<int32_t>(angle * (1.0f / 6)));
  return most(least(least(within, 4 - within), 1), 0);
}

STOKER_INLINE void turn_hue(float* __restrict red, float* __restrict green, float* __restrict blue, int64_t count,
                            float turns) {
  for (int64_t i = 0; i < count; ++i) {
    const float r = red[i], g = green[i], b = blue[i];
    const float top = most(r, most(g, b)), chroma = top - least(r, least(g, b));
    const float sixth = top == r ? 0 : top == g ? 2 : 4;
    const float rise = (top == r ? g : top == g ? b : r) - (top == r ? b : top == g ? r : g);
    // It is in sixths of a turn, with a whole turn added so that it is never negative.
    const float hue = sixth + rise / (chroma + 1e-20f) + 6 * (turns + 1);
    red[i] = top - chroma * lacking(hue + 5);
    green[i] = top - chroma * lacking(hue + 3);
    blue[i] = top - chroma * lacking(hue + 1);
  }
}

// Makes the changes in turn to three planes of `count` levels. The contrast is about `mean`, the image's mean grey.
STOKER_INLINE void change(float* __restrict planes, int64_t count, const Change* first, const Change* last,
                          float mean) {
  float *red = planes, *green = red + count, *blue = green + count;
  for (; first != last; ++first) {
    const float factor = first->second;
    if (first->first == kHue) {
      turn_hue(red, green, blue, count, factor);
    } else if (first->first == kSaturation) {
      for (int64_t i = 0; i < count; ++i) {
        const float level = grey(red[i], green[i], blue[i]);
        red[i] = blend(red[i], level, factor);
        green[i] = blend(green[i], level, factor);
        blue[i] = blend(blue[i], level, factor);
      }
    } else {
      const float level = first->first == kContrast ? mean : 0;
      for (int64_t i = 0; i < 3 * count; ++i) planes[i] = blend(planes[i], level, factor);
    }
  }
}

}  // namespace stoker::colours
