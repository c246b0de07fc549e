// The walk over a layer's input that routing makes.
#pragma once

#include "common/patches.h"

namespace dcn::DCN_ISA {

constexpr Int kBlockPixels = 256;  // summed in registers before they join the total

// Which of one task's pixels each kernel position sees. Work is divided by input lines, so threads never share a pixel.
class Taps {
 public:
  explicit Taps(const Call& call)
      : y(Axis::of(call, 0)), x(Axis::of(call, 1)), pointwise(y.pointwise() && x.pointwise()),
        lines(call.inputs[0].size[1] * y.size * (pointwise ? x.size : 1)), width(pointwise ? 1 : x.size),
        block(ceil_div(kBlockPixels, width)), seen(y.taps * y.size), columns(x.taps) {
    for (Int tap = 0; tap < y.taps; ++tap)
      for (Int j = 0; j < y.count; ++j)
        if (const Int line = y.origin + j * y.step + tap * y.gap; line >= 0 && line < y.size)
          seen[tap * y.size + line] = true;
    for (Int tap = 0; tap < x.taps; ++tap) {
      const Int origin = x.origin + tap * x.gap, first = ceil_div(most(-origin, 0), x.step);
      columns[tap] = {origin + first * x.step, least(x.count, ceil_div(most(x.size - origin, 0), x.step)) - first};
    }
  }

  // Calls body(first pixel, count) for the runs of pixels, `x.step` apart, that position p sees in some lines.
  template <class F>
  DCN_INLINE void for_runs(Int p, Range part, F body) const {
    const bool* visible = seen + p / x.taps * y.size;
    const Run run = pointwise ? Run{0, part.size()} : columns[p % x.taps];
    for (Int line = part.begin, row = line % y.size; line < (pointwise ? part.begin + 1 : part.end); ++line) {
      if (visible[row]) body(line * width + run.first, run.count);
      if (++row == y.size) row = 0;
    }
  }

  const Axis y, x;
  const bool pointwise;  // then every pixel is a line, and a block of them is one run
  const Int lines, width, block;

 private:
  struct Run {
    Int first, count;
  };
  Zeros<bool> seen;
  Scratch<Run> columns;
};

}  // namespace dcn::DCN_ISA
