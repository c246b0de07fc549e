// x [T, N, H, W, C], weight [C, P, F] -> state [T, P, F], saving sums [T, P, iterations, F, C].
//
// With a[n, c] = weight[n, c] * v[n], an iteration needs from x only
//   sums[n, c] = sum over the values u that the position's tap sees of u * softmax_n(u * a[n, c]),
// so neither patches nor votes are stored. Channels lie in the vector lanes. Where there are few, several pixels share
// a vector, and the small per-channel arrays repeat to match. In float32, a few nodes can stand in for the values.
#include "capsule_nodes.h"

namespace dcn::DCN_ISA {
namespace {

constexpr int kMildSpread = 16;  // e**16 is far from overflow, and 16 * epsilon is little rounding

// The squash v = s * factor(|s|^2), with twice the slope of that factor.
template <class D>
struct Squash {
  D factor, slope;

  Squash(const D* s, Int states) {
    D square{};
    for (Int n = 0; n < states; ++n) square += s[n] * s[n];
    const D norm = square_root(square), damp = reciprocal(1.0 + square), inverse = reciprocal(norm + 1e-5);
    factor = square * damp * inverse;
    slope = (2.0 * damp - norm * inverse) * damp * inverse;
  }
};

// kStates is F, or 0 for an F known only at run time.
template <class S, bool kDual, int kStates>
class CapsuleRoute {
  using V = Vec<S>;
  using N = Number<V, kDual>;
  using D = Number<double, kDual>;
  static constexpr int kRoom = kStates ? kStates : kMaxStates;
  static constexpr bool kHasNodes = sizeof(S) == 4;

 public:
  explicit CapsuleRoute(const Call& call)
      : call(call), taps(call), C(call.inputs[1].size[0]), P(call.inputs[1].size[1]),
        iterations(call.option("iterations")), fold(taps.x.step == 1 ? most(kLanes<S> / C, 1) : 1),
        strips(vectors<S>(C)), size(P * states() * strips), weight(size), dweight(size), sums(iterations * size),
        dsums(size), logits(size), dlogits(size), s(iterations * P * states()), v(iterations * P * states()),
        dv(P * states()), nodes(call, taps, kHasNodes && fold == 1) {
    const Input<S, kDual> given(call, 1);
    for (Int c = 0; c < C * fold; ++c)
      for (Int i = 0; i < P * states(); ++i) set_element(weight + i * strips, c, given[c % C * P * states() + i]);
  }

  void run(const Team& all) {
    all.for_tasks(call.inputs[0].size[0], [&](Int t, const Team& team) {
      find_range(t, team);
      forward(t, team);
      if (call.input_grads[0].data || call.input_grads[1].data) backward(t, team);
    });
    S* out = at<S>(call.input_grads[1]);
    if (!out) return;
    all.sum<N>(dweight, size);
    for (Int c = 0; c < C && all.leads(); ++c)
      for (Int i = 0; i < P * states(); ++i) out[c * P * states() + i] = result(channel(dweight + i * strips, c));
  }

 private:
  DCN_INLINE Int states() const { return kStates ? kStates : call.inputs[1].size[2]; }

  // Channel c of an array of partial sums, over the pixels that share a vector.
  Number<S, kDual> channel(const N* array, Int c) const {
    Number<S, kDual> sum{};
    for (Int i = 0; i < fold; ++i) sum += element(array, i * C + c);
    return sum;
  }

  // Finds the range of this member's share of the task, with zero in it, and sets `largest` to the largest magnitude.
  void find_range(Int t, const Team& team) {
    const Range mine = team.share(taps.lines);
    const S* x = at<S>(call.inputs[0], t);
    V high{}, low{};
    for (Int i = mine.begin * taps.width * C, end = mine.end * taps.width * C; i < end; i += kLanes<S>)
      high = larger(high, load(x + i, end - i)), low = smaller(low, load(x + i, end - i));
    largest = top_lane(larger(high, -low));
    nodes.begin(t, mine, -top_lane(-low), top_lane(high));
  }

  static S top_lane(V magnitudes) {
    S top = 0;
    for (Int i = 0; i < kLanes<S>; ++i) top = magnitudes[i] > top ? magnitudes[i] : top;
    return top;
  }

