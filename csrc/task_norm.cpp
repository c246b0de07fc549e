// x [T, N, H, W, C], weight and bias [T, C] -> pool(activation(norm(x))), saving the moments [T, 2, C].
//
// Channels lie in the vector lanes. Where they fill them badly, `fold` pixels are taken as one longer row, and the
// per-channel arrays repeat to match. Each run of `group` channels shares its moments.
#include "common/pool.h"
#include "common/team.h"

namespace dcn::DCN_ISA {
namespace {

constexpr Int kBlockRows = 256;  // summed apart before they join the total
constexpr Int kPilots = 16;

template <class S, bool kDual, Activation kActivation>
class TaskNorm {
  using V = Vec<S>;
  using N = Number<V, kDual>;
  static constexpr Int lanes = kLanes<S>;

  // What the sweeps know of a vector of channels. z = (x - mean) * scale + bias.
  struct Channels {
    N mean, scale, bias;
    N offset, slope;  // dx = dz * scale - offset - (x - mean) * slope, for the samples that give the moments

    // A scale that does not move adds nothing to the tangent, even where x is infinite.
    DCN_INLINE N affine(N centred) const {
      N z = centred * scale + bias;
      if constexpr (kDual) z.tangent = scale.tangent == 0 ? centred.tangent * scale.value + bias.tangent : z.tangent;
      return z;
    }
  };

 public:
  explicit TaskNorm(const Call& call)
      : call(call), samples(call.inputs[0].size[1]), area(call.inputs[0].size[2] * call.inputs[0].size[3]),
        C(call.inputs[0].size[4]), counted(Int(call.option("samples")) * area), group(call.option("group")),
        eps(call.option("eps")), negative_slope(call.option("negative_slope")),
        pool(static_cast<Pool>(static_cast<int>(call.option("pool")))),
        windows(pool, call.inputs[0].size[2], call.inputs[0].size[3]), fold(choose_fold()),
        strips(vectors<S>(fold * C)), channels(strips), sums(2 * strips), block(2 * strips), weight(strips),
        variance(strips), inverse(strips), row(strips) {}

  void run(Int t, const Team& team) {
    const Input<S, kDual> x(call, 0, t);
    set_moments(t, x, team);
    repeat(Input<S, kDual>(call, 1, t), weight);
    repeat(Input<S, kDual>(call, 2, t), row);
    for (Int i = 0; i < strips; ++i) channels[i].scale = weight[i] * inverse[i], channels[i].bias = row[i];

    S* output = at<S>(call.output, t);
    if (output)
      sweep(
          x, nullptr, team, [=](const Place& at, N y) DCN_LAMBDA { store(output + at.offset, result(y), at.lanes); },
          Skip{});
    S *dx = at<S>(call.input_grads[0], t), *dweight = at<S>(call.input_grads[1], t),
      *dbias = at<S>(call.input_grads[2], t);
    const S* grad = at<S>(call.grad, t);
    if (dweight || dbias || (dx && counted)) {
      N* block = this->block;
      sums.zero();
      sweep(x, grad, team, Skip{}, [=](const Place& at, N centred, N dz) DCN_LAMBDA {
        block[2 * at.strip] += dz;
        block[2 * at.strip + 1] += dz * centred;
      });
      finish_sums(team);
      for (Int i = 0, c = 0; i < strips; ++i, c += lanes) {
        const N shift_grad = sums[2 * i], scale_grad = sums[2 * i + 1] * inverse[i];
        if (dbias && c < C && team.leads()) store(dbias + c, result(shift_grad), C - c);
        if (dweight && c < C && team.leads()) store(dweight + c, result(scale_grad), C - c);
        const N share = channels[i].scale * (S(1) / most(counted, 1));
        sums[2 * i] = share * shift_grad, sums[2 * i + 1] = share * scale_grad * inverse[i];
      }
      average_groups();
      for (Int i = 0; i < strips; ++i) channels[i].offset = sums[2 * i], channels[i].slope = sums[2 * i + 1];
    }
    if (!dx) return;
    const Channels* known = channels;
    sweep(x, grad, team, Skip{}, [=](const Place& at, N centred, N dz) DCN_LAMBDA {
      const Channels& own = known[at.strip];
      const N direct = dz * own.scale;
      store(dx + at.offset, result(at.counted ? direct - own.offset - centred * own.slope : direct), at.lanes);
    });
  }

 private:
  struct Place {
    Int offset, lanes, strip;
    bool counted;
  };
  struct Skip {
    template <class... A>
    DCN_INLINE void operator()(const A&...) const {}
  };

  // Enough pixels for whole vectors, and for several sums in flight, if there are many.
  Int choose_fold() const {
    Int fold = 1;
    while (pool == kNoPool && (fold * C % lanes || fold * C < 4 * lanes) && fold * C < 16 * lanes &&
           16 * fold <= samples * area)
      fold *= 2;
    return fold;
  }

