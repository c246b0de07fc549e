// query [B, H, L, E], key [B, G, S, E], value [B, G, S, F], mask [B, H or 1, L or 1, S], seeds [B, 4]
// -> [B, H, L, F].
//
// It works on a strip of queries at a time, whose scores stay in cache and are computed again in every order. With
// P the softmax of the scores, G the output's gradient, and t for a tangent:
//
//   dP = G V'    dS = P (dP - sum P dP)    tP = P (tS - sum P tS)    tdS = tP (dP - sum P dP) + P (tdP - its mean's
//   tangent)
//
// Dropout's mask multiplies dP and tdP before these, and P and tP after them.
#include "common/dropout.h"
#include "common/elementary.h"
#include "common/gemm.h"
#include "common/team.h"

namespace dcn::DCN_ISA {
namespace {

enum { kQuery, kKey, kValue, kMask, kSeeds };

constexpr Int kStripBytes = 416 << 10;  // of all its arrays of scores: one, two or four, by the order

// A head's keys or values, as the right-hand side of products. It is empty if they are absent.
template <class S>
class Operand {
 public:
  Operand(bool present, Int length, Int width, Int step)
      : present(present), length(length), width(width), step(step), rows(present ? length * padded<S>(width) : 0),
        columns(present ? width * step : 0) {}

  void set(const S* from, S scale) const {
    if (!present) return;
    for (Int s = 0; s < length; ++s)
      for (Int c = 0; c < width; c += kLanes<S>)
        store(rows + s * padded<S>(width) + c, load(from + s * width + c, width - c) * scale);
    transpose<S>(rows, padded<S>(width), columns, step, length, width, true);
  }

  const bool present;
  const Int length, width, step;
  const Scratch<S> rows, columns;  // [length, padded width] and [width, step]
};

template <class S>
class Attention {
  using V = Vec<S>;
  static constexpr Int lanes = kLanes<S>;

 public:
  explicit Attention(const Call& call)
      : call(call), H(call.inputs[kQuery].size[1]), L(call.inputs[kQuery].size[2]), E(call.inputs[kQuery].size[3]),
        G(call.inputs[kKey].size[1]), length(call.inputs[kKey].size[2]), F(call.inputs[kValue].size[3]),
        step((vectors<S>(length) | 1) * lanes), causal(call.option("causal")), dual(call.order == kDoubleBackward),
        strip(least(L, 24 * most(1, least(causal ? least(4, ceil_div(L, 256)) : 4,
                                          (kStripBytes >> call.order) / (24 * step * sizeof(S)))))),
        key(true, length, E, step), value(true, length, F, step), t_key(call.tangents[kKey].data, length, E, step),
        t_value(call.tangents[kValue].data, length, F, step), P(strip * step),
        dP(call.order == kForward ? 0 : strip * step), tP(dual ? strip * step : 0), tdP(tP.size()), inverses(strip),
        kept(call.inputs[kSeeds].data ? step : 0), dropout(call.option("dropout")),
        key_grad(call.input_grads[kKey].data ? E * step : 0), value_grad(call.input_grads[kValue].data ? F * step : 0) {
  }

  // All the heads that share the keys and values of group g.
  void run(Int b, Int g, const Team& team) {
    const S scale = call.option("scale");
    key.set(at<S>(call.inputs[kKey], b, g * length * E), scale);
    t_key.set(at<S>(call.tangents[kKey], b, g * length * E), scale);
    value.set(at<S>(call.inputs[kValue], b, g * length * F), 1);
    t_value.set(at<S>(call.tangents[kValue], b, g * length * F), 1);
    key_grad.zero(), value_grad.zero();
    const Int strips = ceil_div(L, strip), heads = H / G;
    for (Int index = team.rank; index < heads * strips; index += team.size)  // in turn, as causal strips grow
      run_strip(b, g * heads + index / strips, index % strips * strip);
    for (Int i = 0; i < key_grad.size(); ++i) key_grad[i] *= scale;
    finish(key_grad, at<S>(call.input_grads[kKey], b, g * length * E), E, team);
    finish(value_grad, at<S>(call.input_grads[kValue], b, g * length * F), F, team);
  }

