// hidden [T, P, G, I], weight [M, S, I], bias [S], choice [T, P, S] -> [T, P, M*G].
//
// The heads' outputs z = softshrink(weight . hidden + bias) exist only a few rows (m, s) at a time, in L1, with the
// groups in the vector lanes. Each derivative computes them again, for its mask z != 0.
//
// With that mask fixed the op is multilinear. Were it all ones, the choice could merge the S heads into one before any
// product with the hidden codes. It nearly is, so the derivatives do just that, at 1/S of the cost, and then take off
// the terms of the few entries that the softshrink zeroed. If those are the majority, they add up the others instead.
#include "common/gemm.h"
#include "common/team.h"
#include "decoder_mask.h"

namespace dcn::DCN_ISA {
namespace {

enum { kHidden, kWeight, kBias, kChoice };

constexpr Int kBlockBytes = 16 << 10, kSharedBytes = 8 << 20;

template <class S>
class DecoderMix {
  using V = Vec<S>;
  static constexpr Int lanes = kLanes<S>;

  // One hidden code or its tangent, in the layouts that the products read.
  struct Code {
    Scratch<S> by_width, by_group;  // [I, Gp] and [G, Ip]
    Scratch<S> projected;           // grad . code, [M, Ip]
    Code(Int M, Int G, Int I) : by_width(I * padded<S>(G)), by_group(G * padded<S>(I)), projected(M * padded<S>(I)) {}
  };

 public:
  explicit DecoderMix(const Call& call)
      : call(call), T(call.inputs[kHidden].size[0]), P(call.inputs[kHidden].size[1]), G(call.inputs[kHidden].size[2]),
        I(call.inputs[kHidden].size[3]), M(call.inputs[kWeight].size[0]), H(call.inputs[kWeight].size[1]),
        Gp(padded<S>(G)), Ip(padded<S>(I)), block(least(M, most(1, kBlockBytes / (H * Gp * sizeof(S))))),
        rows(call.order == kForward ? 0 : M * H),
        shared(T > 1 && call.inputs[kHidden].stride == 0 && M * H * Gp * Int{sizeof(S)} <= kSharedBytes),
        lambd(call.option("lambd")), hidden(M, G, I), hidden_tangent(M, G, I), exceptions(rows, G), owners(rows),
        bias(block * H), z((shared ? M : block) * H * Gp), weight(rows * Ip),
        weight_tangent(moves(kWeight) ? rows * Ip : 0), merged(M * Ip), dhidden(G * Ip), signed_factors(H),
        dweight(wants(kWeight) ? rows * Ip : 0), dbias(H), loose(H), dchoice(H) {
    for (Int m = 0; m < block; ++m) copy(at<S>(call.inputs[kBias]), bias + m * H, H);
    for (Int m = 0, row = 0; row < rows; ++m)
      for (Int s = 0; s < H; ++s) owners[row++] = {m * G, s};
    copy_padded<S>(at<S>(call.inputs[kWeight]), I, weight, Ip, rows, I);
    if (moves(kWeight)) copy_padded<S>(at<S>(call.tangents[kWeight]), I, weight_tangent, Ip, rows, I);
  }

  void run(const Team& team) {
    const Range mine = team.share(T * P);
    for (Int item = mine.begin; item < mine.end; ++item) {
      // Tasks that share their hidden codes come one after another, and reuse z.
      const Int t = shared ? item % T : item / P, p = shared ? item / T : item % P;
      choice = at<S>(call.inputs[kChoice], t, p * H), choice_tangent = at<S>(call.tangents[kChoice], t, p * H);
      grad = at<S>(call.grad, t, p * M * G), output = at<S>(call.output, t, p * M * G);
      through_heads(t, p, !shared || t == 0 || item == mine.begin);
      if (call.order != kForward) through_mask(t, p);
    }
    if (wants(kWeight)) {
      team.sum<S>(dweight, dweight.size());
      if (team.leads()) copy<S>(dweight, Ip, at<S>(call.input_grads[kWeight]), I, rows, I);
    }
    if (wants(kBias)) {
      team.sum<double>(dbias, H);
      for (Int s = 0; s < H && team.leads(); ++s) at<S>(call.input_grads[kBias])[s] = dbias[s];
    }
  }

