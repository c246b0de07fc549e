// x [T, N, H, W, C], weight [T, kh, kw, O, C], bias [T, O] -> [T, N, H', W', O].
// It is bilinear, so three contractions give every order. Each runs on `FewPixels` if the filters outweigh the images,
// on `Thin` or `Linear` if they are 1x1, on `Winograd` where that pays, or else on `Direct`.
#include "common/few_pixels.h"
#include "common/linear.h"
#include "common/thin.h"
#include "common/winograd.h"

namespace dcn::DCN_ISA {
namespace {

enum { kX, kWeight, kBias };

constexpr Int kChunkPixels = 256;

// Any convolution, as products of patches and filters.
template <class S>
class Direct {
 public:
  Direct(Int images, const Axis& y, const Axis& x, Int channels, Int outputs, Int chunk_pixels)
      : patches(images, y, x, channels, chunk_pixels), block(patches.max_pixels() * padded<S>(least(outputs, kPanel))) {
  }

  void convolve(const S* source, const S* panel, S* output, Int pixel_step, Int width, Start<S> start,
                const Team& team) {
    patches.for_chunks(source, team, [&](const auto& chunk) {
      multiply(chunk.pixels, panel, width, output + patches.first_pixel(chunk) * pixel_step, pixel_step, start);
    });
  }

  void multiply(Int pixels, const S* panel, Int width, S* output, Offsets targets, Start<S> start = {}) const {
    gemm<S>({pixels, width, patches.depth(), patches.data(), patches.pixel_offsets(), patches.tap_offsets(), panel,
             padded<S>(width), output, targets, start});
  }

  void filter_grad(const S* source, const S* grad, Int pixel_step, Int width, S* panel, const Team& team) {
    const Int step = padded<S>(width);
    bool started = false;
    patches.for_chunks(source, team, [&](const auto& chunk) {
      copy_padded<S>(grad + patches.first_pixel(chunk) * pixel_step, pixel_step, block, step, chunk.pixels, width);
      gemm<S>({patches.depth(), step, chunk.pixels, patches.data(), patches.tap_offsets(), patches.pixel_offsets(),
               block, step, panel, step, Start<S>::adding(started)});
      started = true;
    });
    if (!started) clear(panel, patches.depth() * step);
  }

  Patches<S> patches;

 private:
  Scratch<S> block;
};

// The input pixels first, first + stride, ... of one axis get their gradient from a convolution of the output's
// gradient, with a stride of 1, by the kernel's taps tap, tap - tap_step, ...
struct Phase {
  Axis axis;
  Int first, tap, tap_step;

  Phase(const Axis& forward, Int first)
      : axis{forward.count, ceil_div(forward.size - first, forward.step), 1, 0, 0, 1}, first(first), tap(0),
        tap_step(1) {
    for (Int k = forward.taps - 1; k >= 0; --k) {
      const Int distance = first - forward.origin - k * forward.gap;
      if (distance % forward.step) continue;
      if (axis.taps == 0) tap = k, axis.origin = distance / forward.step;
      if (axis.taps == 1) tap_step = tap - k, axis.gap = distance / forward.step - axis.origin;
      ++axis.taps;
    }
  }
};

template <class S>
class TaskConv2d {
 public:
  explicit TaskConv2d(const Call& call)
      : call(call), T(call.inputs[kX].size[0]), N(call.inputs[kX].size[1]), C(call.inputs[kX].size[4]),
        O(call.inputs[kWeight].size[3]), y(Axis::of(call, 0)), x(Axis::of(call, 1)), taps(y.taps * x.taps) {
    if (!y.pointwise() || !x.pointwise()) return;
    y.size = y.count = N * y.size * x.size;  // one column of pixels, which divides anywhere
    N = x.size = x.count = 1;
  }

  double work() const { return 1.0 * T * (pixels() + 8) * taps * C * vectors<S>(O); }

  void run(const Team& team) const {
    const Tensor* inputs = call.inputs;
    if (call.order == kForward) return forward(inputs[kX], inputs[kWeight], inputs[kBias], false, team);
    const Tensor* other = call.order == kDoubleBackward ? call.tangents : inputs;
    if (call.output.data) {
      if (other[kX].data) forward(other[kX], inputs[kWeight], other[kBias], false, team);
      if (other[kWeight].data) forward(inputs[kX], other[kWeight], other[kBias], other[kX].data, team);
      if (!other[kX].data && !other[kWeight].data) only_bias(other[kBias], team);
    }
    if (call.input_grads[kX].data) input_grad(other[kWeight], team);
    if (call.input_grads[kWeight].data) weight_grad(other[kX], team);
    if (call.input_grads[kBias].data) bias_grad(team);
  }

 private:
  Int pixels() const { return N * y.count * x.count; }

  // Chunks small enough that every thread has some.
  Int chunk_pixels(const Team& all) const { return least(kChunkPixels, most(24, pixels() * T / all.size)); }