 private:
  void run_strip(Int b, Int h, Int first) {
    rows = least(strip, L - first), seen = causal ? least(length, first + rows) : length;
    const Int row = h * L + first;
    const S *q = at<S>(call.inputs[kQuery], b, row * E), *t_q = at<S>(call.tangents[kQuery], b, row * E);
    const S* grad = at<S>(call.grad, b, row * F);
    S *output = at<S>(call.output, b, row * F), *dq = at<S>(call.input_grads[kQuery], b, row * E);
    scores(P, q, key);
    for (Int r = 0; r < rows; ++r) inverses[r] = exponentiate(b, h, first + r, P + r * step);
    if (call.order == kForward) {
      for (Int r = 0; r < rows; ++r) draw(b, row + r), drop(P, r);
      return mix(output, P, value), normalise(output);
    }
    scores(dP, grad, value);
    if (!dual) {
      for (Int r = 0; r < rows; ++r) {
        draw(b, row + r), drop(dP, r);
        differentiate(inverses[r], P + r * step, dP + r * step);
        drop(P, r);
      }
      mix(dq, dP, key), gather(key_grad, q, E, dP), gather(value_grad, grad, F, P);
      return;
    }
    scores(tP, q, t_key);
    if (t_q) scores(tP, t_q, key, true);
    scores(tdP, grad, t_value);
    for (Int r = 0; r < rows; ++r) {
      draw(b, row + r), drop(dP, r), drop(tdP, r);
      differentiate_twice(inverses[r], P + r * step, dP + r * step, tP + r * step, tdP + r * step);
      drop(P, r), drop(tP, r);
    }
    mix(output, tP, value), mix(output, P, t_value, true);
    mix(dq, tdP, key), mix(dq, dP, t_key, true);
    gather(key_grad, q, E, tdP), gather(key_grad, t_q, E, dP), gather(value_grad, grad, F, tP);
  }

  // Makes a row of dropout's mask, if there is dropout.
  void draw(Int b, Int row) const {
    if (kept.size()) fill_dropout_mask<S>(kept, at<S>(call.inputs[kSeeds], b), row, {0, padded<S>(seen)}, dropout);
  }

  // Multiplies row r by it.
  void drop(S* strip, Int r) const {
    const S* const mask = kept;
    S* const p = strip + r * step;
    for (Int s = 0, end = least(seen, kept.size()); s < end; s += lanes) store(p + s, load(p + s) * load(mask + s));
  }

  // into [rows, seen] = left * right'
  void scores(S* into, const S* left, const Operand<S>& right, bool add = false) const {
    const Int columns = padded<S>(seen), width = right.width;
    if (right.present)
      gemm<S>({rows, columns, width, left, width, 1, right.columns, step, into, step, Start<S>::adding(add)});
    else clear(into, rows * step);
  }

  // into [rows, width] = weights * right
  void mix(S* into, const S* weights, const Operand<S>& right, bool add = false) const {
    const Int width = right.width;
    if (into && right.present)
      gemm<S>({rows, width, seen, weights, step, 1, right.rows, padded<S>(width), into, width, Start<S>::adding(add)});
  }

  // into [width, seen] += left' * weights
  void gather(const Scratch<S>& into, const S* left, Int width, const S* weights) const {
    if (into.size() && left)
      gemm<S>({width, padded<S>(seen), rows, left, 1, width, weights, step, into, step, Start<S>::adding(true)});
  }

  void finish(const Scratch<S>& sums, S* into, Int width, const Team& team) const {
    if (!into) return;
    team.sum<S>(sums, sums.size());
    if (team.leads()) transpose<S>(sums, step, into, width, width, length);
  }