  // Calls body(p, strip, part, whether on the nodes) to cover this member's values, with the present logits.
  template <class F>
  void for_coupled(const Team& team, F body) {
    if constexpr (kHasNodes) {
      V gap{};
      for (Int p = 0; p < P && nodes.enabled; ++p)
        for (Int strip = 0; strip < strips; ++strip) gap = larger(gap, Softmax(*this, p, strip).gap());
      if (nodes.serve(top_lane(gap))) {
        for (Int p = 0; p < P; ++p)
          for (Int strip = 0; strip < strips; ++strip) body(p, strip, Range{}, std::true_type());
        return;
      }
    }
    for_strips(team, [&](Int p, Int strip, Range part) { body(p, strip, part, std::false_type()); });
  }

  // Sets sums, s and v for every iteration. A plain backward reads the sums that the forward saved.
  void forward(Int t, const Team& team) {
    const Int F = states();
    for (Int k = 0; k < iterations; ++k) {
      N* mine = sums + k * size;
      if (call.order != kBackward) {
        for (Int i = 0; i < size; ++i) mine[i] = N{};
        if (k) {
          scale(v + (k - 1) * P * F, logits);
          for_coupled(team, [&](Int p, Int strip, Range part, auto on_nodes) {
            add_sums<decltype(on_nodes)::value>(t, p, strip, part, mine);
          });
        } else {
          for_strips(team, [&](Int p, Int strip, Range part) { add_uniform_sums(t, p, strip, part, mine); });
        }
        team.sum(mine, size);
      }
      if constexpr (!kDual) exchange_saved(t, k, team);
      D *s_k = s + k * P * F, *v_k = v + k * P * F;
      project(mine, s_k);
      for (Int p = 0; p < P; ++p) {
        const Squash<D> squash(s_k + p * F, F);
        for (Int i = p * F; i < (p + 1) * F; ++i) v_k[i] = s_k[i] * squash.factor;
      }
    }
    S* output = at<S>(call.output, t);
    for (Int i = 0; i < P * F && output && team.leads(); ++i)
      output[i] = result((v[(iterations - 1) * P * F + i] + 1.0) * 0.5);
  }

  void exchange_saved(Int t, Int k, const Team& team) {
    for (Int p = 0; p < P; ++p)
      for (Int n = 0; n < states(); ++n) {
        S* saved = at<S>(call.saved, t, ((p * iterations + k) * states() + n) * C);
        V* mine = sums + k * size + (p * states() + n) * strips;
        for (Int strip = 0, c = 0; strip < strips; ++strip, c += kLanes<S>) {
          if (call.order == kBackward) mine[strip] = load(saved + c, C - c);
          else if (team.leads() && fold == 1) store(saved + c, mine[strip], C - c);
        }
        if (call.order == kForward && team.leads() && fold > 1)
          for (Int c = 0; c < C; ++c) saved[c] = channel(mine, c);
      }
  }

  void backward(Int t, const Team& team) {
    const Int F = states();
    if (S* dx = at<S>(call.input_grads[0], t)) {
      const Range mine = team.share(taps.lines);
      clear(dx + mine.begin * taps.width * C, mine.size() * taps.width * C);
    }
    for (Int i = 0; i < P * F; ++i) dv[i] = D{} + 0.5 * at<S>(call.grad, t)[i];
    for (Int k = iterations - 1; k >= 0; --k) {
      for (Int p = 0; p < P; ++p) {  // from the gradient of v to that of s, in place
        const D* s_p = s + (k * P + p) * F;
        const Squash<D> squash(s_p, F);
        D along{};
        for (Int n = 0; n < F; ++n) along += s_p[n] * dv[p * F + n];
        for (Int n = 0; n < F; ++n) dv[p * F + n] = dv[p * F + n] * squash.factor + s_p[n] * (along * squash.slope);
      }
      if (team.leads()) add_to_dweight(dv, sums + k * size);
      scale(dv, dsums);
      if (k == 0) break;
      scale(v + (k - 1) * P * F, logits);
      dlogits.zero();
      for_coupled(team, [&](Int p, Int strip, Range part, auto on_nodes) {
        add_gradients<decltype(on_nodes)::value>(t, p, strip, part);
      });
      team.sum<N>(dlogits, size);
      if (team.leads()) add_to_dweight(v + (k - 1) * P * F, dlogits);
      project(dlogits, dv);
    }
    if (!call.input_grads[0].data) return;
    for_strips(team, [&](Int p, Int strip, Range part) { add_uniform(t, p, strip, part); });
    if constexpr (kHasNodes)
      if (nodes.has_gradients) nodes.spread();
  }

