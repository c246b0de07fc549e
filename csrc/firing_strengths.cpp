// state [B, F] -> [B, 2**F], as a binary tree of products: node i has the children 2i and 2i + 1, and the root is 1.
#include "common/dual.h"
#include "common/team.h"

namespace dcn::DCN_ISA {
namespace {

template <class S, bool kDual>
void run(const Call& call) {
  using N = Number<S, kDual>;
  const Int rows = call.inputs[0].size[0], states = call.inputs[0].size[1], heads = Int{1} << states;
  parallel(call, 4.0 * rows * heads, [&](const Team& team) {
    Scratch<N> tree(2 * heads), grads(2 * heads);
    const Range mine = team.share(rows);
    for (Int row = mine.begin; row < mine.end; ++row) {
      const Input<S, kDual> state(call, 0, row);
      tree[1] = N{} + S(1);
      for (Int n = 0; n < states; ++n) {
        const N on = state[n], off = S(1) - on;
        for (Int i = Int{1} << n; i < Int{2} << n; ++i) tree[2 * i] = tree[i] * on, tree[2 * i + 1] = tree[i] * off;
      }
      if (S* output = at<S>(call.output, row))
        for (Int s = 0; s < heads; ++s) output[s] = result(tree[heads + s]);

      S* dstate = at<S>(call.input_grads[0], row);
      if (!dstate) continue;
      const S* grad = at<S>(call.grad, row);
      for (Int s = 0; s < heads; ++s) grads[heads + s] = N{} + grad[s];
      for (Int n = states - 1; n >= 0; --n) {
        const N on = state[n], off = S(1) - on;
        N sum{};
        for (Int i = Int{1} << n; i < Int{2} << n; ++i) {
          sum += tree[i] * (grads[2 * i] - grads[2 * i + 1]);
          grads[i] = grads[2 * i] * on + grads[2 * i + 1] * off;
        }
        dstate[n] = result(sum);
      }
    }
  });
}

}  // namespace

DCN_DUAL_OP(firing_strengths, run)

}  // namespace dcn::DCN_ISA
