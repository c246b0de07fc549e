// x [T, N, H, W, C], weight [T, kh, kw, O, C], bias [T, O] -> any pool of relu(convolution) [T, N, H', W', O].
// The convolution's output exists only a few lines at a time, in L1. x gets no gradient, and with the masks fixed the
// op is linear in the rest, so its double backward is only the output's tangent.
#include "common/patches.h"
#include "common/pool.h"

namespace dcn::DCN_ISA {
namespace {

enum { kX, kWeight, kBias };

constexpr Int kChunkPixels = 112;

template <class S, bool kDual>
class ConvReluPool {
  using V = Vec<S>;
  using Chunk = typename Patches<S>::Chunk;

 public:
  explicit ConvReluPool(const Call& call)
      : call(call), pool(static_cast<Pool>(static_cast<int>(call.option("pool")))), C(call.inputs[kX].size[4]),
        O(call.inputs[kWeight].size[3]), y(Axis::of(call, 0)), x(Axis::of(call, 1)), windows(pool, y.count, x.count),
        patches(call.inputs[kX].size[1], y, x, C, kChunkPixels, 2), K(patches.depth()), panel(K * kPanel),
        other_panel((K + 1) * kPanel), part((K + 1) * kPanel), z(patches.max_pixels() * kPanel),
        z_tangent(kDual ? z.size() : 0) {}

  void run(Int t, const Team& team) {
    const Int taps = y.taps * x.taps;
    for (first = 0; first < O; first += kPanel) {
      width = least(kPanel, O - first), step = padded<S>(width);
      pack_panel<S>(at<S>(call.inputs[kWeight], t), taps, O, C, first, width, panel);
      other_panel.zero();
      if (const S* tangent = at<S>(call.tangents[kWeight], t))
        pack_panel<S>(tangent, taps, O, C, first, width, other_panel);
      patches.for_chunks(at<S>(call.inputs[kX], t), team, [&](const Chunk& chunk) {
        convolve(chunk, panel, at<S>(call.inputs[kBias], t, first), z);
        if (kDual) convolve(chunk, other_panel, at<S>(call.tangents[kBias], t, first), z_tangent);
        if (pool == kNoPool) finish<kNoPool>(t, chunk);
        else pool == kMeanPool ? finish<kMeanPool>(t, chunk) : finish<kMaxPool>(t, chunk);
      });
      if (call.order != kBackward) continue;
      team.sum<S>(other_panel, (K + 1) * step);
      if (S* dweight = at<S>(call.input_grads[kWeight], t))
        unpack_panel<S>(other_panel, taps, O, C, first, width, dweight, team);
      if (S* dbias = at<S>(call.input_grads[kBias], t, first); dbias && team.leads())
        copy(other_panel + K * step, dbias, width);
    }
  }

 private:
  void convolve(const Chunk& chunk, const S* filters, const S* bias, S* into) const {
    gemm<S>({chunk.pixels, width, K, patches.data(), patches.pixel_offsets(), patches.tap_offsets(), filters, step,
             into, step, Start<S>::by_column(bias)});
  }

  template <Pool kPool>
  void finish(Int t, const Chunk& chunk) const {
    if (call.order != kBackward) forward<kPool>(t, chunk);
    else if constexpr (!kDual) backward<kPool>(t, chunk);
  }

  // The pixels under one of the output.
  template <Pool kPool>
  static constexpr int kCell = kPool == kNoPool ? 1 : 4;

