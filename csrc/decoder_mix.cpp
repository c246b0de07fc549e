// hidden [T, P, G, I], weight [M, S, I], bias [S], choice [T, P, S] -> [T, P, M*G].
//
// The heads' outputs z = softshrink(weight . hidden + bias) exist only a few rows (m, s) at a time, in L1, with the
// groups in the vector lanes. Each derivative computes them again. With the mask z != 0 fixed, the op is multilinear:
//   dz = grad * choice * mask      dhidden = weight' dz      dweight = dz hidden      dchoice = sum of grad * z
// and the double backward is the product rule on those.
#include "common/gemm.h"
#include "common/team.h"

namespace dcn::DCN_ISA {
namespace {

enum { kHidden, kWeight, kBias, kChoice };

constexpr Int kBlockBytes = 12 << 10, kSharedBytes = 8 << 20;

template <class S>
class DecoderMix {
  using V = Vec<S>;
  static constexpr Int lanes = kLanes<S>;

  // One hidden code or its tangent, in the two layouts that the products read.
  struct Code {
    Scratch<S> by_width, by_group;  // [I, Gp] and [G, Ip]
    Code(Int G, Int I) : by_width(I * padded<S>(G)), by_group(G * padded<S>(I)) {}
  };

 public:
  explicit DecoderMix(const Call& call)
      : call(call), T(call.inputs[kHidden].size[0]), P(call.inputs[kHidden].size[1]), G(call.inputs[kHidden].size[2]),
        I(call.inputs[kHidden].size[3]), M(call.inputs[kWeight].size[0]), H(call.inputs[kWeight].size[1]),
        Gp(padded<S>(G)), Ip(padded<S>(I)), block(least(M, most(1, kBlockBytes / (H * Gp * sizeof(S))))),
        dual(call.order == kDoubleBackward),
        shared(T > 1 && call.inputs[kHidden].stride == 0 && M * H * Gp * Int{sizeof(S)} <= kSharedBytes),
        moves(call.tangents[kHidden].data || call.tangents[kWeight].data || call.tangents[kBias].data),
        weight(at<S>(call.inputs[kWeight])), weight_tangent(at<S>(call.tangents[kWeight])),
        hidden(G, I), hidden_tangent(G, I), bias(M * H), bias_tangent(dual ? M * H : 0),
        z((shared ? M : block) * H * Gp), z_tangent(moves ? block * H * Gp : 0), dz(block * H * Gp), dhidden(I * Gp),
        dweight(wants(kWeight) ? M * H * Ip : 0), dbias(H), item_dbias(H), dchoice(H) {
    for (Int m = 0; m < M; ++m) {
      copy(at<S>(call.inputs[kBias]), bias + m * H, H);
      if (call.tangents[kBias].data) copy(at<S>(call.tangents[kBias]), bias_tangent + m * H, H);
    }
  }

  void run(const Team& team) {
    const Range mine = team.share(T * P);
    for (Int item = mine.begin; item < mine.end; ++item) {
      // Tasks that share their hidden codes come one after another, and reuse z.
      const Int t = shared ? item % T : item / P, p = shared ? item / T : item % P;
      mix(t, p, !shared || t == 0 || item == mine.begin);
    }
    if (wants(kWeight)) {
      team.sum<S>(dweight, dweight.size());
      if (team.leads()) copy<S>(dweight, Ip, at<S>(call.input_grads[kWeight]), I, M * H, I);
    }
    if (wants(kBias)) {
      team.sum<V>(dbias, H);
      for (Int s = 0; s < H && team.leads(); ++s) at<S>(call.input_grads[kBias])[s] = sum_lanes(dbias[s]);
    }
  }

 private:
  bool wants(int input) const { return call.input_grads[input].data; }

  void read(const S* from, const Code& code) const {
    transpose<S>(from, I, code.by_width, Gp, G, I, true);
    if (wants(kWeight)) copy_padded<S>(from, I, code.by_group, Ip, G, I);
  }

  void mix(Int t, Int p, bool fresh) {
    const S* code_tangent = at<S>(call.tangents[kHidden], t, p * G * I);
    const S* choice = at<S>(call.inputs[kChoice], t, p * H);
    const S* choice_tangent = at<S>(call.tangents[kChoice], t, p * H);
    if (fresh) read(at<S>(call.inputs[kHidden], t, p * G * I), hidden);
    if (code_tangent) read(code_tangent, hidden_tangent);
    if (call.order != kForward) dhidden.zero(), dchoice.zero(), item_dbias.zero();

    for (Int m = 0; m < M; m += block) {
      const Int count = least(block, M - m), rows = count * H;
      S* heads = z + (shared ? m * H * Gp : 0);
      S* output = at<S>(call.output, t, (p * M + m) * G);
      if (fresh) apply(weight, m, rows, hidden, heads, Start<S>::by_row(bias + m * H), call.options[0]);
      if (call.order == kForward) {
        combine(choice, heads, output, count, false);
        continue;
      }
      const S* grad = at<S>(call.grad, t, (p * M + m) * G);
      if (!dual) {
        spread<true>(grad, choice, heads, heads, count, true);
        contract(m, rows, weight, &hidden);
        continue;
      }
      if (moves) {
        Start<S> start = Start<S>::by_row(bias_tangent + m * H);
        if (code_tangent) apply(weight, m, rows, hidden_tangent, z_tangent, start), start = Start<S>::adding(true);
        if (weight_tangent) apply(weight_tangent, m, rows, hidden, z_tangent, start);
        else if (!code_tangent) apply(weight, m, rows, hidden, z_tangent, start, 0, 0);
        spread<false>(grad, choice, heads, z_tangent, count, false);
        contract(m, rows, weight_tangent, code_tangent ? &hidden_tangent : nullptr);
        if (output) combine(choice, z_tangent, output, count, false);
      }
      if (choice_tangent) {
        spread<true>(grad, choice_tangent, heads, heads, count, false);
        contract(m, rows, weight, &hidden);
        if (output) combine(choice_tangent, heads, output, count, moves);
      }
    }

    if (wants(kHidden)) transpose<S>(dhidden, Gp, at<S>(call.input_grads[kHidden], t, p * G * I), I, I, G);
    for (Int s = 0; s < H && wants(kChoice); ++s) at<S>(call.input_grads[kChoice], t, p * H)[s] = sum_lanes(dchoice[s]);
    for (Int s = 0; s < H && wants(kBias); ++s) dbias[s] += item_dbias[s];
  }

