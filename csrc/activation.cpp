// x [T, n] -> f(scale * x), element by element.
#include "common/dual.h"
#include "common/elementary.h"
#include "common/team.h"

namespace dcn::DCN_ISA {
namespace {

enum Function { kLeaky, kGelu, kGeluTanh, kSilu, kTanh, kSigmoid, kSine };  // as in ops/activation.py

template <class V>
struct Curve {
  V value, slope, curvature;
};

// z * sigmoid(u), given u and its two derivatives by z.
template <class V>
DCN_INLINE Curve<V> gated(V z, V u, V du, V ddu) {
  V open, shut;
  sigmoids(u, open, shut);
  const V first = open * shut * du, second = first * (shut - open) * du + open * shut * ddu;
  return {z * open, open + z * first, 2 * first + z * second};
}

template <Function kF, class V, class S = Lane<V>>
DCN_INLINE Curve<V> evaluate(V z, S negative_slope) {
  V a, b;
  if constexpr (kF == kLeaky) {
    a = z > 0 ? splat<S>(1) : splat(negative_slope);
    return {negative_slope == 0 ? larger(V{}, z) : z * a, a, V{}};
  } else if constexpr (kF == kGelu) {
    normal(z, a, b);
    return {z * a, a + z * b, 2 * b - z * (z * b)};
  } else if constexpr (kF == kGeluTanh) {
    constexpr S linear = 2 * 0.79788456080286535588, cubic = linear * 0.044715;
    return gated(z, z * (linear + cubic * z * z), linear + 3 * cubic * z * z, 6 * cubic * z);
  } else if constexpr (kF == kSilu) {
    return gated(z, z, splat<S>(1), V{});
  } else if constexpr (kF == kTanh) {
    a = tanh(z), b = 1 - a * a;
    return {a, b, -2 * a * b};
  } else if constexpr (kF == kSigmoid) {
    sigmoids(z, a, b);
    return {a, a * b, a * b * (b - a)};
  } else {
    sine_and_cosine(z, a, b);
    return {a, b, -a};
  }
}

template <class S, Function kF, Order kOrder>
void sweep(const Call& call, Int t, Int begin, Int end) {
  const S scale = call.option("scale"), negative_slope = call.option("negative_slope");
  const S *x = at<S>(call.inputs[0], t), *grad = at<S>(call.grad, t), *tangent = at<S>(call.tangents[0], t);
  S *output = at<S>(call.output, t), *dx = at<S>(call.input_grads[0], t);
  for (Int i = begin; i < end; i += kLanes<S>) {
    const Int n = end - i;
    const auto f = evaluate<kF>(load(x + i, n) * scale, negative_slope);
    if constexpr (kOrder == kForward) store(output + i, f.value, n);
    if constexpr (kOrder == kBackward) store(dx + i, load(grad + i, n) * scale * f.slope, n);
    if constexpr (kOrder == kDoubleBackward) {
      const Vec<S> dz = load(tangent + i, n) * scale;
      if (output) store(output + i, dz * f.slope, n);
      if (dx) store(dx + i, load(grad + i, n) * scale * dz * f.curvature, n);
    }
  }
}

template <class S, Function kF>
void run_function(const Call& call) {
  if (call.option("function") != kF) {
    if constexpr (kF != kSine) run_function<S, Function(kF + 1)>(call);
    return;
  }
  const Int tasks = call.inputs[0].size[0], size = call.inputs[0].size[1];
  parallel(call, 16.0 * tasks * vectors<S>(size), [&](const Team& team) {
    const Range mine = team.share(tasks * size);
    for (Int t = mine.begin / size; t * size < mine.end; ++t) {
      const Int begin = most(mine.begin - t * size, 0), end = least(mine.end - t * size, size);
      if (call.order == kForward) sweep<S, kF, kForward>(call, t, begin, end);
      if (call.order == kBackward) sweep<S, kF, kBackward>(call, t, begin, end);
      if (call.order == kDoubleBackward) sweep<S, kF, kDoubleBackward>(call, t, begin, end);
    }
  });
}

template <class S>
void run(const Call& call) {
  run_function<S, kLeaky>(call);
}

}  // namespace

DCN_OP(activation, run)

}  // namespace dcn::DCN_ISA
