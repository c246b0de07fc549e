#include "thin.h"

namespace dcn::DCN_ISA {
namespace {

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Calls body(k), with k a constant.
template <class F>
DCN_INLINE void with_constant(Int k, F body) {
  if (k == 1) body(Constant<1>{});
  if (k == 2) body(Constant<2>{});
  if (k == 3) body(Constant<3>{});
  if (k == 4) body(Constant<4>{});
}

}  // namespace

template <class S>
Thin<S>::Thin(Int rows, Int inputs, Int outputs)
    : k_(least(rows, least(inputs, outputs))), axis_(k_ == inputs    ? kInputs
                                                     : k_ == outputs ? kOutputs
                                                                     : kRows),
      m_(axis_ == kRows ? outputs : rows), n_(axis_ == kInputs ? outputs : inputs),
      steps_(axis_ == kRows ? Steps{1, m_} : Steps{k_, 1}), flat_(k_ * n_) {}

template <class S>
void Thin<S>::forward(const S* x, const S* weight, S* y, Start<S> start, const Team& team) const {
  if (axis_ == kInputs) spread(x, by_rows(weight), y, start, team);
  if (axis_ == kOutputs) project(x, weight, y, start, team);
  if (axis_ == kRows) project(weight, x, y, start, team);
}

template <class S>
void Thin<S>::input_grad(const S* grad, const S* weight, S* dx, const Team& team) const {
  if (axis_ == kInputs) project(grad, by_rows(weight), dx, {}, team);
  if (axis_ == kOutputs) spread(grad, weight, dx, {}, team);
  if (axis_ == kRows) collect(grad, weight, dx, team);
}

template <class S>
void Thin<S>::filter_grad(const S* x, const S* grad, S* dweight, const Team& team) const {
  if (axis_ == kInputs) collect(x, grad, dweight, team);
  if (axis_ == kOutputs) collect(grad, x, dweight, team);
  if (axis_ == kRows) spread(grad, x, dweight, {}, team);
}

template <class S>
void Thin<S>::bias_grad(Int rows, Int outputs, const S* grad, S* dbias, const Team& team) {
  const S one = 1;
  Thin map(rows, 1, outputs);
  map.steps_ = {0, 0};
  map.collect(&one, grad, dbias, team);
}

// Weights [n, k], transposed.
template <class S>
const S* Thin<S>::by_rows(const S* weight) const {
  if (k_ == 1) return weight;
  transpose<S>(weight, k_, flat_, n_, n_, k_);
  return flat_;
}

template <class S>
void Thin<S>::spread(const S* thin, const S* flat, S* wide, Start<S> start, const Team& team) const {
  const Range mine = team.share(m_);
  with_constant(k_, [&, n = n_, steps = steps_](auto constant) DCN_LAMBDA {
    constexpr int k = constant;
    for (Int row = mine.begin; row < mine.end; ++row) {
      S* into = wide + row * n;
      const S* base = start.kind == Start<S>::kOutput ? into : start.bias;
      Vec<S> factors[k];
      for (int j = 0; j < k; ++j) factors[j] = splat(thin[row * steps.row + j * steps.j]);
      for_vectors<S>(0, n, [&](Int, Int c, Int lanes) DCN_LAMBDA {
        Vec<S> sum = base ? load(base + c, lanes) : Vec<S>{};
        for (int j = 0; j < k; ++j) sum += factors[j] * load(flat + j * n + c, lanes);
        store(into + c, sum, lanes);
      });
    }
  });
}

// Blocks of rows are summed apart before they join the total. Long rows come in smaller blocks, for the cache.
template <class S>
void Thin<S>::collect(const S* thin, const S* wide, S* flat, const Team& team) const {
  const Range mine = team.share(m_);
  const Int n = n_, block = n > 512 ? 16 : 64;
  S* const total = flat_;
  flat_.zero();
  with_constant(k_, [&, steps = steps_](auto constant) DCN_LAMBDA {
    constexpr int k = constant;
    const auto add_block = [&](auto vectors, Range rows, Int c, Int lanes) DCN_LAMBDA {
      constexpr int count = vectors;
      Vec<S> sums[k][count] = {};
      for (Int row = rows.begin; row < rows.end; ++row)
        for (int v = 0; v < count; ++v) {
          const Vec<S> values = load(wide + row * n + c + v * kLanes<S>, lanes);
          for (int j = 0; j < k; ++j) sums[j][v] += thin[row * steps.row + j * steps.j] * values;
        }
      for (int j = 0; j < k; ++j)
        for (int v = 0; v < count; ++v) {
          S* into = total + j * n + c + v * kLanes<S>;
          store(into, load(into, lanes) + sums[j][v], lanes);
        }
    };
    constexpr int together = k <= 2 ? 4 : 2;  // vectors
    for (Int first = mine.begin; first < mine.end; first += block) {
      const Range rows{first, least(first + block, mine.end)};
      Int c = 0;
      for (; c + together * kLanes<S> <= n; c += together * kLanes<S>)
        add_block(Constant<together>{}, rows, c, kLanes<S>);
      for_vectors<S>(c, n, [&](Int, Int c, Int lanes) DCN_LAMBDA { add_block(Constant<1>{}, rows, c, lanes); });
    }
  });
  team.sum(total, k_ * n);
  if (!team.leads()) return;
  if (axis_ == kInputs && k_ > 1) transpose<S>(total, n, flat, k_, k_, n);
  else copy<S>(total, flat, k_ * n);
}

template <class S>
void Thin<S>::project(const S* wide, const S* flat, S* thin, Start<S> start, const Team& team) const {
  const Range mine = team.share(m_);
  const Steps bias_steps = axis_ == kRows ? Steps{1, 0} : Steps{0, 1};
  with_constant(k_, [&, n = n_, steps = steps_](auto constant) DCN_LAMBDA {
    constexpr int k = constant;
    constexpr int together = k <= 2 ? 4 : 2;  // rows; a short block repeats its last
    for (Int first = mine.begin; first < mine.end; first += together) {
      Vec<S> sums[together][k] = {};
      for_vectors<S>(0, n, [&](Int, Int c, Int lanes) DCN_LAMBDA {
        for (int r = 0; r < together; ++r) {
          const Vec<S> values = load(wide + least(first + r, mine.end - 1) * n + c, lanes);
          for (int j = 0; j < k; ++j) sums[r][j] += values * load(flat + j * n + c, lanes);
        }
      });
      DCN_UNROLL
      for (int r = 0; r < together; ++r) DCN_UNROLL
      for (int j = 0; j < k; ++j) {
        const Int row = first + r;
        if (row >= mine.end) continue;
        S& result = thin[row * steps.row + j * steps.j];
        const S bias = start.bias ? start.bias[row * bias_steps.row + j * bias_steps.j] : 0;
        result = sum_lanes(sums[r][j]) + (start.kind == Start<S>::kOutput ? result : bias);
      }
    }
  });
}

template class Thin<float>;
template class Thin<double>;

}  // namespace dcn::DCN_ISA
