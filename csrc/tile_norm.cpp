// tiles [T, P, R, C], gain and shift [P] -> [T, P, rows, columns]: standardise each tile, scale and shift it, resize
// it.
#include "common/dual.h"
#include "common/team.h"

namespace dcn::DCN_ISA {
namespace {

// A bilinear resize with aligned corners, and its adjoint. Columns are resized as the rows of the transpose.
template <class S>
class Resize {
 public:
  Resize(Int from_rows, Int from_columns, Int rows, Int columns)
      : needed(rows != from_rows || columns != from_columns), small{from_rows, from_columns}, large{rows, columns},
        first(needed ? most(from_rows, rows) * most(from_columns, columns) : 0), second(first.size()) {}

  void forward(const S* from, S* to) const { apply<false>(from, small, to, large); }
  void adjoint(const S* from, S* to) const { apply<true>(from, large, to, small); }

  const bool needed;

 private:
  struct Size {
    Int rows, columns;
  };

  template <bool kAdjoint>
  void apply(const S* from, Size in, S* to, Size out) const {
    if (in.columns == out.columns) return resize_rows<kAdjoint>(from, in.rows, to, out.rows, in.columns);
    transpose<S>(from, in.columns, first, in.rows, in.rows, in.columns);
    resize_rows<kAdjoint>(first, in.columns, second, out.columns, in.rows);
    transpose<S>(second, in.rows, first, out.columns, out.columns, in.rows);
    resize_rows<kAdjoint>(first, in.rows, to, out.rows, out.columns);
  }

  template <bool kAdjoint>
  static void resize_rows(const S* from, Int from_rows, S* to, Int to_rows, Int width) {
    const Int sources = kAdjoint ? to_rows : from_rows, targets = kAdjoint ? from_rows : to_rows;
    const double scale = targets > 1 ? double(sources - 1) / (targets - 1) : 0;
    if (kAdjoint) clear(to, to_rows * width);
    for (Int target = 0; target < targets; ++target) {
      const Int low = least(target * scale, sources - 1), high = least(low + 1, sources - 1);
      const S upper = target * scale - low, lower = 1 - upper;
      for (Int c = 0; c < width; c += kLanes<S>) {
        const Int n = width - c;
        if constexpr (kAdjoint) {
          const Vec<S> grad = load(from + target * width + c, n);
          store(to + low * width + c, load(to + low * width + c, n) + grad * lower, n);
          store(to + high * width + c, load(to + high * width + c, n) + grad * upper, n);
        } else {
          store(to + target * width + c,
                load(from + low * width + c, n) * lower + load(from + high * width + c, n) * upper, n);
        }
      }
    }
  }

  Size small /* the tile */, large /* the output, which may be the smaller */;
  Scratch<S> first, second;
};

// The sum of term(offset, lanes) over n elements, in double precision between blocks.
template <class S, class F>
DCN_INLINE auto sum_over(Int n, F term) {
  constexpr Int lanes = kLanes<S>, block = 256 * lanes;
  using N = decltype(term(0, 0));
  decltype(cast<double>(total(N{}))) all{};
  for (Int first = 0; first < n; first += block) {
    const Int end = least(first + block, n);
    N sums[4] = {};
    Int i = first;
    for (; i + 4 * lanes <= end; i += 4 * lanes) DCN_UNROLL
    for (int j = 0; j < 4; ++j) sums[j] += term(i + j * lanes, lanes);
    for (; i < end; i += lanes)
      sums[0] += linear(term(i, end - i), [&](auto part) DCN_LAMBDA { return keep_first(part, end - i); });
    all += cast<double>(total((sums[0] + sums[1]) + (sums[2] + sums[3])));
  }
  return all;
}

template <class S, bool kDual>
void run(const Call& call) {
  const Int *size = call.inputs[0].size, P = size[1], n = size[2] * size[3];
  const Int rows = call.option("rows"), columns = call.option("columns");
  const double eps = call.option("eps");
  parallel(call, 8.0 * size[0] * P * vectors<S>(n + rows * columns), [&](const Team& team) {
    const Resize<S> resize(size[2], size[3], rows, columns);
    const Scratch<S> tile(resize.needed ? n : 0);
    const Zeros<double> sums(2 * P);  // the gradients of the gains, then of the shifts
    const Input<S, kDual> gain(call, 1), shift(call, 2);
    const Range mine = team.share(size[0] * P);
    for (Int item = mine.begin; item < mine.end; ++item) {
      const Int t = item / P, p = item % P;
      const Input<S, kDual> x(call, 0, t, p * n);
      const auto spread = [](auto scalar) DCN_LAMBDA {
        return linear(scalar, [](double part) DCN_LAMBDA { return splat<S>(part); });
      };
      const auto mean = spread(sum_over<S>(n, x) * (1.0 / n));
      const auto centred = [=](Int i, Int lanes) DCN_LAMBDA { return x(i, lanes) - mean; };
      const auto squares =
          sum_over<S>(n, [=](Int i, Int lanes) DCN_LAMBDA { return centred(i, lanes) * centred(i, lanes); });
      const auto inverse = reciprocal(square_root(squares * (1.0 / n) + eps));
      const auto factor = inverse * cast<double>(gain[p]);
      const auto scale = spread(factor);

      if (S* output = at<S>(call.output, t, p * rows * columns)) {
        S* into = resize.needed ? tile : output;
        const auto offset = spread(shift[p]);
        for (Int i = 0; i < n; i += kLanes<S>) store(into + i, result(centred(i, n - i) * scale + offset), n - i);
        if (resize.needed) resize.forward(tile, output);
      }
      const S* grad = at<S>(call.grad, t, p * rows * columns);
      if (!grad) continue;
      if (resize.needed) resize.adjoint(grad, tile), grad = tile;
      const double plain = sum_over<S>(n, [=](Int i, Int lanes) DCN_LAMBDA { return load(grad + i, lanes); });
      const auto along = inverse * sum_over<S>(n, [=](Int i, Int lanes)
                                                      DCN_LAMBDA { return centred(i, lanes) * load(grad + i, lanes); });
      sums[p] += result(along);
      sums[P + p] += plain;
      if (S* dx = at<S>(call.input_grads[0], t, p * n)) {
        const auto slope = spread(factor * inverse * along * (1.0 / n));
        const S mean_grad = plain / n;
        for (Int i = 0; i < n; i += kLanes<S>)
          store(dx + i, result((load(grad + i, n - i) - mean_grad) * scale - centred(i, n - i) * slope), n - i);
      }
    }
    if (!call.input_grads[1].data && !call.input_grads[2].data) return;
    team.sum<double>(sums, 2 * P);
    for (int input = 1; input < 3 && team.leads(); ++input)
      for (Int p = 0; p < P && call.input_grads[input].data; ++p)
        at<S>(call.input_grads[input])[p] = sums[(input - 1) * P + p];
  });
}

}  // namespace

DCN_DUAL_OP(tile_norm, run)

}  // namespace dcn::DCN_ISA