  // into[p, n, c] = weight[p, n, c] * factors[p, n]
  void scale(const D* factors, N* into) const {
    for (Int i = 0; i < P * states(); ++i)
      for (Int j = i * strips; j < (i + 1) * strips; ++j) into[j] = weight[j] * cast<S>(factors[i]);
  }

  // into[p, n] = sum over c of weight[p, n, c] * array[p, n, c]
  void project(const N* array, D* into) const {
    for (Int i = 0; i < P * states(); ++i) {
      N sum{};
      for (Int j = i * strips; j < (i + 1) * strips; ++j) sum += weight[j] * array[j];
      into[i] = cast<double>(total(sum));
    }
  }

  void add_to_dweight(const D* factors, const N* array) {
    for (Int i = 0; i < P * states(); ++i)
      for (Int j = i * strips; j < (i + 1) * strips; ++j) dweight[j] += array[j] * cast<S>(factors[i]);
  }

  template <class F>
  void for_strips(const Team& team, F body) const {
    const Range mine = team.share(taps.lines);
    for (Int line = mine.begin; line < mine.end; line += taps.block)
      for (Int p = 0; p < P; ++p)
        for (Int strip = 0; strip < strips; ++strip) body(p, strip, Range{line, least(line + taps.block, mine.end)});
  }

  // Calls body(offset in x, lanes) for each vector of one strip of channels that position p sees.
  template <class F>
  DCN_INLINE void for_vectors(Int p, Int strip, Range part, F body) const {
    const Int C = this->C, fold = this->fold, first = strip * kLanes<S>, step = fold * taps.x.step * C;
    taps.for_runs(p, part, [&](Int pixel, Int count) DCN_LAMBDA {
      for (Int offset = pixel * C + first; count > 0; count -= fold, offset += step)
        body(offset, least(count, fold) * C - first);
    });
  }

  DCN_INLINE Int index(Int p, Int n, Int strip) const { return (p * states() + n) * strips + strip; }

  // softmax_n(u * a[n]) for one position and strip.
  struct Softmax {
    N a[kRoom];
    V top, bottom, gaps[kRoom];
    bool mild;  // whether the logits lie so close that they can be taken from the first, and not from the largest
    const Int F;

    DCN_INLINE Softmax(const CapsuleRoute& route, Int p, Int strip) : F(route.states()) {
      top = bottom = value(route.logits[route.index(p, 0, strip)]);
      for (Int n = 0; n < F; ++n) {
        a[n] = route.logits[route.index(p, n, strip)];
        top = larger(top, value(a[n]));
        bottom = smaller(bottom, value(a[n]));
        gaps[n] = (value(a[n]) - value(a[0])) * S(kLog2E);
      }
      const V excess = larger(V{}, gap() * route.largest - kMildSpread);
      mild = zero_lanes(excess) == zero_lanes(V{});
    }

    DCN_INLINE V gap() const { return top - bottom; }

    DCN_INLINE void operator()(N u, N (&coupling)[kRoom]) const {
      const Int F = kStates ? kStates : this->F;
      V powers[kRoom];
      if (mild) {
        powers[0] = splat<S>(1);
        for (Int n = 1; n < F; ++n) powers[n] = exp2_in_range(value(u) * gaps[n]);
      } else {
        const V peak = value(u) > V{} ? top : bottom, scaled = value(u) * S(kLog2E);
        for (Int n = 0; n < F; ++n) powers[n] = exp2(scaled * (value(a[n]) - peak));
      }
      V sum = powers[0];
      for (Int n = 1; n < F; ++n) sum += powers[n];
      const V inverse = 1 / sum;
      if constexpr (kDual) {
        V mean{};
        for (Int n = 0; n < F; ++n) {
          coupling[n] = {powers[n] * inverse, result(u * a[n])};
          mean += coupling[n].value * coupling[n].tangent;
        }
        for (Int n = 0; n < F; ++n) coupling[n].tangent = coupling[n].value * (coupling[n].tangent - mean);
      } else {
        for (Int n = 0; n < F; ++n) coupling[n] = powers[n] * inverse;
      }
    }
  };

