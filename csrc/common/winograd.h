// 3x3 convolutions of stride 1 by Winograd's F(4x4, 3x3): 36 multiplications for 16 outputs, where the direct sum has
// 144.
#pragma once

#include "patches.h"

namespace dcn::DCN_ISA {

// Brings memory into L2 a few cache lines at a time, while the products keep the processor busy.
struct Prefetch {
  std::uintptr_t address;
  Int lines;

  void advance() {
    for (Int i = 0; i < lines; ++i, address += 64) __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }
};

// Filters come as panels, `[9 * C, padded(width)]`. In `output` and `grad`, pixels are `pixel_step` apart.
template <class S>
class Winograd {
 public:
  // Whether it applies, and saves more than its transforms cost.
  static bool pays(Int images, const Axis& y, const Axis& x, Int channels, Int outputs);

  Winograd(Int images, const Axis& y, const Axis& x, Int channels, Int outputs);

  void set_filters(const S* panel, Int width);

  // Writes this member's share of the output. `start` is zero, the output or a bias by column.
  void convolve(const S* source, S* output, Int pixel_step, Int width, Start<S> start, const Team& team);

  // Sets `panel` to this member's part of the filters' gradient.
  void filter_grad(const S* source, const S* grad, Int pixel_step, Int width, S* panel, const Team& team);

 private:
  struct Tile {
    Int image, line, column;
  };

  template <class F>
  void for_chunks(const S* source, const Team& team, F body);
  template <class T>
  void locate_outputs(const Tile& tile, T* pixels, Int pixel_step, T* outside, T* (&into)[4][4]) const;
  Tile tile(Int index) const;
  // The lines of `images` under the chunk from tile `first` on, in 36 parts. Past the end lies the next task, as a
  // rule.
  Prefetch upcoming(const S* images, Int height, Int width, Int pixel_step, Int first) const;

  const Axis y_, x_;
  const Int channels_, source_step_, across_, per_image_, tiles_, widest_;
  const Int source_tile_, output_tile_, filter_plane_;
  Scratch<S> sources_, outputs_;  // [tiles, 36, channels]
  Scratch<S> filters_;            // [36, channels, width]
  Scratch<S> discard_;
  Zeros<S> zeros_;
};

}  // namespace dcn::DCN_ISA