 private:
  bool wants(int input) const { return call.input_grads[input].data; }
  bool moves(int input) const { return call.tangents[input].data; }

  void read(const S* from, const Code& code) const {
    transpose<S>(from, I, code.by_width, Gp, G, I, true);
    if (call.order != kForward) copy_padded<S>(from, I, code.by_group, Ip, G, I);
  }

  // The terms that need the values of z: the output, its tangent along the choice, and the gradient of the choice.
  void through_heads(Int t, Int p, bool fresh) {
    if (fresh) read(at<S>(call.inputs[kHidden], t, p * G * I), hidden);
    const S* factors = call.order == kForward ? choice : choice_tangent;
    if (output && !factors) clear(output, M * G);
    dchoice.zero();
    for (Int m = 0; m < M; m += block) {
      const Int count = least(block, M - m);
      S* heads = z + (shared ? m * H * Gp : 0);
      if (fresh) {
        gemm<S>({count * H, Gp, I, at<S>(call.inputs[kWeight], 0, m * H * I), I, 1, hidden.by_width, Gp, heads, Gp,
                 Start<S>::by_row(bias), lambd});
        if (call.order != kForward && lambd > 0) exceptions.note(heads, m * H, count * H);
      }
      for (Int g = 0; g < G && output && factors;)
        g += G - g > 3 * lanes ? combine<4>(factors, heads, m, count, g) : combine<1>(factors, heads, m, count, g);
      for (Int s = 0; s < H && call.order == kBackward && wants(kChoice);)
        s += H - s >= 8   ? correlate<8>(heads, m, count, s)
             : H - s >= 4 ? correlate<4>(heads, m, count, s)
                          : correlate<1>(heads, m, count, s);
    }
    if (fresh && call.order != kForward) exceptions.list();
  }

  // output[m] = sum over s of factors[s] * heads[m, s], for kVectors vectors from group g on. Returns their width.
  template <int kVectors>
  Int combine(const S* factors, const S* heads, Int first, Int count, Int g) const {
    for (Int m = 0; m < count; ++m) {
      V sums[kVectors] = {};
      for (Int s = 0; s < H; ++s) DCN_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[v] += factors[s] * load(heads + (m * H + s) * Gp + g + v * lanes);
      S* into = output + (first + m) * G + g;
      DCN_UNROLL
      for (int v = 0; v < kVectors; ++v) store(into + v * lanes, sums[v], G - g - v * lanes);
    }
    return kVectors * lanes;
  }

  // dchoice[s] += grad . heads[:, s], for kHeads heads from s on. Returns their number.
  template <int kHeads>
  Int correlate(const S* heads, Int first, Int count, Int s) const {
    V sums[kHeads] = {};
    for (Int m = 0; m < count; ++m)
      for (Int g = 0; g < G; g += lanes) {
        const V upstream = load(grad + (first + m) * G + g, G - g);
        DCN_UNROLL
        for (int i = 0; i < kHeads; ++i) sums[i] += upstream * load(heads + (m * H + s + i) * Gp + g);
      }
    DCN_UNROLL
    for (int i = 0; i < kHeads; ++i) dchoice[s + i] += sums[i];
    return kHeads;
  }