  // A row of scores becomes its softmax but for a factor, which is returned. That is zero if all the keys are masked,
  // as in torch. The derivatives shift by the saved log-sum-exp, but sum again: beside a huge mask it is not exact.
  S exponentiate(Int b, Int h, Int position, S* p) const {
    constexpr S infinity = __builtin_inf();
    const Int* size = call.inputs[kMask].size;
    const S* mask =
        at<S>(call.inputs[kMask], b, ((size[1] > 1 ? h : 0) * size[2] + (size[2] > 1 ? position : 0)) * length);
    const Int end = causal ? least(seen, position + 1) : seen;
    for (Int s = 0; s < end && mask; s += lanes) store(p + s, load(p + s) + load(mask + s, end - s));
    if (const Int rest = end % lanes)
      store(p + end - rest, first_lanes<S>(rest) ? load(p + end - rest) : splat(-infinity));
    S* saved = at<S>(call.saved, b, h * L + position);
    const S top = call.order == kForward ? maximum(p, end) : *saved;
    const V shift = splat(top == -infinity ? 0 : top);
    V sums{};
    for (Int s = 0; s < end; s += lanes) {
      const V weight = decay(load(p + s) - shift);
      store(p + s, weight), sums += weight;
    }
    for (Int s = padded<S>(end); s < seen; s += lanes) store(p + s, V{});
    const S sum = sum_lanes(sums);
    if (call.order == kForward) *saved = sum == 0 ? infinity : top + __builtin_log(sum);
    return sum == 0 ? 0 : 1 / sum;
  }

  static S maximum(const S* p, Int end) {
    S top = -__builtin_inf();
    V even = splat(top), odd = even;
    for (Int s = 0; s < end; s += 2 * lanes) {
      even = larger(load(p + s), even);
      if (s + lanes < end) odd = larger(load(p + s + lanes), odd);
    }
    const V tops = larger(even, odd);
    for (int lane = 0; lane < lanes; ++lane) top = tops[lane] > top ? tops[lane] : top;
    return top;
  }

  void normalise(S* output) const {
    for (Int r = 0; r < rows; ++r)
      for (Int c = 0; c < F; c += lanes)
        store(output + r * F + c, load(output + r * F + c, F - c) * inverses[r], F - c);
  }

  // P takes its factor, and dP becomes dS.
  void differentiate(S inverse, S* p, S* dp) const {
    const Int seen = this->seen;
    V means{};
    for (Int s = 0; s < seen; s += lanes) means += load(p + s) * load(dp + s);
    const S mean = sum_lanes(means) * inverse;
    for (Int s = 0; s < seen; s += lanes) {
      const V weight = load(p + s) * inverse;
      store(p + s, weight), store(dp + s, weight * (load(dp + s) - mean));
    }
  }

  // P takes its factor, dP becomes dS, tS becomes tP, and tdP becomes tdS.
  void differentiate_twice(S inverse, S* p, S* dp, S* ts, S* tdp) const {
    const Int seen = this->seen;
    V means{}, drifts{}, mixed{};
    for (Int s = 0; s < seen; s += lanes) {
      const V weight = load(p + s) * inverse, moved = weight * load(ts + s);
      means += weight * load(dp + s), drifts += moved, mixed += moved * load(dp + s) + weight * load(tdp + s);
    }
    const S mean = sum_lanes(means), drift = sum_lanes(drifts), t_mean = sum_lanes(mixed) - drift * mean;
    for (Int s = 0; s < seen; s += lanes) {
      const V weight = load(p + s) * inverse, t_weight = weight * (load(ts + s) - drift), centred = load(dp + s) - mean;
      store(tdp + s, t_weight * centred + weight * (load(tdp + s) - t_mean));
      store(p + s, weight), store(dp + s, weight * centred), store(ts + s, t_weight);
    }
  }

  const Call& call;
  const Int H, L, E, G, length, F;
  const Int step;  // between rows of scores: an odd number of vectors, so that they do not compete for cache sets
  const bool causal, dual;
  const Int strip;
  const Operand<S> key, value, t_key, t_value;  // the keys include the scale
  const Scratch<S> P, dP, tP, tdP, inverses, kept;
  const double dropout;
  const Scratch<S> key_grad, value_grad;  // transposed
  Int rows = 0, seen = 0;                 // the current strip's queries, and the keys that any of them sees
};

template <class S>
void run(const Call& call) {
  const Int *query = call.inputs[kQuery].size, *key = call.inputs[kKey].size;
  parallel(call, 2.0 * query[0] * query[1] * query[2] * (query[3] + 8) * vectors<S>(key[2]), [&](const Team& all) {
    Attention<S> attention(call);
    all.for_tasks(query[0] * key[1],
                  [&](Int unit, const Team& team) { attention.run(unit / key[1], unit % key[1], team); });
  });
}

}  // namespace

DCN_OP(attention, run)

}  // namespace dcn::DCN_ISA