  // Calls body(winograd, t, team) for each task.
  template <class F>
  void for_winograd(Winograd<S>&& winograd, const Team& all, F body) const {
    // Teams take the tasks that would leave threads waiting, if that gives the bits of a replay, where none is shared.
    const Int shared = T > all.size && T < 8 * all.size && !winograd.sums_over_team() ? T % all.size : 0;
    all.for_tasks(T - shared, [&](Int t, const Team& team) { body(winograd, t, team); });
    if (shared) all.for_tasks(shared, [&](Int t, const Team& team) { body(winograd, T - shared + t, team); });
  }

  // Calls body(t, team, first, width, panel) for each task and panel of output channels.
  template <class F>
  void for_panels(Int depth, Int outputs, const Team& all, F body) const {
    Scratch<S> panel(depth * padded<S>(least(outputs, kPanel)));
    const Int panels = ceil_div(outputs, kPanel), units = T * panels;
    const auto run = [&](Int t, const Team& team, Int index) {
      body(t, team, index * kPanel, least(kPanel, outputs - index * kPanel), panel.data());
    };
    if (T % all.size && units % all.size == 0 && outputs % kPanel == 0)  // or threads would prepare the same filters
      return all.for_tasks(units, [&](Int unit, const Team& team) { run(unit / panels, team, unit % panels); });
    all.for_tasks(T, [&](Int t, const Team& team) {
      for (Int index = 0; index < panels; ++index) run(t, team, index);
    });
  }

  bool is_linear() const { return y.pointwise() && x.pointwise(); }

  bool is_thin() const { return is_linear() && Thin<S>::pays(pixels(), C, O); }

  // Calls body(linear, t, team) for each task.
  template <template <class> class Method, class F>
  void for_linear(const Team& all, F body) const {
    const Method<S> linear(pixels(), C, O);
    all.for_tasks(T, [&](Int t, const Team& team) { body(linear, t, team); });
  }

  bool has_few_pixels() const { return FewPixels<S>::pays(N, y, x, C, O); }

  // Whether `FewPixels` is faster even if `Winograd` applies, which makes 36 products a tile and spends as much as
  // 450 on transforming the filters.
  bool prefers_few_pixels() const {
    const Int tiles = N * ceil_div(y.count, 4) * ceil_div(x.count, 4);
    return has_few_pixels() && FewPixels<S>::products(N, y, x) < 36 * tiles + 450;
  }

  // Calls body(method, t, team) for each task.
  template <class F>
  void for_few_pixels(const Team& all, F body) const {
    FewPixels<S> method(N, y, x, C, O);
    all.for_tasks(T, [&](Int t, const Team& team) { body(method, t, team); });
  }

  void forward(const Tensor& images, const Tensor& weight, const Tensor& bias, bool add, const Team& all) const {
    const auto start = [&](Int t, Int first = 0) {
      return add ? Start<S>::adding(true) : Start<S>::by_column(at<S>(bias, t, first));
    };
    const auto convolve = [&](auto& method, Int t, const Team& team) {
      method.forward(at<S>(images, t), at<S>(weight, t), at<S>(call.output, t), start(t), team);
    };
    if (is_thin()) return for_linear<Thin>(all, convolve);
    if (prefers_few_pixels()) return for_few_pixels(all, convolve);
    if (is_linear()) return for_linear<Linear>(all, convolve);
    if (Winograd<S>::pays(N, y, x, C, O)) return for_winograd({N, y, x, C, O, Winograd<S>::kOutput}, all, convolve);
    if (has_few_pixels()) return for_few_pixels(all, convolve);
    Direct<S> direct(N, y, x, C, O, chunk_pixels(all));
    const S* packed = nullptr;  // filters that the tasks share are packed once
    for_panels(taps * C, O, all, [&](Int t, const Team& team, Int first, Int width, S* panel) {
      if (packed != at<S>(weight, t) || O > kPanel)
        pack_panel<S>(packed = at<S>(weight, t), taps, O, C, first, width, panel);
      direct.convolve(at<S>(images, t), panel, at<S>(call.output, t, first), O, width, start(t, first), team);
    });
  }

  void only_bias(const Tensor& bias, const Team& all) const {
    const Range mine = all.share(T);
    for (Int t = mine.begin; t < mine.end; ++t) copy(at<S>(bias, t), 0, at<S>(call.output, t), O, pixels(), O);
  }