  void repeat(const Input<S, kDual>& from, N* into) const {
    if (fold == 1)
      for (Int i = 0; i < strips; ++i) into[i] = from(i * lanes, C - i * lanes);
    else
      for (Int c = 0; c < fold * C; ++c) set_element(into, c, from[c % C]);
  }

  // Calls body(place) on this member's share of the pixels from `begin` to `end`.
  template <class F>
  DCN_INLINE void for_vectors(Int begin, Int end, const Team& team, F body) {
    const Range mine = team.share(ceil_div(end - begin, fold));
    const Int width = fold * C;
    const bool in_moments = begin < counted;
    for (Int first = mine.begin; first < mine.end; first += kBlockRows) {
      const Int stop = least((begin + least(first + kBlockRows, mine.end) * fold), end) * C;
      for (Int start = (begin + first * fold) * C; start < stop; start += width)
        for (Int c = 0, strip = 0, length = least(width, stop - start); c < length; c += lanes, ++strip)
          body(Place{start + c, length - c, strip, in_moments});
      flush();
    }
  }

  void flush() {
    for (Int i = 0; i < 2 * strips; ++i) sums[i] += block[i], block[i] = N{};
  }

  // Sums over the team and over the pixels of a row, and repeats the result along the row.
  void finish_sums(const Team& team) {
    team.sum<N>(sums, 2 * strips);
    for (Int which = 0; which < 2 && fold > 1; ++which) {
      for (Int i = 0; i < strips; ++i) row[i] = sums[2 * i + which];
      for (Int c = 0; c < C; ++c) {
        Number<S, kDual> sum{};
        for (Int i = c; i < fold * C; i += C) sum += element<N>(row, i);
        for (Int i = c; i < fold * C; i += C) set_element(row.data(), i, sum);
      }
      for (Int i = 0; i < strips; ++i) sums[2 * i + which] = row[i];
    }
  }

  void average_groups() {
    for (Int which = 0; which < 2 && group > 1; ++which) {
      for (Int i = 0; i < strips; ++i) row[i] = sums[2 * i + which];
      for (Int first = 0; first < fold * C; first += group) {
        Number<S, kDual> sum{};
        for (Int c = first; c < first + group; ++c) sum += element<N>(row, c);
        for (Int c = first; c < first + group; ++c) set_element(row.data(), c, sum * (S(1) / group));
      }
      for (Int i = 0; i < strips; ++i) sums[2 * i + which] = row[i];
    }
  }

  // Sets the means and `inverse`, the reciprocal of the deviation.
  void set_moments(Int t, const Input<S, kDual>& x, const Team& team) {
    S* saved = at<S>(call.saved, t);
    if (call.order == kForward) measure(x, saved, team);
    else if (counted) read_saved(saved);
    if (kDual && counted && x.tangents) {  // about the exact mean, the values stay as they are
      centred_sums(x, team);
      if constexpr (kDual)
        for (Int i = 0; i < strips; ++i)
          channels[i].mean.tangent = sums[2 * i].tangent / S(counted),
          variance[i].tangent = sums[2 * i + 1].tangent / S(counted);
    }
    for (Int i = 0; i < strips; ++i) {
      V root = splat<S>(1);
      for (Int lane = 0; lane < lanes && counted; ++lane)
        root[lane] = 1 / S(__builtin_sqrt(value(variance[i])[lane] + eps));
      inverse[i] = chain(variance[i], root, counted ? root * root * root * S(-0.5) : V{});
    }
  }

  void read_saved(const S* saved) {
    Input<S, kDual> moments(call, 0);
    moments.values = saved, moments.tangents = nullptr;
    repeat(moments, row);
    for (Int i = 0; i < strips; ++i) channels[i].mean = row[i];
    moments.values += C;
    repeat(moments, variance);
  }

  // Finds and saves the moments, in one sweep about the mean of a few pixels, so that an offset does not cancel them.
  void measure(const Input<S, kDual>& x, S* saved, const Team& team) {
    if (!counted) return team.leads() ? clear(saved, 2 * C) : void();
    sums.zero();
    for (Int i = 0; i < kPilots; ++i)
      for (Int c = 0; c < C && team.leads(); c += lanes)
        sums[2 * (c / lanes)] += x(scattered(i, counted) * C + c, C - c);
    finish_sums(team), average_groups();
    for (Int i = 0; i < strips; ++i) channels[i].mean = sums[2 * i] * (S(1) / kPilots);
    centred_sums(x, team);
    for (Int i = 0, c = 0; i < strips; ++i, c += lanes) {
      const V shift = value(sums[2 * i]) / S(counted);
      channels[i].mean += shift;
      variance[i] = N{} + larger(V{}, value(sums[2 * i + 1]) / S(counted) - shift * shift);
      if (c >= C || !team.leads()) continue;
      store(saved + c, value(channels[i].mean), C - c);
      store(saved + C + c, value(variance[i]), C - c);
    }
  }