  // The terms that need only the mask. A double backward is the product rule on those of the backward.
  void through_mask(Int t, Int p) {
    const bool dual = call.order == kDoubleBackward;
    if (moves(kHidden)) read(at<S>(call.tangents[kHidden], t, p * G * I), hidden_tangent);
    const Code* code_tangent = moves(kHidden) ? &hidden_tangent : nullptr;
    const S* matrices_tangent = moves(kWeight) ? weight_tangent.data() : nullptr;
    const S* factors = dual ? choice_tangent : choice;
    if (exceptions.merged && (wants(kWeight) || (dual && wants(kChoice)))) {
      if (factors || matrices_tangent) project(hidden);
      if (code_tangent) project(hidden_tangent);
    }

    dhidden.zero();
    if (factors) contract(factors, weight, &hidden);
    if (dual) contract(choice, matrices_tangent, code_tangent);
    if (wants(kHidden)) copy<S>(dhidden, Ip, at<S>(call.input_grads[kHidden], t, p * G * I), I, G, I);

    const bool to_bias = factors && wants(kBias);
    const S total = exceptions.merged && (to_bias || moves(kBias)) ? sum_grad() : 0;
    if (to_bias) add_to_dbias(factors, total);
    loose.zero();
    if (moves(kBias) || code_tangent || matrices_tangent) move_heads(total);
    for (Int s = 0; s < H && wants(kChoice); ++s)
      at<S>(call.input_grads[kChoice], t, p * H)[s] = sum_lanes(dchoice[s]) + loose[s];
  }

  void project(const Code& code) const { gemm<S>({M, Ip, G, grad, G, 1, code.by_group, Ip, code.projected, Ip}); }

  // merged[m] = sum over s of factors[s] * matrices[m, s]
  void merge(const S* factors, const S* matrices) const {
    constexpr int together = 4;  // matrices, so that several sums are in flight; a short block repeats its last
    const Int M = this->M, H = this->H, Ip = this->Ip;
    for (Int first = 0; first < M; first += together)
      for (Int i = 0; i < Ip; i += lanes) {
        const auto m = [=](int r) DCN_LAMBDA { return least(first + r, M - 1); };
        V sums[together] = {};
        for (Int s = 0; s < H; ++s)
          for (int r = 0; r < together; ++r) sums[r] += factors[s] * load(matrices + (m(r) * H + s) * Ip + i);
        for (int r = 0; r < together; ++r) store(merged + m(r) * Ip + i, sums[r]);
      }
  }

  // With dz = grad * factors * mask: dhidden += dz' matrices and dweight += dz code, for whichever are given.
  void contract(const S* factors, const S* matrices, const Code* code) const {
    if (!wants(kHidden)) matrices = nullptr;
    if (!wants(kWeight)) code = nullptr;
    if (!matrices && !code) return;
    if (matrices && exceptions.merged) {
      merge(factors, matrices);
      gemm<S>({G, Ip, M, grad, 1, G, merged, Ip, dhidden, Ip, Start<S>::adding(true)});
    }
    for (Int s = 0; s < H; ++s) signed_factors[s] = exceptions.sign() * factors[s];
    for (Int i = 0; i < Ip;)
      i += Ip - i > lanes ? contract_part<2>(factors, matrices, code, i) : contract_part<1>(factors, matrices, code, i);
  }

  // The rest of `contract`, for kVectors vectors of the width from `first` on. Returns their width.
  template <int kVectors>
  __attribute__((noinline)) Int contract_part(const S* factors, const S* matrices, const Code* code, Int first) const {
    const Int Ip = this->Ip, H = this->H;
    const S *grad = this->grad, *signed_factors = this->signed_factors;
    const S *codes = code ? code->by_group + first : nullptr, *weights = matrices ? matrices + first : nullptr;
    S *dhidden = this->dhidden + first, *dweight = this->dweight + first;
    for (Int m = 0; m < M && code && exceptions.merged; ++m) {
      V projected[kVectors];
      for (int v = 0; v < kVectors; ++v) projected[v] = load(code->projected + m * Ip + first + v * lanes);
      for (Int s = 0; s < H; ++s) {
        const V factor = splat(factors[s]);
        for (int v = 0; v < kVectors; ++v) add(dweight + (m * H + s) * Ip + v * lanes, factor * projected[v]);
      }
    }
    const Owner* owners = this->owners;
    for (const auto [row, g] : exceptions) {
      const V dz = splat(signed_factors[owners[row].head]) * splat(grad[owners[row].offset + g]);
      for (Int v = 0, at_row = row * Ip, at_group = g * Ip; v < kVectors * lanes; v += lanes) {
        if (weights) add(dhidden + at_group + v, dz * load(weights + at_row + v));
        if (codes) add(dweight + at_row + v, dz * load(codes + at_group + v));
      }
    }
    return kVectors * lanes;
  }

