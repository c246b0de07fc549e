// x [T, P, G, I], weight [M, O, I] -> [T, P, M*G, O]. It is bilinear, so three contractions give every order.
#include "common/gemm.h"
#include "common/team.h"

namespace dcn::DCN_ISA {
namespace {

constexpr Int kBlock = 96;  // rows of x at a time

template <class S>
class GroupedLinear {
 public:
  explicit GroupedLinear(const Call& call)
      : call(call), P(call.inputs[0].size[1]), G(call.inputs[0].size[2]), I(call.inputs[0].size[3]),
        M(call.inputs[1].size[0]), O(call.inputs[1].size[1]), Ip(padded<S>(I)), Op(padded<S>(O)), filters(M * O) {
    for (Int k = 0; k < M * O; ++k) filters[k] = k / O * G * O + k % O;
  }

  void run(const Team& team) {
    mine = team.share(call.inputs[0].size[0] * P * G);
    const bool dual = call.order == kDoubleBackward;
    const Tensor* other = dual ? call.tangents : call.inputs;
    if (call.order == kForward) return forward(call.inputs[0], call.inputs[1], false);
    if (call.output.data) {
      if (other[0].data) forward(other[0], call.inputs[1], false);
      if (other[1].data) forward(call.inputs[0], other[1], other[0].data);
    }
    if (call.input_grads[0].data) input_grad(other[1]);
    if (call.input_grads[1].data) weight_grad(other[0], team);
  }

 private:
  // Calls body(rows) on blocks of this thread's rows, with x_rows and y_rows set to where they lie in x and y.
  template <class F>
  void for_blocks(const Tensor& x, const Tensor& y, F body) {
    Int t = mine.begin / (P * G), p = mine.begin / G % P, g = mine.begin % G;
    for (Int first = mine.begin; first < mine.end; first += kBlock) {
      const Int rows = least(kBlock, mine.end - first);
      for (Int r = 0; r < rows; ++r) {
        x_rows[r] = t * x.stride + (p * G + g) * I;
        y_rows[r] = t * y.stride + (p * M * G + g) * O;
        if (++g == G) g = 0, ++p;
        if (p == P) p = 0, ++t;
      }
      body(rows);
    }
  }

  void forward(const Tensor& x, const Tensor& weight, bool add) {
    Scratch<S> packed(M * I * Op);
    for (Int m = 0; m < M; ++m) transpose(at<S>(weight, 0, m * O * I), I, packed + m * I * Op, Op, O, I, true);
    for_blocks(x, call.output, [&](Int rows) {
      for (Int m = 0; m < M; ++m)
        gemm<S>({rows, O, I, at<S>(x), x_rows, 1, packed + m * I * Op, Op, at<S>(call.output, 0, m * G * O), y_rows,
                 Start<S>::adding(add)});
    });
  }

  void input_grad(const Tensor& weight) {
    Scratch<S> packed(M * O * Ip);
    copy_padded<S>(at<S>(weight), I, packed, Ip, M * O, I);
    for_blocks(call.input_grads[0], call.grad, [&](Int rows) {
      gemm<S>(
          {rows, I, M * O, at<S>(call.grad), y_rows, filters.data(), packed, Ip, at<S>(call.input_grads[0]), x_rows});
    });
  }

  void weight_grad(const Tensor& x, const Team& team) {
    Zeros<S> sums(M * O * Ip);
    Scratch<S> block(kBlock * Ip), part(sums.size());
    for_blocks(x, call.grad, [&](Int rows) {
      for (Int r = 0; r < rows; ++r) copy_padded(at<S>(x) + x_rows[r], I, block + r * Ip, Ip, 1, I);
      gemm<S>({M * O, Ip, rows, at<S>(call.grad), filters.data(), y_rows, block, Ip, part, Ip});
      for (Int i = 0; i < sums.size(); ++i) sums[i] += part[i];
    });
    team.sum<S>(sums, sums.size());
    if (team.leads()) copy<S>(sums, Ip, at<S>(call.input_grads[1]), I, M * O, I);
  }

  const Call& call;
  const Int P, G, I, M, O, Ip, Op;
  Scratch<Int> filters;  // where each (m, o) lies in a row of y
  Range mine{};
  Int x_rows[kBlock], y_rows[kBlock];
};

template <class S>
void run(const Call& call) {
  const Int *x = call.inputs[0].size, *weight = call.inputs[1].size;
  const double work = 1.0 * x[0] * x[1] * x[2] * x[3] * weight[0] * vectors<S>(weight[1]);
  parallel(call, work, [&](const Team& team) { GroupedLinear<S>(call).run(team); });
}

}  // namespace

DCN_OP(grouped_linear, run)

}  // namespace dcn::DCN_ISA