  void input_grad(const Tensor& weight, const Team& all) const {
    const auto contract = [&](auto& method, Int t, const Team& team) {
      method.input_grad(at<S>(call.grad, t), at<S>(weight, t), at<S>(call.input_grads[kX], t), team);
    };
    const bool is_strided = y.step > 1 || x.step > 1;
    const Phase down(y, 0), across(x, 0);
    if (is_thin()) return for_linear<Thin>(all, contract);
    if (prefers_few_pixels()) return for_few_pixels(all, contract);
    if (is_linear()) return for_linear<Linear>(all, contract);
    if (!is_strided && Winograd<S>::pays(N, down.axis, across.axis, O, C))
      return for_winograd({N, down.axis, across.axis, O, C, Winograd<S>::kInputGrad}, all, contract);
    if (has_few_pixels()) return for_few_pixels(all, contract);
    if (is_strided) {
      for (Int i = 0; i < least(y.step, y.size); ++i)
        for (Int j = 0; j < least(x.step, x.size); ++j) strided_input_grad(weight, Phase(y, i), Phase(x, j), all);
      return;
    }
    Direct<S> direct(N, down.axis, across.axis, O, C, chunk_pixels(all));
    const S* packed = nullptr;
    for_panels(taps * O, C, all, [&](Int t, const Team& team, Int first, Int width, S* panel) {
      if (packed != at<S>(weight, t) || C > kPanel)
        pack_reversed(packed = at<S>(weight, t), down, across, first, width, panel);
      direct.convolve(at<S>(call.grad, t), panel, at<S>(call.input_grads[kX], t, first), C, width, {}, team);
    });
  }

  void strided_input_grad(const Tensor& weight, const Phase& down, const Phase& across, const Team& all) const {
    Direct<S> direct(N, down.axis, across.axis, O, C, chunk_pixels(all));
    Scratch<Int> targets(direct.patches.max_pixels());
    for (Int pixel = 0, columns = across.axis.count, lines = down.axis.count; pixel < targets.size(); ++pixel) {
      const Int line = pixel / columns / lines * y.size + pixel / columns % lines * y.step;
      targets[pixel] = (line * x.size + pixel % columns * x.step) * C;
    }
    for_panels(direct.patches.depth(), C, all, [&](Int t, const Team& team, Int first, Int width, S* panel) {
      pack_reversed(at<S>(weight, t), down, across, first, width, panel);
      direct.patches.for_chunks(at<S>(call.grad, t), team, [&](const auto& chunk) {
        const Int corner = (chunk.image * y.size + down.first + chunk.line * y.step) * x.size + across.first;
        direct.multiply(chunk.pixels, panel, width, at<S>(call.input_grads[kX], t, corner * C + first), targets.data());
      });
    });
  }

  // The panel of a phase's taps, from the outputs to `width` input channels.
  void pack_reversed(const S* filters, const Phase& down, const Phase& across, Int first, Int width, S* panel) const {
    for (Int i = 0; i < down.axis.taps; ++i)
      for (Int j = 0; j < across.axis.taps; ++j, panel += O * padded<S>(width)) {
        const Int tap = (down.tap - i * down.tap_step) * x.taps + across.tap - j * across.tap_step;
        copy_padded<S>(filters + tap * O * C + first, C, panel, padded<S>(width), O, width);
      }
  }

  void weight_grad(const Tensor& images, const Team& all) const {
    const auto contract = [&](auto& method, Int t, const Team& team) {
      method.filter_grad(at<S>(images, t), at<S>(call.grad, t), at<S>(call.input_grads[kWeight], t), team);
    };
    if (is_thin()) return for_linear<Thin>(all, contract);
    if (prefers_few_pixels()) return for_few_pixels(all, contract);
    if (is_linear() && (C >= kLanes<S> || O < kLanes<S>))  // or the inputs would fill the vectors badly
      return for_linear<Linear>(all, contract);
    if (Winograd<S>::pays(N, y, x, C, O)) return for_winograd({N, y, x, C, O, Winograd<S>::kFilterGrad}, all, contract);
    if (has_few_pixels()) return for_few_pixels(all, contract);
    Direct<S> direct(N, y, x, C, O, chunk_pixels(all));
    for_panels(taps * C, O, all, [&](Int t, const Team& team, Int first, Int width, S* panel) {
      direct.filter_grad(at<S>(images, t), at<S>(call.grad, t, first), O, width, panel, team);
      team.sum(panel, taps * C * padded<S>(width));
      unpack_panel<S>(panel, taps, O, C, first, width, at<S>(call.input_grads[kWeight], t), team);
    });
  }

  void bias_grad(const Team& all) const {
    all.for_tasks(T, [&](Int t, const Team& team) {
      Thin<S>::bias_grad(pixels(), O, at<S>(call.grad, t), at<S>(call.input_grads[kBias], t), team);
    });
  }

  const Call& call;
  Int T, N, C, O;
  Axis y, x;
  Int taps;
};

template <class S>
void run(const Call& call) {
  const TaskConv2d<S> conv(call);
  parallel(call, conv.work(), [&](const Team& team) { conv.run(team); });
}

}  // namespace

DCN_OP(task_conv2d, run)

}  // namespace dcn::DCN_ISA