  // Calls body(offsets in z, offset in the task's output or -1, channel, activations, shares) for each vector of a
  // window.
  template <Pool kPool, class F>
  DCN_INLINE void for_windows(const Chunk& chunk, F body) const {
    const Int step = this->step, width = this->width, image_pixels = chunk.lines * x.count;
    const S *z = this->z, *z_tangent = this->z_tangent;
    const auto window = [&](const Int* pixels, Int shift, Int out) DCN_LAMBDA {
      for (Int o = 0; o < width; o += kLanes<S>) {
        Int offsets[kCell<kPool>];
        Activated<Number<V, kDual>> inputs[kCell<kPool>];
        V shares[kCell<kPool>] = {splat<S>(1)};
        DCN_UNROLL
        for (int i = 0; i < kCell<kPool>; ++i) {
          offsets[i] = (pixels[i] + shift) * step + o;
          if constexpr (kDual) inputs[i] = activate(kRelu, Dual<V>{load(z + offsets[i]), load(z_tangent + offsets[i])});
          else inputs[i] = activate(kRelu, load(z + offsets[i]));
        }
        if constexpr (kPool != kNoPool) pool_shares(kPool, inputs, shares);
        body(offsets, out < 0 ? -1 : out * O + o, o, inputs, shares);
      }
    };
    if constexpr (kPool == kNoPool) {
      for (Int pixel = 0, out = patches.first_pixel(chunk); pixel < chunk.pixels; ++pixel) window(&pixel, 0, out++);
    } else {
      for (Int n = 0; n * image_pixels < chunk.pixels; ++n) {
        const Int shift = n * image_pixels - chunk.line * x.count;
        const Int out_shift = (chunk.image + n) * windows.out_height * windows.out_width;
        for (Int line = chunk.line / 2; 2 * line < chunk.line + chunk.lines; ++line)
          windows.for_line(line, [&](const Int(&pixels)[4], Int out)
                                     DCN_LAMBDA { window(pixels, shift, out < 0 ? -1 : out_shift + out); });
      }
    }
  }

  template <Pool kPool>
  void forward(Int t, const Chunk& chunk) const {
    S* output = at<S>(call.output, t, first);
    for_windows<kPool>(chunk, [&, width = width](auto&, Int out, Int o, auto& inputs, auto& shares) DCN_LAMBDA {
      if constexpr (kPool == kNoPool) store(output + out, result(inputs[0].output), width - o);
      else if (out >= 0) store(output + out, result(pooled(inputs, shares)), width - o);
    });
  }

  // Turns z into its gradient, and adds the gradients of the filters and, in a last row, the bias to other_panel.
  template <Pool kPool>
  void backward(Int t, const Chunk& chunk) const {
    const S* grad = at<S>(call.grad, t, first);
    S *dz = z, *dbias = part + K * step;
    clear(dbias, step);
    for_windows<kPool>(chunk, [&, width = width](auto& offsets, Int out, Int o, auto& inputs, auto& shares) DCN_LAMBDA {
      const V upstream = out < 0 ? V{} : load(grad + out, width - o);
      V sum{};
      DCN_UNROLL
      for (int i = kCell<kPool> - 1; i >= 0; --i) {
        const V own = upstream * shares[i] * inputs[i].slope;
        store(dz + offsets[i], own);
        sum += own;
      }
      store(dbias + o, load(dbias + o) + sum);
    });
    gemm<S>(
        {K, step, chunk.pixels, patches.data(), patches.tap_offsets(), patches.pixel_offsets(), dz, step, part, step});
    for (Int i = 0; i < (K + 1) * step; i += kLanes<S>) store(other_panel + i, load(other_panel + i) + load(part + i));
  }

  const Call& call;
  const Pool pool;
  const Int C, O;
  const Axis y, x;
  const Windows windows;
  Patches<S> patches;
  const Int K;
  Zeros<S> panel, other_panel /* the filters' tangent or gradient */, part, z, z_tangent;
  Int first = 0, width = 0, step = 0;  // the current panel
};

template <class S, bool kDual>
void run(const Call& call) {
  const Int *x = call.inputs[kX].size, *weight = call.inputs[kWeight].size;
  const double work = 1.0 * x[0] * x[1] * x[2] * x[3] * x[4] * weight[1] * weight[2] * vectors<S>(weight[3]);
  parallel(call, work, [&](const Team& all) {
    ConvReluPool<S, kDual> block(call);
    all.for_tasks(x[0], [&](Int t, const Team& team) { block.run(t, team); });
  });
}

}  // namespace

DCN_DUAL_OP(conv_relu_pool, run)

}  // namespace dcn::DCN_ISA
