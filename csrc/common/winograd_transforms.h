// The transforms of Winograd's F(4x4, 3x3). A filter and an output's gradient are polynomials, taken at the points 0,
// +-a, +-b and infinity. The first point serves only a tile's first output, and the last point only its last.
#pragma once

#include "simd.h"

namespace dcn::DCN_ISA::winograd {

// These points round several times less than the usual 1 and 2, and their powers are exact.
constexpr double a = 0.625, b = 1.5, aa = a * a, bb = b * b;
constexpr double kWeights[6] = {1 / (aa * bb),          0.5 / (aa * (aa - bb)), 0.5 / (aa * (aa - bb)),
                                0.5 / (bb * (bb - aa)), 0.5 / (bb * (bb - aa)), 1};

// The values at the six points of a polynomial with kTerms coefficients.
template <int kTerms>
struct Evaluate {
  static constexpr int kIn = kTerms, kOut = 6;

  template <class V, class S = Lane<V>>
  static DCN_INLINE void apply(const V (&c)[kIn], V (&out)[kOut]) {
    const V even_a = c[0] + S(aa) * c[2], even_b = c[0] + S(bb) * c[2];
    V odd_a = c[1], odd_b = c[1];
    if constexpr (kTerms == 4) odd_a += S(aa) * c[3], odd_b += S(bb) * c[3];
    out[0] = c[0], out[5] = c[kTerms - 1];
    out[1] = even_a + S(a) * odd_a, out[2] = even_a - S(a) * odd_a;
    out[3] = even_b + S(b) * odd_b, out[4] = even_b - S(b) * odd_b;
  }
};

// The adjoint of Evaluate.
template <int kTerms>
struct Gather {
  static constexpr int kIn = 6, kOut = kTerms;

  template <class V, class S = Lane<V>>
  static DCN_INLINE void apply(const V (&m)[kIn], V (&out)[kOut]) {
    const V even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    out[0] = m[0] + even_a + even_b;
    out[1] = S(a) * odd_a + S(b) * odd_b;
    out[2] = S(aa) * even_a + S(bb) * even_b;
    if constexpr (kTerms == 4) out[3] = S(aa * a) * odd_a + S(bb * b) * odd_b;
    out[kTerms - 1] += m[5];
  }
};

// The adjoint of Lagrange interpolation through the six points, but for the factors kWeights.
struct Source {
  static constexpr int kIn = 6, kOut = 6;

  template <class V, class S = Lane<V>>
  static DCN_INLINE void apply(const V (&d)[kIn], V (&out)[kOut]) {
    const V even_a = d[4] - S(bb) * d[2], odd_a = d[3] - S(bb) * d[1];
    const V even_b = d[4] - S(aa) * d[2], odd_b = d[3] - S(aa) * d[1];
    out[0] = d[4] - S(aa + bb) * d[2] + S(aa * bb) * d[0];
    out[1] = even_a + S(a) * odd_a, out[2] = even_a - S(a) * odd_a;
    out[3] = even_b + S(b) * odd_b, out[4] = even_b - S(b) * odd_b;
    out[5] = d[5] - S(aa + bb) * d[3] + S(aa * bb) * d[1];
  }
};

constexpr auto kAll = [](int) DCN_LAMBDA { return true; };

// Transforms n channels: down the columns of read(i, j, channel, lanes), then along the rows, for
// write(i, j, channel, lanes, value). A column that `reads` refuses is zero, and a row that `writes` refuses is left
// out.
template <class Transform, class Read, class Write, class Reads = decltype(kAll), class Writes = decltype(kAll)>
DCN_INLINE void both_axes(Int n, Read read, Write write, Reads reads = kAll, Writes writes = kAll) {
  using V = decltype(read(0, 0, 0, 0));
  using S = Lane<V>;
  constexpr Int kVectors = 256 / sizeof(V), kIn = Transform::kIn, kOut = Transform::kOut;
  V half[kVectors][kOut][kIn];
  for (Int begin = 0; begin < n; begin += kVectors * kLanes<S>) {
    const Int end = least(begin + kVectors * kLanes<S>, n);
#pragma GCC unroll 1
    for (int j = 0; j < kIn; ++j) {
      if (!reads(j)) {
        for (Int index = 0; index < vectors<S>(end - begin); ++index) DCN_UNROLL
        for (int i = 0; i < kOut; ++i) half[index][i][j] = V{};
        continue;
      }
      for_vectors<S>(begin, end, [&](Int index, Int c, Int lanes) DCN_LAMBDA {
        V in[kIn], out[kOut];
        DCN_UNROLL
        for (int i = 0; i < kIn; ++i) in[i] = read(i, j, c, lanes);
        Transform::apply(in, out);
        DCN_UNROLL
        for (int i = 0; i < kOut; ++i) half[index][i][j] = out[i];
      });
    }
#pragma GCC unroll 1
    for (int i = 0; i < kOut; ++i)
      if (writes(i))
        for_vectors<S>(begin, end, [&](Int index, Int c, Int lanes) DCN_LAMBDA {
          V out[kOut];
          Transform::apply(half[index][i], out);
          DCN_UNROLL
          for (int j = 0; j < kOut; ++j) write(i, j, c, lanes, out[j]);
        });
  }
}

}  // namespace dcn::DCN_ISA::winograd
