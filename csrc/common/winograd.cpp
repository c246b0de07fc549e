// A filter and an output's gradient are polynomials, taken at the points 0, +-a, +-b and infinity.
#include "winograd.h"

namespace dcn::DCN_ISA {
namespace {

// These points round several times less than the usual 1 and 2, and their powers are exact.
constexpr double a = 0.625, b = 1.5, aa = a * a, bb = b * b;
constexpr double kWeights[6] = {1 / (aa * bb),          0.5 / (aa * (aa - bb)), 0.5 / (aa * (aa - bb)),
                                0.5 / (bb * (bb - aa)), 0.5 / (bb * (bb - aa)), 1};

constexpr Int kChunkTiles = 24;

// The values at the six points of a polynomial with kTerms coefficients.
template <int kTerms>
struct Evaluate {
  static constexpr int kIn = kTerms, kOut = 6;

  template <class V, class S = Lane<V>>
  static DCN_INLINE void apply(const V (&c)[kIn], V (&out)[kOut]) {
    const V even_a = c[0] + S(aa) * c[2], even_b = c[0] + S(bb) * c[2];
    V odd_a = c[1], odd_b = c[1];
    if constexpr (kTerms == 4) odd_a += S(aa) * c[3], odd_b += S(bb) * c[3];
    out[0] = c[0], out[5] = c[kTerms - 1];
    out[1] = even_a + S(a) * odd_a, out[2] = even_a - S(a) * odd_a;
    out[3] = even_b + S(b) * odd_b, out[4] = even_b - S(b) * odd_b;
  }
};

// The adjoint of Evaluate.
template <int kTerms>
struct Gather {
  static constexpr int kIn = 6, kOut = kTerms;

  template <class V, class S = Lane<V>>
  static DCN_INLINE void apply(const V (&m)[kIn], V (&out)[kOut]) {
    const V even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    out[0] = m[0] + even_a + even_b;
    out[1] = S(a) * odd_a + S(b) * odd_b;
    out[2] = S(aa) * even_a + S(bb) * even_b;
    if constexpr (kTerms == 4) out[3] = S(aa * a) * odd_a + S(bb * b) * odd_b;
    out[kTerms - 1] += m[5];
  }
};

// The adjoint of Lagrange interpolation through the six points, but for the factors kWeights.
struct Source {
  static constexpr int kIn = 6, kOut = 6;