  template <bool kOnNodes>
  __attribute__((noinline)) void add_sums(Int t, Int p, Int strip, Range part, N* into) const {
    const Int F = states();
    const Softmax softmax(*this, p, strip);
    N sum[kRoom] = {};
    const auto add = [&](N u, N weight) DCN_LAMBDA {
      N coupling[kRoom];
      softmax(u, coupling);
      for (Int n = 0; n < F; ++n) sum[n] += weight * coupling[n];
    };
    if constexpr (kOnNodes) {
      for (int j = 0; j < kNodes; ++j) add(nodes.node(j), nodes.weights_of(p, strip)[j]);
    } else {
      const Input<S, kDual> x(call, 0, t);
      for_vectors(p, strip, part, [&](Int offset, Int lanes) DCN_LAMBDA {
        const N u = x(offset, lanes);
        add(u, u);
      });
    }
    for (Int n = 0; n < F; ++n) into[index(p, n, strip)] += sum[n];
  }

  __attribute__((noinline)) void add_uniform_sums(Int t, Int p, Int strip, Range part, N* into) const {
    const Input<S, kDual> x(call, 0, t);
    N sum{};
    for_vectors(p, strip, part, [&](Int offset, Int lanes) DCN_LAMBDA { sum += x(offset, lanes); });
    for (Int n = 0; n < states(); ++n) into[index(p, n, strip)] += sum * (S(1) / states());
  }

  // From dsums to dlogits and dx, through one iteration's softmax.
  template <bool kOnNodes>
  __attribute__((noinline)) void add_gradients(Int t, Int p, Int strip, Range part) {
    const Int F = states();
    const Softmax softmax(*this, p, strip);
    N upstream[kRoom], sum[kRoom] = {};
    for (Int n = 0; n < F; ++n) upstream[n] = dsums[index(p, n, strip)];
    const auto gradient = [&](N u, N weight) DCN_LAMBDA {
      const N square = weight * u;
      N coupling[kRoom], mean{}, through{};
      softmax(u, coupling);
      for (Int n = 0; n < F; ++n) mean += coupling[n] * upstream[n];
      for (Int n = 0; n < F; ++n) {
        const N spread = coupling[n] * (upstream[n] - mean);
        sum[n] += square * spread;
        through += softmax.a[n] * spread;
      }
      return mean + u * through;
    };
    if constexpr (kOnNodes) {
      N* into = nodes.gradients_of(p, strip);
      for (int j = 0; j < kNodes; ++j) into[j] += gradient(nodes.node(j), nodes.weights_of(p, strip)[j]);
    } else {
      const Input<S, kDual> x(call, 0, t);
      S* dx = at<S>(call.input_grads[0], t);
      for_vectors(p, strip, part, [&](Int offset, Int lanes) DCN_LAMBDA {
        const N u = x(offset, lanes), own = gradient(u, u);
        if (dx) store(dx + offset, load(dx + offset, lanes) + result(own), lanes);
      });
    }
    for (Int n = 0; n < F; ++n) dlogits[index(p, n, strip)] += sum[n];
  }

  // From dsums to dx, through the first iteration's uniform coupling.
  void add_uniform(Int t, Int p, Int strip, Range part) {
    S* dx = at<S>(call.input_grads[0], t);
    V mean{};
    for (Int n = 0; n < states(); ++n) mean += result(dsums[index(p, n, strip)]) / S(states());
    for_vectors(p, strip, part,
                [&](Int offset, Int lanes) DCN_LAMBDA { store(dx + offset, load(dx + offset, lanes) + mean, lanes); });
  }

  const Call& call;
  const Taps taps;
  const Int C, P, iterations, fold /* pixels in a vector */, strips /* vectors in a pixel */, size;
  Zeros<N> weight, dweight, sums, dsums, logits, dlogits;  // [P, F, strips]; sums has that for each iteration
  Scratch<D> s, v, dv;
  Nodes<S, kDual> nodes;
  S largest = 0;
};

template <class S, bool kDual>
void run(const Call& call) {
  const Int *x = call.inputs[0].size, *weight = call.inputs[1].size;
  const double work =
      16.0 * x[0] * x[1] * x[2] * x[3] * vectors<S>(x[4]) * weight[1] * weight[2] * call.option("iterations");
  parallel(call, work, [&](const Team& team) {
    if constexpr (sizeof(S) == 4) switch (weight[2]) {
        case 2: return CapsuleRoute<S, kDual, 2>(call).run(team);
        case 3: return CapsuleRoute<S, kDual, 3>(call).run(team);
      }
    weight[2] == 4 ? CapsuleRoute<S, kDual, 4>(call).run(team) : CapsuleRoute<S, kDual, 0>(call).run(team);
  });
}

}  // namespace

DCN_DUAL_OP(capsule_route, run)

}  // namespace dcn::DCN_ISA