  static DCN_INLINE void add(S* to, V v) { store(to, load(to) + v); }

  S sum_grad() const {
    V sums[4] = {};
    for (Int i = 0, n = M * G; i < n; i += 4 * lanes)
      for (int v = 0; v < 4; ++v)
        if (i + v * lanes < n) sums[v] += load(grad + i + v * lanes, n - i - v * lanes);
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  // dbias += the sum of grad * factors * mask. `total` is that of grad, or 0 if the heads are not merged.
  void add_to_dbias(const S* factors, S total) const {
    loose.zero();
    for (const auto [row, g] : exceptions) loose[owners[row].head] += grad[owners[row].offset + g];
    for (Int s = 0; s < H; ++s) dbias[s] += factors[s] * (total + exceptions.sign() * loose[s]);
  }

  // What the tangent of z adds to those of the output and of dchoice.
  void move_heads(S total) const {
    const S* shifts = at<S>(call.tangents[kBias]);
    if (exceptions.merged && shifts) {
      S mixed = 0;
      for (Int s = 0; s < H; ++s) mixed += choice[s] * shifts[s], loose[s] = total * shifts[s];
      for (Int i = 0; i < M * G && output; ++i) output[i] += mixed;
    }
    if (exceptions.merged && moves(kHidden)) move_merged(weight, hidden_tangent);
    if (exceptions.merged && moves(kWeight)) move_merged(weight_tangent, hidden);
    const S sign = exceptions.sign();
    for (const auto [row, g] : exceptions) {
      V products{};
      for (Int i = 0; i < Ip; i += lanes) {
        if (moves(kHidden)) products += load(weight + row * Ip + i) * load(hidden_tangent.by_group + g * Ip + i);
        if (moves(kWeight)) products += load(weight_tangent + row * Ip + i) * load(hidden.by_group + g * Ip + i);
      }
      const auto [offset, s] = owners[row];
      const S tangent = sign * (sum_lanes(products) + (shifts ? shifts[s] : 0));
      loose[s] += grad[offset + g] * tangent;
      if (output) output[offset + g] += choice[s] * tangent;
    }
  }

  // The same for the term matrices . code, with no mask.
  void move_merged(const S* matrices, const Code& code) const {
    if (output) {
      merge(choice, matrices);
      gemm<S>({M, G, I, merged, Ip, 1, code.by_width, Gp, output, G, Start<S>::adding(true)});
    }
    for (Int s = 0; s < H && wants(kChoice); ++s)
      for (Int i = 0; i < Ip; i += lanes) {
        V sum{};
        for (Int m = 0; m < M; ++m) sum += load(matrices + (m * H + s) * Ip + i) * load(code.projected + m * Ip + i);
        dchoice[s] += sum;
      }
  }

  struct Owner {
    Int offset, head;  // of row (m, s): m * G and s
  };

  const Call& call;
  const Int T, P, G, I, M, H /* heads */, Gp, Ip, block /* matrices at a time */, rows /* that a derivative needs */;
  const bool shared;
  const S lambd;
  Code hidden, hidden_tangent;
  Exceptions<S> exceptions;
  Scratch<Owner> owners;
  Scratch<S> bias /* by row */, z, weight, weight_tangent, merged, dhidden, signed_factors;
  Zeros<S> dweight;
  Zeros<double> dbias;
  Zeros<S> loose;  // a sum for each head; at the end, the part of dchoice that is not in its vectors
  Zeros<V> dchoice;
  const S *choice = nullptr, *choice_tangent = nullptr, *grad = nullptr;  // of the current task and position
  S* output = nullptr;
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
