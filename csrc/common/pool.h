// Activations and 2x2 pools, on vectors of channels.
#pragma once

#include "dual.h"
#include "elementary.h"

namespace dcn::DCN_ISA {

template <class N>
struct Activated {
  N output, slope;
};

template <class N>
DCN_INLINE Activated<N> activate(Activation activation, N z, Lane<decltype(value(z))> negative_slope = 0) {
  using V = decltype(value(z));
  using S = Lane<V>;
  const V zero{}, one = splat<S>(1), x = value(z);
  if (activation == kRelu) {
    const V slope = x > zero ? one : zero;
    return {chain(z, larger(zero, x), slope), chain(z, slope, zero)};
  }
  if (activation == kLeakyRelu) {
    const V slope = x > zero ? one : splat(negative_slope);
    return {z * slope, chain(z, slope, zero)};
  }
  if (activation == kElu) {
    const V slope = exp2(smaller(zero, x) * S(kLog2E));
    return {chain(z, x > zero ? x : slope - one, slope), chain(z, slope, x < zero ? slope : zero)};
  }
  if (activation == kSwish) {
    V open, shut;
    sigmoids(x, decay(-magnitude(x)), open, shut);
    const V slope = open + x * open * shut;
    return {chain(z, x * open, slope), chain(z, slope, open * shut * (2 + x * (shut - open)))};
  }
  return {z, chain(z, one, zero)};
}

// Each input's part in the pool's output. A tie for the maximum goes to the first, as in torch.
template <class N, class V>
DCN_INLINE void pool_shares(Pool pool, const Activated<N> (&inputs)[4], V (&shares)[4]) {
  if (pool == kMeanPool) {
    DCN_UNROLL
    for (V& share : shares) share = splat<Lane<V>>(0.25);
    return;
  }
  const V top = larger(larger(value(inputs[0].output), value(inputs[1].output)),
                       larger(value(inputs[2].output), value(inputs[3].output)));
  V left = splat<Lane<V>>(1);
  DCN_UNROLL
  for (int i = 0; i < 4; ++i) {
    shares[i] = value(inputs[i].output) == top ? left : V{};
    left -= shares[i];
  }
}

// A sum, even for the maximum, so that a NaN among the inputs is not lost. With `kUnbounded` an input may be
// infinite, which a share of zero would turn into NaN.
template <bool kUnbounded = false, class N, class V>
DCN_INLINE N pooled(const Activated<N> (&inputs)[4], const V (&shares)[4]) {
  const auto part = [&](int i) DCN_LAMBDA {
    const N product = inputs[i].output * shares[i];
    if constexpr (!kUnbounded) return product;
    const V y = value(inputs[i].output);
    return linear(product, [&](V each) DCN_LAMBDA { return (shares[i] == 0) & (y == y) ? V{} : each; });
  };
  return (part(0) + part(1)) + (part(2) + part(3));
}

// The windows of a height x width map, which cover all of it.
struct Windows {
  Int height, width, out_height, out_width;

  Windows(Pool pool, Int height, Int width)
      : height(height), width(width), out_height((height + (pool == kMaxPoolCeil)) / 2),
        out_width((width + (pool == kMaxPoolCeil)) / 2) {}

  Int lines() const { return (height + 1) / 2; }

  // Calls body(pixels, out) along one line of windows. `out` is the output pixel, or -1 if the pool drops the window.
  // At an odd edge a pixel appears twice; its share goes to the first, so store to the pixels in reverse.
  template <class F>
  DCN_INLINE void for_line(Int line, F body) const {
    const Int top = 2 * line * width, bottom = least(2 * line + 1, height - 1) * width;
    for (Int j = 0; 2 * j < width; ++j) {
      const Int left = 2 * j, right = least(left + 1, width - 1);
      const Int pixels[4] = {top + left, top + right, bottom + left, bottom + right};
      body(pixels, line < out_height && j < out_width ? line * out_width + j : -1);
    }
  }
};

}  // namespace dcn::DCN_ISA
