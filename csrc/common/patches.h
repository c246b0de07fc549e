// Images as a matrix with a row for each output pixel and a column for each (tap, channel), without building it.
#pragma once

#include "gemm.h"
#include "team.h"

namespace dcn::DCN_ISA {

// Along one axis: output j of `count` reads, through tap i of `taps`, the source at origin + j * step + i * gap.
// The source is zero outside [0, size).
struct Axis {
  Int size, count, step, origin, taps, gap;

  // Axis 0 (down) or 1 (across) of the call's window on its first input, [T, N, H, W, C].
  static Axis of(const Call& call, int axis) {
    const Int size = call.inputs[0].size[2 + axis];
    const Int kernel = call.option(axis ? "kernel_w" : "kernel_h"),
              stride = call.option(axis ? "stride_w" : "stride_h"),
              padding = call.option(axis ? "padding_w" : "padding_h"),
              dilation = call.option(axis ? "dilation_w" : "dilation_h");
    return {size, (size + 2 * padding - dilation * (kernel - 1) - 1) / stride + 1, stride, -padding, kernel, dilation};
  }

  // How much of the source `outputs` neighbouring outputs span.
  Int span(Int outputs) const { return (outputs - 1) * step + most(taps - 1, 0) * gap + 1; }

  // Whether it reads every source pixel once, in order.
  bool pointwise() const { return taps == 1 && step == 1 && origin == 0 && count == size; }
};

// Copies a chunk of images at a time, with its zero border, to memory that stays in cache. A chunk is several whole
// images or a band of one, so its output pixels are consecutive.
template <class S>
class Patches {
 public:
  struct Chunk {
    Int image, line, lines, pixels;  // `lines` is per image
  };

  // Chunks have up to about `pixels` output pixels. A band's lines are a multiple of `together`.
  Patches(Int images, Axis y, Axis x, Int channels, Int pixels, Int together = 1)
      : images_(images), y_(y), x_(x), channels_(channels),
        lines_(least(y.count, ceil_div(even_part(y.count, pixels / x.count), together) * together)),
        group_(lines_ < y.count ? 1 : even_part(images, pixels / (y.count * x.count))),
        line_size_(x.span(x.count) * channels), image_size_(y.span(lines_) * line_size_), copy_(group_ * image_size_),
        pixel_offsets_(max_pixels()), tap_offsets_(depth()) {
    Int* offset = pixel_offsets_;
    for (Int n = 0; n < group_; ++n)
      for (Int i = 0; i < lines_; ++i)
        for (Int j = 0; j < x.count; ++j) *offset++ = n * image_size_ + i * y.step * line_size_ + j * x.step * channels;
    offset = tap_offsets_;
    for (Int i = 0; i < y.taps; ++i)
      for (Int j = 0; j < x.taps; ++j)
        for (Int c = 0; c < channels; ++c) *offset++ = i * y.gap * line_size_ + j * x.gap * channels + c;
  }

  Int depth() const { return y_.taps * x_.taps * channels_; }
  Int max_pixels() const { return group_ * lines_ * x_.count; }
  Int first_pixel(const Chunk& chunk) const { return (chunk.image * y_.count + chunk.line) * x_.count; }

  // Element (pixel, k) of the current chunk's matrix is data()[pixel_offsets()[pixel] + tap_offsets()[k]].
  const S* data() const { return copy_; }
  Offsets pixel_offsets() const { return pixel_offsets_.data(); }
  Offsets tap_offsets() const { return tap_offsets_.data(); }

  // Calls body(chunk) for this member's share of the chunks of `source`, each while it is current.
  template <class F>
  void for_chunks(const S* source, const Team& team, F body) {
    const Int bands = ceil_div(y_.count, lines_);
    const Range mine = team.share(ceil_div(images_, group_) * bands);
    for (Int index = mine.begin; index < mine.end; ++index) {
      const Int image = index / bands * group_, line = index % bands * lines_;
      const Int images = least(group_, images_ - image), lines = least(lines_, y_.count - line);
      for (Int n = 0; n < images; ++n)
        copy_band(source + (image + n) * y_.size * x_.size * channels_, line, lines, copy_ + n * image_size_);
      body(Chunk{image, line, lines, images * lines * x_.count});
    }
  }

 private:
  // The size of the fewest equal parts of n that are no larger than `limit`.
  static Int even_part(Int n, Int limit) { return ceil_div(n, ceil_div(n, most(limit, 1))); }

  // The border at the sides is never written, so it stays zero.
  void copy_band(const S* image, Int line, Int lines, S* to) const {
    const Int left = most(x_.origin, 0), right = least(x_.origin + x_.span(x_.count), x_.size);
    if (left >= right) return;
    to += (left - x_.origin) * channels_;
    for (Int i = y_.origin + line * y_.step, end = i + y_.span(lines); i < end; ++i, to += line_size_) {
      if (i < 0 || i >= y_.size) clear(to, (right - left) * channels_);
      else copy(image + (i * x_.size + left) * channels_, to, (right - left) * channels_);
    }
  }

  Int images_;
  Axis y_, x_;
  Int channels_, lines_, group_, line_size_, image_size_;
  Zeros<S> copy_;
  Scratch<Int> pixel_offsets_, tap_offsets_;
};

// Filters are worked on this many output channels at a time, as a `[taps * C, kPanel]` matrix that stays in cache.
constexpr Int kPanel = 64;

// From filters [taps, O, C] to the panel of `width` outputs from `first` on.
template <class S>
void pack_panel(const S* filters, Int taps, Int outputs, Int channels, Int first, Int width, S* panel) {
  const Int step = padded<S>(width);
  for (Int tap = 0; tap < taps; ++tap)
    transpose(filters + (tap * outputs + first) * channels, channels, panel + tap * channels * step, step, width,
              channels, true);
}

// The reverse, for this member's share of the taps.
template <class S>
void unpack_panel(const S* panel, Int taps, Int outputs, Int channels, Int first, Int width, S* filters,
                  const Team& team) {
  const Int step = padded<S>(width);
  const Range mine = team.share(taps);
  for (Int tap = mine.begin; tap < mine.end; ++tap)
    transpose(panel + tap * channels * step, step, filters + (tap * outputs + first) * channels, channels, channels,
              width);
}

}  // namespace dcn::DCN_ISA