  template <class V, class S = Lane<V>>
  static DCN_INLINE void apply(const V (&d)[kIn], V (&out)[kOut]) {
    const V even_a = d[4] - S(bb) * d[2], odd_a = d[3] - S(bb) * d[1];
    const V even_b = d[4] - S(aa) * d[2], odd_b = d[3] - S(aa) * d[1];
    out[0] = d[4] - S(aa + bb) * d[2] + S(aa * bb) * d[0];
    out[1] = even_a + S(a) * odd_a, out[2] = even_a - S(a) * odd_a;
    out[3] = even_b + S(b) * odd_b, out[4] = even_b - S(b) * odd_b;
    out[5] = d[5] - S(aa + bb) * d[3] + S(aa * bb) * d[1];
  }
};

// Applies a transform down the columns of read(i, j), then along the rows, and calls write(i, j, value).
template <class Transform, class Read, class Write>
DCN_INLINE void both_axes(Read read, Write write) {
  using V = decltype(read(0, 0));
  V half[Transform::kOut][Transform::kIn], in[Transform::kIn], out[Transform::kOut];
  DCN_UNROLL
  for (int j = 0; j < Transform::kIn; ++j) {
    DCN_UNROLL
    for (int i = 0; i < Transform::kIn; ++i) in[i] = read(i, j);
    Transform::apply(in, out);
    DCN_UNROLL
    for (int i = 0; i < Transform::kOut; ++i) half[i][j] = out[i];
  }
  DCN_UNROLL
  for (int i = 0; i < Transform::kOut; ++i) {
    Transform::apply(half[i], out);
    DCN_UNROLL
    for (int j = 0; j < Transform::kOut; ++j) write(i, j, out[j]);
  }
}

// A size plus a cache line, so that blocks of that size do not compete for the same cache sets.
template <class S>
Int skewed(Int size) {
  return size + 64 / sizeof(S);
}

}  // namespace

template <class S>
bool Winograd<S>::pays(Int images, const Axis& y, const Axis& x, Int channels, Int outputs) {
  if (y.taps != 3 || x.taps != 3 || y.step != 1 || x.step != 1 || y.gap != 1 || x.gap != 1) return false;
  const double tiles = 1.0 * images * ceil_div(y.count, 4) * ceil_div(x.count, 4),
               width = vectors<S>(least(outputs, kPanel));
  const double direct = 9.0 * images * y.count * x.count * channels * width;
  return channels * width * (40 * tiles + 450) + tiles * 400 * (vectors<S>(channels) + width) < direct;
}

template <class S>
Winograd<S>::Winograd(Int images, const Axis& y, const Axis& x, Int channels, Int outputs)
    : y_(y), x_(x), channels_(channels), source_step_(padded<S>(channels)), across_(ceil_div(x.count, 4)),
      per_image_(ceil_div(y.count, 4) * across_), tiles_(images * per_image_),
      widest_(padded<S>(least(outputs, kPanel))), source_tile_(skewed<S>(36 * source_step_)),
      output_tile_(skewed<S>(36 * widest_)), filter_plane_(skewed<S>(channels * widest_)),
      sources_(least(tiles_, kChunkTiles) * source_tile_), outputs_(least(tiles_, kChunkTiles) * output_tile_),
      filters_(36 * filter_plane_), discard_(widest_), zeros_(most(source_step_, widest_)) {}

template <class S>
typename Winograd<S>::Tile Winograd<S>::tile(Int index) const {
  return {index / per_image_, index % per_image_ / across_ * 4, index % across_ * 4};
}

template <class S>
Prefetch Winograd<S>::upcoming(const S* images, Int height, Int width, Int pixel_step, Int first) const {
  const auto address = [&](const Tile& own, Int extra) {
    const Int pixel = (own.image * height + least(own.line + extra, height)) * width;
    return reinterpret_cast<std::uintptr_t>(images) + pixel * pixel_step * sizeof(S);
  };
  const std::uintptr_t begin = address(tile(first), 0), end = address(tile(first + least(tiles_, kChunkTiles) - 1), 5);
  return {begin, least(ceil_div(end - begin, 36 * 64), 64)};
}

// Calls body(first tile, tiles) for this member's chunks of tiles, with their transformed patches in `sources_`.
template <class S>
template <class F>
void Winograd<S>::for_chunks(const S* source, const Team& team, F body) {
  const Range mine = team.share(tiles_);
  const Int channels = channels_, distance = source_step_;
  for (Int first = mine.begin; first < mine.end; first += kChunkTiles) {
    const Int count = least(kChunkTiles, mine.end - first);
    for (Int k = 0; k < count; ++k) {
      const Tile own = tile(first + k);
      const S* pixels[6][6];
      for (Int i = 0, line = own.line + y_.origin; i < 6; ++i, ++line)
        for (Int j = 0, column = own.column + x_.origin; j < 6; ++j, ++column) {
          const bool inside = line >= 0 && line < y_.size && column >= 0 && column < x_.size;
          pixels[i][j] = inside ? source + ((own.image * y_.size + line) * x_.size + column) * channels : zeros_.data();
        }
      S* into = sources_ + k * source_tile_;
      for (Int c = 0; c < channels; c += kLanes<S>)
        both_axes<Source>([&](int i, int j) DCN_LAMBDA { return load(pixels[i][j] + c, channels - c); },
                          [&](int i, int j, Vec<S> v) DCN_LAMBDA { store(into + (6 * i + j) * distance + c, v); });
    }
    body(first, count);
  }
}

template <class S>
template <class T>
void Winograd<S>::locate_outputs(const Tile& own, T* pixels, Int pixel_step, T* outside, T* (&into)[4][4]) const {
  for (Int i = 0, line = own.line; i < 4; ++i, ++line)
    for (Int j = 0, column = own.column; j < 4; ++j, ++column) {
      const bool inside = line < y_.count && column < x_.count;
      into[i][j] = inside ? pixels + ((own.image * y_.count + line) * x_.count + column) * pixel_step : outside;
    }
}

template <class S>
void Winograd<S>::set_filters(const S* panel, Int width) {
  const Int size = channels_ * padded<S>(width), distance = filter_plane_;
  S* into = filters_;
  for (Int k = 0; k < size; k += kLanes<S>)
    both_axes<Evaluate<3>>([&](int i, int j) DCN_LAMBDA { return load(panel + (3 * i + j) * size + k); },
                           [&](int i, int j, Vec<S> v) DCN_LAMBDA {
                             store(into + (6 * i + j) * distance + k, v * S(kWeights[i] * kWeights[j]));
                           });
}

template <class S>
void Winograd<S>::convolve(const S* source, S* output, Int pixel_step, Int width, Start<S> start, const Team& team) {
  const Int step = padded<S>(width), distance = step;
  const bool add = start.kind == Start<S>::kOutput;
  clear<S>(discard_, step);
  for_chunks(source, team, [&](Int first, Int count) {
    Prefetch next_source = upcoming(source, y_.size, x_.size, channels_, first + count);
    Prefetch own_output = upcoming(output, y_.count, x_.count, pixel_step, first);
    for (Int p = 0; p < 36; ++p) {
      next_source.advance(), own_output.advance();
      gemm<S>({count, step, channels_, sources_ + p * source_step_, source_tile_, 1, filters_ + p * filter_plane_, step,
               outputs_ + p * distance, output_tile_});
    }
    for (Int k = 0; k < count; ++k) {
      S* pixels[4][4];
      locate_outputs<S>(tile(first + k), output, pixel_step, discard_, pixels);
      const S* from = outputs_ + k * output_tile_;
      for (Int o = 0; o < width; o += kLanes<S>) {
        const Vec<S> bias = start.bias ? load(start.bias + o, width - o) : Vec<S>{};
        both_axes<Gather<4>>([&](int i, int j) DCN_LAMBDA { return load(from + (6 * i + j) * distance + o); },
                             [&](int i, int j, Vec<S> v) DCN_LAMBDA {
                               store(pixels[i][j] + o, v + (add ? load(pixels[i][j] + o, width - o) : bias), width - o);
                             });
      }
    }
  });
}

template <class S>
void Winograd<S>::filter_grad(const S* source, const S* grad, Int pixel_step, Int width, S* panel, const Team& team) {
  const Int step = padded<S>(width), size = channels_ * step, distance = step;
  bool started = false;
  for_chunks(source, team, [&](Int first, Int count) {
    for (Int k = 0; k < count; ++k) {
      const S* pixels[4][4];
      locate_outputs<const S>(tile(first + k), grad, pixel_step, zeros_, pixels);
      S* into = outputs_ + k * output_tile_;
      for (Int o = 0; o < width; o += kLanes<S>)
        both_axes<Evaluate<4>>([&](int i, int j) DCN_LAMBDA { return load(pixels[i][j] + o, width - o); },
                               [&](int i, int j, Vec<S> v) DCN_LAMBDA { store(into + (6 * i + j) * distance + o, v); });
    }
    Prefetch next_source = upcoming(source, y_.size, x_.size, channels_, first + count);
    Prefetch next_grad = upcoming(grad, y_.count, x_.count, pixel_step, first + count);
    for (Int p = 0; p < 36; ++p) {
      next_source.advance(), next_grad.advance();
      gemm<S>({channels_, step, count, sources_ + p * source_step_, 1, source_tile_, outputs_ + p * distance,
               output_tile_, filters_ + p * filter_plane_, step, Start<S>::adding(started)});
    }
    started = true;
  });
  if (!started) return clear(panel, 9 * size);
  const S* from = filters_;
  const Int apart = filter_plane_;
  for (Int k = 0; k < size; k += kLanes<S>)
    both_axes<Gather<3>>([&](int i, int j)
                             DCN_LAMBDA { return load(from + (6 * i + j) * apart + k) * S(kWeights[i] * kWeights[j]); },
                         [&](int i, int j, Vec<S> v) DCN_LAMBDA { store(panel + (3 * i + j) * size + k, v); });
}

template class Winograd<float>;
template class Winograd<double>;

}  // namespace dcn::DCN_ISA