  // Sets `sums` to those of x - mean and of its square.
  void centred_sums(const Input<S, kDual> x, const Team& team) {
    N* block = this->block;
    const Channels* known = channels;
    sums.zero();
    for_vectors(0, counted, team, [=](const Place& at) DCN_LAMBDA {
      const N centred = linear(x(at.offset, at.lanes) - known[at.strip].mean,
                               [&](V part) DCN_LAMBDA { return keep_first(part, at.lanes); });
      block[2 * at.strip] += centred;
      block[2 * at.strip + 1] += centred * centred;
    });
    finish_sums(team), average_groups();
  }

  // Calls on_output(place in the output, y) and on_input(place in x, x - mean, the gradient of z) all over the task.
  template <class Output, class Inputs>
  __attribute__((noinline)) void sweep(const Input<S, kDual> x, const S* grad, const Team& team, Output on_output,
                                       Inputs on_input) {
    constexpr bool backward = !std::is_same_v<Inputs, Skip>;
    const Channels* known = channels;
    const S negative_slope = this->negative_slope;
    if (pool == kNoPool) {
      for (Int part = 0; part < 2; ++part)
        for_vectors(part ? counted : 0, part ? samples * area : counted, team, [=](const Place& at) DCN_LAMBDA {
          const Channels& own = known[at.strip];
          const N centred = x(at.offset, at.lanes) - own.mean;
          const auto activated = activate(kActivation, own.affine(centred), negative_slope);
          on_output(at, activated.output);
          if constexpr (backward) on_input(at, centred, activated.slope * load(grad + at.offset, at.lanes));
        });
      return;
    }
    const Int C = this->C;
    const Pool pool = this->pool;
    const Range mine = team.share(samples * windows.lines());
    for (Int index = mine.begin; index < mine.end; ++index) {
      const Int n = index / windows.lines(), first = n * area, first_out = n * windows.out_height * windows.out_width;
      const bool in_moments = first < counted;
      windows.for_line(index % windows.lines(), [&](const Int(&pixels)[4], Int out) DCN_LAMBDA {
        for (Int c = 0, strip = 0; c < C; c += lanes, ++strip) {
          const Channels& own = known[strip];
          N centred[4];
          Activated<N> inputs[4];
          V shares[4];
          DCN_UNROLL
          for (int i = 0; i < 4; ++i) {
            centred[i] = x((first + pixels[i]) * C + c, C - c) - own.mean;
            inputs[i] = activate(kActivation, own.affine(centred[i]), negative_slope);
          }
          pool_shares(pool, inputs, shares);
          const Int offset = (first_out + out) * C + c;
          if (out >= 0) on_output(Place{offset, C - c, strip, in_moments}, pooled<true>(inputs, shares));
          if constexpr (backward) {
            const V upstream = out < 0 ? V{} : load(grad + offset, C - c);
            DCN_UNROLL
            for (int i = 3; i >= 0; --i)
              on_input(Place{(first + pixels[i]) * C + c, C - c, strip, in_moments}, centred[i],
                       inputs[i].slope * (upstream * shares[i]));
          }
        }
      });
      if (backward && (index % 8 == 7 || index == mine.end - 1)) flush();
    }
  }

  const Call& call;
  const Int samples, area, C, counted /* the pixels that give the moments */, group;
  const S eps, negative_slope;
  const Pool pool;
  const Windows windows;
  const Int fold, strips;
  Zeros<Channels> channels;
  Zeros<N> sums, block;  // two for each strip
  Zeros<N> weight, variance, inverse, row;
};

template <class S, bool kDual, Activation kActivation>
void run_tasks(const Call& call, const Team& all) {
  TaskNorm<S, kDual, kActivation> norm(call);
  // Teams take the tasks that would leave threads waiting. A replay gives threads their own only if they divide better.
  const Int tasks = call.inputs[0].size[0];
  const Int shared = tasks > all.size && ceil_div(tasks, all.size) * all.size > 1.15 * tasks ? tasks % all.size : 0;
  all.for_tasks(tasks - shared, [&](Int t, const Team& team) { norm.run(t, team); });
  if (shared) all.for_tasks(shared, [&](Int t, const Team& team) { norm.run(tasks - shared + t, team); });
}

template <class S, bool kDual>
void run(const Call& call) {
  const Int* x = call.inputs[0].size;
  parallel(call, 16.0 * x[0] * x[1] * x[2] * x[3] * x[4] / kLanes<S>, [&](const Team& all) {
    if (call.option("activation") == kRelu) run_tasks<S, kDual, kRelu>(call, all);
    else if (call.option("activation") == kElu) run_tasks<S, kDual, kElu>(call, all);
    else if (call.option("activation") == kLeakyRelu) run_tasks<S, kDual, kLeakyRelu>(call, all);
    else if (call.option("activation") == kSwish) run_tasks<S, kDual, kSwish>(call, all);
    else run_tasks<S, kDual, kNoActivation>(call, all);
  });
}

}  // namespace

DCN_DUAL_OP(task_norm, run)

}  // namespace dcn::DCN_ISA
