// 3x3 convolutions of stride 1 by Winograd's F(4x4, 3x3): 36 multiplications for 16 outputs, where the direct sum has
// 144. Each of a tile's 36 points is one matrix product, over a chunk of tiles and a block of the filters.
#pragma once

#include "patches.h"

namespace dcn::DCN_ISA {

template <class S>
class Winograd {
 public:
  // Whether it applies, and saves more than its transforms cost.
  static bool pays(Int images, const Axis& y, const Axis& x, Int channels, Int outputs);

  // The filters are [9, outputs, channels]. For an input gradient, they are those of the convolution whose adjoint this
  // is: [9, channels, outputs], with the taps reversed.
  enum Use { kOutput, kInputGrad, kFilterGrad };

  Winograd(Int images, const Axis& y, const Axis& x, Int channels, Int outputs, Use use);

  // `start` is zero, the output or a bias by column.
  void forward(const S* source, const S* filters, S* output, Start<S> start, const Team& team);

  void input_grad(const S* grad, const S* filters, S* dx, const Team& team) { forward(grad, filters, dx, {}, team); }

  void filter_grad(const S* source, const S* grad, S* filters, const Team& team);

  // Whether members add up their parts, so that the size of the team affects the rounding.
  bool sums_over_team() const { return use_ == kFilterGrad && !shares_outputs(1); }

 private:
  struct Tile;
  struct Step;

  template <class F>
  void for_tiles(Range chunk, F body);
  template <class F>
  void for_steps(const S* source, const Team& team, F body);

  void transform_sources(const S* source, Range chunk);
  void transform_grads(const S* grad, const Step& step);
  void transform_filters(const S* filters, const Step& step);
  void gather_outputs(S* output, const Step& step, Start<S> start);
  void gather_filters(S* corner, Int tap_step, Int row_step, const Step& step) const;

  // How many of the chunk's tiles need a point.
  Int rows(Int point) const;
  Range under(Int first, Int height, Int line_size) const;
  bool shares_outputs(Int members) const;

  const Axis y_, x_;
  const Use use_;
  const Int channels_, outputs_, across_, per_image_, tiles_;
  const Int chunk_, width_, depth_;  // the tiles, outputs and channels of a step
  const Int source_point_, source_tile_, result_tile_, filter_point_;
  Scratch<S> sources_, results_;  // [tiles, 36, channels or outputs]
  Scratch<S> filters_;            // [36, channels, outputs], or their gradient [36, outputs, channels]
  Zeros<S> zeros_;                // a line outside the image
  Int counts_[3][3];              // `rows`, by the kinds of point
  struct {
    const S* corner;
    Int depth, width;
  } transformed_{};  // the block in `filters_`, which the next chunk or task may share
};

}  // namespace dcn::DCN_ISA
