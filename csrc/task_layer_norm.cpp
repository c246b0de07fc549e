// x [T, N, D], weight and bias [T, D] -> each row standardised, scaled and shifted. RMS norm leaves the mean in.
#include "common/dual.h"
#include "common/team.h"

namespace dcn::DCN_ISA {
namespace {

enum { kX, kWeight, kBias };

constexpr Int kBlockRows = 64, kBlockStrips = 256;  // summed apart before they join the total

// The sum of the lanes of term(i) for i below `strips`. A group norm's rows have millions of elements.
template <class F>
DCN_INLINE auto sum_row(Int strips, F term) {
  decltype(term(0)) sum{};
  for (Int first = 0; first < strips; first += kBlockStrips) {
    decltype(sum) part{};
    for (Int i = first, end = least(first + kBlockStrips, strips); i < end; ++i) part += term(i);
    sum += part;
  }
  return total(sum);
}

template <class S, bool kDual>
void run(const Call& call) {
  using V = Vec<S>;
  using N = Number<V, kDual>;
  constexpr Int lanes = kLanes<S>;
  const Int tasks = call.inputs[kX].size[0], rows = call.inputs[kX].size[1], D = call.inputs[kX].size[2];
  const Int strips = vectors<S>(D);
  const S share = S(1) / D, eps = call.option("eps"), mean_share = call.option("centred") ? share : 0;
  parallel(call, 12.0 * tasks * rows * strips, [&](const Team& all) {
    const Scratch<N> standard(strips), gain(strips);
    const Scratch<V> sums(2 * strips);  // the gradients of the weight, then of the bias
    const Zeros<V> block(2 * strips);
    all.for_tasks(tasks, [&](Int t, const Team& team) {
      const Input<S, kDual> weight(call, kWeight, t), bias(call, kBias, t);
      S *dweight = at<S>(call.input_grads[kWeight], t), *dbias = at<S>(call.input_grads[kBias], t);
      for (Int i = 0; i < strips; ++i) gain[i] = weight.values ? weight(i * lanes, D - i * lanes) : N{} + S(1);
      sums.zero();
      const Range mine = team.share(rows);
      for (Int row = mine.begin; row < mine.end; ++row) {
        const Input<S, kDual> x(call, kX, t, row * D);
        const auto sum = sum_row(strips, [&](Int i) DCN_LAMBDA { return standard[i] = x(i * lanes, D - i * lanes); });
        const auto mean = sum * mean_share;
        const auto squares = sum_row(strips, [&](Int i) DCN_LAMBDA {
          standard[i] = linear(standard[i] - mean, [&](V part) DCN_LAMBDA { return keep_first(part, D - i * lanes); });
          return standard[i] * standard[i];
        });
        const auto inverse = cast<S>(reciprocal(square_root(cast<double>(squares * share + eps))));
        for (Int i = 0; i < strips; ++i) standard[i] = standard[i] * inverse;

        if (S* output = at<S>(call.output, t, row * D))
          for (Int i = 0, c = 0; i < strips; ++i, c += lanes)
            store(output + c, result(standard[i] * gain[i] + (bias.values ? bias(c, D - c) : N{})), D - c);
        const S* grad = at<S>(call.grad, t, row * D);
        if (!grad) continue;
        const auto incoming = [&](Int i) DCN_LAMBDA { return load(grad + i * lanes, D - i * lanes); };
        if (S* dx = at<S>(call.input_grads[kX], t, row * D)) {
          const auto offset = sum_row(strips, [&](Int i) DCN_LAMBDA { return gain[i] * incoming(i); }) * mean_share;
          const auto slope =
              sum_row(strips, [&](Int i) DCN_LAMBDA { return gain[i] * incoming(i) * standard[i]; }) * share;
          for (Int i = 0, c = 0; i < strips; ++i, c += lanes)
            store(dx + c, result((gain[i] * incoming(i) - offset - standard[i] * slope) * inverse), D - c);
        }
        if (!dweight && !dbias) continue;
        for (Int i = 0; i < strips; ++i)
          block[i] += result(standard[i] * incoming(i)), block[strips + i] += incoming(i);
        if (row % kBlockRows == 0 || row == mine.end - 1)
          for (Int i = 0; i < 2 * strips; ++i) sums[i] += block[i], block[i] = V{};
      }
      if (!dweight && !dbias) return;
      team.sum<V>(sums, 2 * strips);
      for (Int i = 0, c = 0; i < strips && team.leads(); ++i, c += lanes) {
        if (dweight) store(dweight + c, sums[i], D - c);
        if (dbias) store(dbias + c, sums[strips + i], D - c);
      }
    });
  });
}

}  // namespace

DCN_DUAL_OP(task_layer_norm, run)

}  // namespace dcn::DCN_ISA
