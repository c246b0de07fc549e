// A few weighted nodes that stand in for all the values that routing sums over.
//
// For each position and channel, routing sums u * f(u) over the values u that the tap sees, and its gradient is some
// g(u). If the logits vary little over the values' range, f and g equal their interpolants through 16 Chebyshev nodes
// to within float32's rounding. Then they are needed at the nodes alone, and one pass over the input serves all the
// positions and iterations.
#pragma once

#include "capsule_taps.h"
#include "common/dual.h"

namespace dcn::DCN_ISA {

constexpr int kNodes = 16;

template <class S, bool kDual>
class Nodes {
  using V = Vec<S>;
  using N = Number<V, kDual>;

 public:
  // They are never used unless `allowed`, nor where a task has too few pixels to gain.
  Nodes(const Call& call, const Taps& taps, bool allowed)
      : enabled(allowed && taps.lines * taps.width >= kLeastPixels && most(taps.y.taps, taps.x.taps) <= kMostTaps),
        call(call), taps(taps), C(call.inputs[1].size[0]), P(call.inputs[1].size[1]), strips(vectors<S>(C)),
        rows(taps.y, enabled), columns(taps.x, enabled), regions(rows.count * columns.count),
        weights(enabled * P * strips * kNodes), gradients(weights.size()), series(regions * kNodes),
        partial(series.size()) {
    for (int j = 0; j < kNodes && enabled; ++j) {
      const double t = __builtin_cos(kPi * (j + 0.5) / kNodes);
      double before = 1, now = t;
      unit[j] = t, basis[j][0] = S(1) / kNodes;
      for (int k = 1; k < kNodes; ++k) basis[j][k] = now * 2 / kNodes, advance(before, now, 2 * t);
    }
  }

  // Starts on some lines of task t, whose values lie from `low` to `high`.
  void begin(Int t, Range lines, S low, S high) {
    task = t, mine = lines, centre = (high + low) / 2, radius = (high - low) / 2;
    has_weights = has_gradients = false;
  }

  // Whether they serve for logits u * a[n], where a channel's a[n] differ by at most `gap`. If so they get ready.
  bool serve(S gap) {
    if (!enabled || !(gap * radius >= kLeastSpread && gap * radius <= kMostSpread)) return false;
    for (Int strip = 0; strip < strips && !has_weights; ++strip) weigh(strip);
    return has_weights = true;
  }

  DCN_INLINE N node(int j) const { return N{} + splat<S>(centre + radius * unit[j]); }

  // The sum of u * f(u) is that of weight[j] * f(node(j)).
  const N* weights_of(Int p, Int strip) const { return weights + (p * strips + strip) * kNodes; }

  // Add g(node(j)) to these, and `spread` adds g(u) to the gradient of each u.
  N* gradients_of(Int p, Int strip) {
    if (!has_gradients) gradients.zero();
    has_gradients = true;
    return gradients + (p * strips + strip) * kNodes;
  }

  void spread() const {
    S* dx = at<S>(call.input_grads[0], task);
    for (Int strip = 0; strip < strips; ++strip) {
      series.zero();
      for (Int p = 0; p < P; ++p) {
        N terms[kNodes] = {};
        for (int j = 0; j < kNodes; ++j) DCN_UNROLL
        for (int k = 0; k < kNodes; ++k) terms[k] += gradients[(p * strips + strip) * kNodes + j] * basis[j][k];
        for_regions(p, [&](N* region) DCN_LAMBDA { add(region, terms); });
      }
      for_values(strip, mine, [&](N, N t, Int region, Int offset, Int lanes) DCN_LAMBDA {
        const N *terms = series + region * kNodes, twice = t + t;
        N before = N{} + splat<S>(1), now = t, sum = terms[0];
        DCN_UNROLL
        for (int k = 1; k < kNodes; ++k) sum += terms[k] * now, advance(before, now, twice);
        store(dx + offset, load(dx + offset, lanes) + result(sum), lanes);
      });
    }
  }

  const bool enabled;
  bool has_gradients = false;

 private:
  static constexpr double kPi = 3.14159265358979323846;
  static constexpr Int kLeastPixels = 64, kMostTaps = 7;
  // The softmax has no pole within pi / spread of the interval, so at a spread of 2 its series falls by 3.4 a term.
  // Under the least spread, its slope would be lost in the rounding at the nodes.
  static constexpr S kLeastSpread = 1.0 / 64, kMostSpread = 2;

