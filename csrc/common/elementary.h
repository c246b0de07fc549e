// Elementary functions of vectors. Float32 has polynomials; float64, which is for checking, calls the C library.
#pragma once

#include "simd.h"

namespace dcn::DCN_ISA {

// Not inlined, or GCC 12 crashes as it tries to vectorise the lanes again for AVX-512.
template <class V, class F>
__attribute__((noinline)) V each_lane(V x, F f) {
  for (int i = 0; i < kLanes<Lane<V>>; ++i) x[i] = f(x[i]);
  return x;
}

template <class V>
DCN_INLINE V magnitude(V x) {
  return larger(-x, x);
}

template <class V>
DCN_INLINE bool any_lane(Mask<V> mask) {
  return zero_lanes(mask ? V{} : splat<Lane<V>>(1));
}

// c[0] + c[1] * x + ... The higher terms go two at a time, which shortens the chain of dependent operations.
template <class V, int kTerms>
DCN_INLINE V polynomial(V x, const float (&c)[kTerms]) {
  V sum = splat(c[kTerms - 1]);
  int left = kTerms - 1;
  DCN_UNROLL
  for (; left > 3; left -= 2) sum = sum * (x * x) + (c[left - 1] * x + c[left - 2]);
  DCN_UNROLL
  for (; left > 0; --left) sum = sum * x + c[left - 1];
  return sum;
}

// e**x for x <= 0. It is exactly zero far below rounding error, so that its products are not denormal.
template <class V>
DCN_INLINE V decay(V x) {
  using S = Lane<V>;
  return x < S(sizeof(S) == 4 ? -50 : -200) ? V{} : exp2(x * S(kLog2E));
}

// e**x for x <= 0, down to where it underflows: for results whose logarithm a network may take.
template <class V>
DCN_INLINE V exp_to_underflow(V x) {
  using S = Lane<V>;
  const V root = exp2_in_range(larger(splat<S>(sizeof(S) == 4 ? -120 : -1000), x * S(kLog2E / 2)));
  return root * root;
}

// sigmoid(x), and 1 minus it without cancellation. `small` is e**-|x|.
template <class V>
DCN_INLINE void sigmoids(V x, V small, V& of_x, V& of_minus_x) {
  const V large = 1 / (1 + small);
  of_x = x < 0 ? small * large : large;
  of_minus_x = x < 0 ? large : small * large;
}

// e**x - 1 for x <= 0. The series of 2**r - 1 has no constant term, so nothing cancels.
template <class V>
DCN_INLINE V exp_minus_one(V x) {
  if constexpr (sizeof(Lane<V>) == 8) {
    return each_lane(x, [](double lane) { return __builtin_expm1(lane); });
  } else {
    constexpr float kSeries[] = {exp2_coefficient(1), exp2_coefficient(2), exp2_coefficient(3), exp2_coefficient(4),
                                 exp2_coefficient(5), exp2_coefficient(6), exp2_coefficient(7)};
    V r;
    const V power = whole_power(larger(splat(-40.f), x) * float(kLog2E), r);
    return (power - 1) + power * r * polynomial(r, kSeries);
  }
}

// log(1 + x) for x from 0 to 1, which is 2 atanh(x / (2 + x)).
template <class V>
DCN_INLINE V log_one_plus(V x) {
  if constexpr (sizeof(Lane<V>) == 8) {
    return each_lane(x, [](double lane) { return __builtin_log1p(lane); });
  } else {
    constexpr float kSeries[] = {2, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f, 2 / 11.f, 2 / 13.f};
    const V ratio = x / (2 + x);
    return ratio * polynomial(ratio * ratio, kSeries);
  }
}

template <class V>
DCN_INLINE V tanh(V x) {
  const Mask<V> sign = (Mask<V>)x & (Mask<V>)splat<Lane<V>>(-0.0);
  const V e = exp_minus_one(-2 * (V)((Mask<V>)x ^ sign));
  return (V)((Mask<V>)((0 - e) / (2 + e)) ^ sign);
}

// The standard normal's distribution function and its density.
template <class V>
DCN_INLINE void normal(V x, V& below, V& density) {
  using S = Lane<V>;
  const V bell = decay(x * x * S(-0.5));
  density = bell * S(0.39894228040143267794);
  if constexpr (sizeof(S) == 8) {
    below = each_lane(x, [](double lane) { return 0.5 * __builtin_erfc(lane * -0.70710678118654752440); });
  } else {
    // A least-squares fit in t of the tail over the bell, with a relative error of 2e-7 up to |x| = 10.
    constexpr float kTail[] = {0.111464841f,  0.115533498f, 0.0770954577f, 0.180884798f,
                               -0.147105853f, 0.301518801f, -0.168974589f, 0.0295829648f};
    const V t = 1 / (1 + 0.28f * magnitude(x)), tail = bell * t * polynomial(t, kTail);
    below = x < 0 ? tail : 1 - tail;
  }
}

// sin(x), or with `kCosine` cos(x).
template <bool kCosine, class V>
DCN_INLINE V sinusoid(V x) {
  if constexpr (sizeof(Lane<V>) == 4) {
    if (__builtin_expect(!any_lane<V>(magnitude(x) > 8000.f), 1)) {
      // x = r + n * pi, where n is whole for the sine and a half less for the cosine. The first two parts of pi are so
      // short that their products with n are exact.
      constexpr float kRound = 1.5f * (1 << 23), kInverse = 0.31830988618379067f;
      const V shifted = (kCosine ? x * kInverse + 0.5f : x * kInverse) + kRound;
      const V n = kCosine ? shifted - kRound - 0.5f : shifted - kRound;
      const V r = ((x - n * 3.140625f) - n * 9.67502593994140625e-4f) - n * 1.5099579909783764e-7f, square = r * r;
      // A least-squares fit of (sin(r) - r) / r**3, which gives exactly 1 at pi / 2. Near there it can round past 1.
      constexpr float kSeries[] = {-0.166666582f, 0.00833303854f, -0.000198075679f, 2.60123466e-06f};
      const V sine = smaller(splat(1.f), larger(splat(-1.f), r + r * square * polynomial(square, kSeries)));
      return (V)((Mask<V>)sine ^ ((Mask<V>)shifted << 31));
    }
  }
  return each_lane(x, [](double lane) { return kCosine ? __builtin_cos(lane) : __builtin_sin(lane); });
}

}  // namespace dcn::DCN_ISA
