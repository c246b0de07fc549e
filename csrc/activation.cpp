// x [T, n], factor [T, n] -> f(scale * x) * factor, element by element.
#include "common/dual.h"
#include "common/elementary.h"
#include "common/team.h"

namespace dcn::DCN_ISA {
namespace {

enum { kX, kFactor };
// As in reference/activation.py.
enum Function { kLeaky, kGelu, kGeluTanh, kSilu, kTanh, kSigmoid, kSine, kExponential, kSoftplus, kMish };

template <class V>
struct Curve {
  V value, slope, curvature;
};

// z * sigmoid(u), given u and its two derivatives by z.
template <class V>
DCN_INLINE Curve<V> gated(V z, V u, V du, V ddu) {
  V open, shut;
  sigmoids(u, decay(-magnitude(u)), open, shut);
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
    sigmoids(z, exp_to_underflow(-magnitude(z)), a, b);
    return {a, a * b, a * b * (b - a)};
  } else if constexpr (kF == kExponential) {
    const V below = exp_minus_one(smaller(V{}, z)), slope = negative_slope * decay(smaller(V{}, z));
    return {z > 0 ? z : negative_slope * below, z > 0 ? splat<S>(1) : slope, z < 0 ? slope : V{}};
  } else if constexpr (kF == kSoftplus) {
    const V small = exp_to_underflow(-magnitude(z)), value = larger(V{}, z) + log_one_plus(small);
    sigmoids(z, small, a, b);
    return {z > 20 ? z : value, z > 20 ? splat<S>(1) : a, z > 20 ? V{} : a * b};  // as in torch
  } else if constexpr (kF == kMish) {
    // tanh(softplus(z)) is `rise / (rise + rest)`, with both scaled so that neither overflows.
    const V small = decay(-magnitude(z)), rise = z < 0 ? small * (small + 2) : 1 + 2 * small;
    const V rest = z < 0 ? splat<S>(2) : 2 * small * small, inverse = 1 / (rise + rest), gate = rise * inverse;
    sigmoids(z, small, a, b);
    const V first = rest * inverse * (1 + gate) * a;
    return {z * gate, gate + z * first, first * (2 + z * (b - 2 * gate * a))};
  } else {
    a = sinusoid<false>(z), b = sinusoid<true>(z);
    return {a, b, -a};
  }
}

template <class S, Function kF, Order kOrder, bool kHasFactor>
void sweep(const Call& call, Int t, Range range) {
  using V = Vec<S>;
  const S scale = call.option("scale"), negative_slope = call.option("negative_slope");
  const S *x = at<S>(call.inputs[kX], t), *factor = at<S>(call.inputs[kFactor], t), *grad = at<S>(call.grad, t);
  const S *t_x = at<S>(call.tangents[kX], t), *t_factor = at<S>(call.tangents[kFactor], t);
  S *output = at<S>(call.output, t), *dx = at<S>(call.input_grads[kX], t),
    *dfactor = at<S>(call.input_grads[kFactor], t);
  for (Int i = range.begin; i < range.end; i += kLanes<S>) {
    const Int n = range.end - i;
    const auto read = [&](const S* from) DCN_LAMBDA { return from ? load(from + i, n) : V{}; };
    const auto write = [&](S* to, V value) DCN_LAMBDA {
      if (to) store(to + i, value, n);
    };
    const auto f = evaluate<kF>(load(x + i, n) * scale, negative_slope);
    const V u = kHasFactor ? read(factor) : splat<S>(1);
    if constexpr (kOrder == kForward) write(output, f.value * u);
    if constexpr (kOrder == kBackward) {
      const V g = read(grad);
      write(dx, g * scale * f.slope * u);
      if constexpr (kHasFactor) write(dfactor, g * f.value);
    }
    if constexpr (kOrder == kDoubleBackward) {
      const V g = read(grad), t_z = read(t_x) * scale;
      V t_y = t_z * f.slope * u, t_slope = t_z * f.curvature * u;
      if constexpr (kHasFactor) {
        t_y += f.value * read(t_factor), t_slope += f.slope * read(t_factor);
        write(dfactor, g * t_z * f.slope);
      }
      write(output, t_y), write(dx, g * scale * t_slope);
    }
  }
}

template <class S, Function kF, bool kHasFactor>
void sweep_any_order(const Call& call, Int t, Range range) {
  if (call.order == kForward) sweep<S, kF, kForward, kHasFactor>(call, t, range);
  if (call.order == kBackward) sweep<S, kF, kBackward, kHasFactor>(call, t, range);
  if (call.order == kDoubleBackward) sweep<S, kF, kDoubleBackward, kHasFactor>(call, t, range);
}

template <class S, Function kF>
void run_function(const Call& call) {
  if (call.option("function") != kF) {
    if constexpr (kF != kMish) run_function<S, Function(kF + 1)>(call);
    return;
  }
  const Int tasks = call.inputs[0].size[0], size = call.inputs[0].size[1];
  parallel(call, 16.0 * tasks * vectors<S>(size), [&](const Team& team) {
    const Range mine = team.share(tasks * size);
    for (Int t = mine.begin / size; t * size < mine.end; ++t) {
      const Range range{most(mine.begin - t * size, 0), least(mine.end - t * size, size)};
      call.inputs[kFactor].data ? sweep_any_order<S, kF, true>(call, t, range)
                                : sweep_any_order<S, kF, false>(call, t, range);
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