  // into = start + matrices . code, for the rows from (m, 0) on. A `depth` of 0 leaves only the start.
  void apply(const S* matrices, Int m, Int rows, const Code& code, S* into, Start<S> start, S shrink = 0,
             Int depth = -1) const {
    gemm<S>({rows, Gp, depth < 0 ? I : depth, matrices + m * H * I, I, 1, code.by_width, Gp, into, Gp, start, shrink});
  }

  // output[m] (+)= sum over s of choice[s] * heads[m, s]
  void combine(const S* choice, const S* heads, S* output, Int count, bool add) const {
    for (Int m = 0; m < count; ++m)
      for (Int g = 0; g < G; g += lanes) {
        const S* column = heads + m * H * Gp + g;
        V even = add ? load(output + m * G + g, G - g) : V{}, odd{};
        Int s = 0;
        for (; s + 1 < H; s += 2) {
          even += choice[s] * load(column + s * Gp);
          odd += choice[s + 1] * load(column + (s + 1) * Gp);
        }
        if (s < H) even += choice[s] * load(column + s * Gp);
        store(output + m * G + g, even + odd, G - g);
      }
  }

  // dz = grad * choice * mask. With kPlain that is a term of dbias, and `values` is z, which adds to dchoice if asked.
  // Otherwise `values` is the tangent of z before the softshrink: it is masked in place, and adds to dchoice.
  template <bool kPlain>
  void spread(const S* grad, const S* choice, const S* heads, S* values, Int count, bool to_choice) const {
    Int s = 0;
    for (; s + 4 <= H; s += 4) spread<kPlain, 4>(s, grad, choice, heads, values, count, to_choice);
    for (; s < H; ++s) spread<kPlain, 1>(s, grad, choice, heads, values, count, to_choice);
  }

  // The same for kHeads heads from `first` on, whose sums then overlap in time.
  template <bool kPlain, int kHeads>
  void spread(Int first, const S* grad, const S* choice, const S* heads, S* values, Int count, bool to_choice) const {
    const Int G = this->G, Gp = this->Gp, H = this->H;
    S* dz = this->dz;
    V weights[kHeads], choice_sums[kHeads] = {}, bias_sums[kHeads] = {};
    for (int s = 0; s < kHeads; ++s) weights[s] = splat(choice[first + s]);
    for (Int m = 0; m < count; ++m)
      for (Int g = 0; g < G; g += lanes) {
        const V upstream = load(grad + m * G + g, G - g);
        DCN_UNROLL for (int s = 0; s < kHeads; ++s) {
          const Int offset = (m * H + first + s) * Gp + g;
          V head = load(heads + offset);
          const Mask<V> passes = head != V{};
          const V gated = passes ? upstream * weights[s] : V{};
          store(dz + offset, gated);
          if constexpr (kPlain) bias_sums[s] += gated;
          else store(values + offset, head = passes ? load(values + offset) : V{});
          choice_sums[s] += upstream * head;
        }
      }
    for (int s = 0; s < kHeads; ++s) {
      if (to_choice || !kPlain) dchoice[first + s] += choice_sums[s];
      if (kPlain) item_dbias[first + s] += bias_sums[s];
    }
  }

  // dhidden += matrices' dz and dweight += dz code, for whichever factors are given.
  void contract(Int m, Int rows, const S* matrices, const Code* code) const {
    const auto add = Start<S>::adding(true);
    if (matrices && wants(kHidden)) gemm<S>({I, Gp, rows, matrices + m * H * I, 1, I, dz, Gp, dhidden, Gp, add});
    if (code && wants(kWeight)) gemm<S>({rows, Ip, G, dz, Gp, 1, code->by_group, Ip, dweight + m * H * Ip, Ip, add});
  }

  const Call& call;
  const Int T, P, G, I, M, H /* heads */, Gp, Ip, block /* matrices at a time */;
  const bool dual, shared, moves /* whether z has a tangent */;
  const S *weight, *weight_tangent;
  Code hidden, hidden_tangent;
  Zeros<S> bias, bias_tangent;  // by row
  Scratch<S> z, z_tangent, dz, dhidden;
  Zeros<S> dweight;
  Zeros<V> dbias, item_dbias, dchoice;
};

template <class S>
void run(const Call& call) {
  const Int *hidden = call.inputs[kHidden].size, *weight = call.inputs[kWeight].size;
  const double work = 1.0 * hidden[0] * hidden[1] * vectors<S>(hidden[2]) * weight[0] * weight[1] * (weight[2] + 4);
  parallel(call, work, [&](const Team& team) { DecoderMix<S>(call).run(team); });
}

}  // namespace

DCN_OP(decoder_mix, run)

}  // namespace dcn::DCN_ISA