  // One step of Chebyshev's recurrence.
  template <class T>
  static DCN_INLINE void advance(T& before, T& now, T twice) {
    const T next = twice * now - before;
    before = now, now = next;
  }

  static DCN_INLINE void add(N* to, const N* from) {
    DCN_UNROLL
    for (int k = 0; k < kNodes; ++k) to[k] += from[k];
  }

  // Sums u * T_k(t) in each region, and from those finds the weights of each position.
  void weigh(Int strip) const {
    series.zero();
    for (Int line = mine.begin; line < mine.end; line += taps.block) {
      partial.zero();
      const Range part{line, least(line + taps.block, mine.end)};
      for_values(strip, part, [&](N u, N t, Int region, Int, Int) DCN_LAMBDA {
        N *sums = partial + region * kNodes, before = u, now = u * t;
        const N twice = t + t;
        sums[0] += u;
        DCN_UNROLL
        for (int k = 1; k < kNodes; ++k) sums[k] += now, advance(before, now, twice);
      });
      for (Int i = 0; i < series.size(); ++i) series[i] += partial[i];
    }
    for (Int p = 0; p < P; ++p) {
      N sums[kNodes] = {};
      for_regions(p, [&](N* region) DCN_LAMBDA { add(sums, region); });
      for (int j = 0; j < kNodes; ++j) {
        N weight{};
        DCN_UNROLL
        for (int k = 0; k < kNodes; ++k) weight += sums[k] * basis[j][k];
        weights[(p * strips + strip) * kNodes + j] = weight;
      }
    }
  }

  // Calls body(u, u scaled to [-1, 1], region, offset in x, lanes) for each pixel of some lines.
  template <class F>
  DCN_INLINE void for_values(Int strip, Range part, F body) const {
    const Input<S, kDual> x(call, 0, task);
    const Int width = taps.width, lanes = C - strip * kLanes<S>;
    const S centre = this->centre, scale = 1 / radius;
    for (Int line = part.begin; line < part.end; ++line) {
      const Int first = rows.kind[line % taps.y.size] * columns.count;
      for (Int column = 0; column < width; ++column) {
        const Int offset = (line * width + column) * C + strip * kLanes<S>;
        const N u = x(offset, lanes);
        body(u, (u - centre) * scale, first + columns.kind[column], offset, lanes);
      }
    }
  }

  // Calls body(its series) for each region that position p sees.
  template <class F>
  DCN_INLINE void for_regions(Int p, F body) const {
    for (Int i = 0; i < rows.count; ++i)
      for (Int j = 0; j < columns.count; ++j)
        if (rows.sees(p / taps.x.taps, i) && columns.sees(p % taps.x.taps, j))
          body(series + (i * columns.count + j) * kNodes);
  }

  // The places along one axis, sorted into kinds by which taps see them.
  struct Kinds {
    Zeros<int> kind;
    Int count = 0;
    int seen_by[1 << kMostTaps];

    Kinds(const Axis& axis, bool enabled) : kind(enabled ? axis.size : 0) {
      for (Int tap = 0; tap < axis.taps && enabled; ++tap)
        for (Int j = 0; j < axis.count; ++j)
          if (const Int i = axis.origin + j * axis.step + tap * axis.gap; i >= 0 && i < axis.size) kind[i] |= 1 << tap;
      for (Int i = 0; i < kind.size(); ++i) {
        Int found = 0;
        while (found < count && seen_by[found] != kind[i]) ++found;
        if (found == count) seen_by[count++] = kind[i];
        kind[i] = found;
      }
    }

    bool sees(Int tap, Int index) const { return seen_by[index] >> tap & 1; }
  };

  const Call& call;
  const Taps& taps;
  const Int C, P, strips;
  const Kinds rows, columns;
  const Int regions;                      // of pixels that the same positions see
  const Scratch<N> weights, gradients;    // [P, strips, nodes]
  const Scratch<N> series, partial;       // [regions, terms], of one strip
  S unit[kNodes], basis[kNodes][kNodes];  // the nodes in [-1, 1], and each one's Lagrange polynomial as a series
  Int task = 0;
  Range mine{};
  S centre = 0, radius = 0;
  bool has_weights = false;
};

}  // namespace dcn::DCN_ISA
