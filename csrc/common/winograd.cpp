#include "winograd.h"

#include "winograd_transforms.h"

namespace dcn::DCN_ISA {
namespace {

using namespace winograd;

// A size plus a cache line, so that blocks of that size do not compete for the same cache sets.
template <class S>
Int skewed(Int size) {
  return size + kLine<S>;
}

constexpr Int kChunk = 24, kMostResident = 64;  // tiles

Int chunk_size(Int tiles, Int usual, Int longest) { return tiles <= longest ? tiles : usual; }

// The outputs of a block of transformed filters. The fewer tiles it serves, the more it matters that it stays in L2.
template <class S>
Int block_width(Int tiles) {
  return tiles > kMostResident ? kPanel : least(kPanel, (tiles > kChunk ? 2 : 1) * kStrip<S>);
}

// Whether a point is an axis's first, one in the middle, or its last.
constexpr int kind(int point) { return (point > 0) + (point == 5); }

// Where an axis's first tile starts. Starting outside the image spares that tile a point, if it adds no tile.
Int lead(const Axis& axis) { return axis.count % 4 == 1 || axis.count % 4 == 2; }

// Memory to bring into L2, a part before each point's product: nine matrices, each in four runs of `rows`.
template <class S>
struct Prefetch {
  const S* tensor;
  Int first, matrix_step, rows, row_step, columns;

  static Prefetch span(const S* tensor, Range range) {
    const Int part = least(ceil_div(range.size(), 36), 64 * kLine<S>);
    return {tensor, range.begin, 4 * part, 1, part, part};
  }

  void before(Int point) const {
    Int row = first + point / 4 * matrix_step + point % 4 * rows * row_step;
    for (Int r = 0; r < rows; ++r, row += row_step)
      for (Int i = row; i < row + columns; i += kLine<S>)  // as a number, since it may be past the tensor's end
        __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(tensor) + i * sizeof(S)), 0, 2);
  }
};

}  // namespace

template <class S>
struct Winograd<S>::Tile {
  Int image, line, column;  // of its first output
  Int slots[3][3];          // its row in the products, by the kinds of point

  DCN_INLINE Int slot(int i, int j) const { return slots[kind(i)][kind(j)]; }
};

// A chunk of tiles and a block of the filters.
template <class S>
struct Winograd<S>::Step {
  Range tiles, outputs, channels;
  bool is_first, is_last;  // among this member's chunks
};

template <class S>
bool Winograd<S>::pays(Int images, const Axis& y, const Axis& x, Int channels, Int outputs) {
  if (y.taps != 3 || x.taps != 3 || y.step != 1 || x.step != 1 || y.gap != 1 || x.gap != 1) return false;
  const double tiles = 1.0 * images * ceil_div(y.count, 4) * ceil_div(x.count, 4),
               width = vectors<S>(least(outputs, kPanel));
  const double direct = 9.0 * images * y.count * x.count * channels * width;
  return channels * width * (40 * tiles + 450) + tiles * 400 * (vectors<S>(channels) + width) < direct;
}

// The filters' gradient is read and written once for each chunk, so it takes longer chunks.
template <class S>
Winograd<S>::Winograd(Int images, const Axis& y, const Axis& x, Int channels, Int outputs, Use use)
    : y_(y), x_(x), use_(use), channels_(channels), outputs_(outputs), across_(ceil_div(x.count, 4)),
      per_image_(ceil_div(y.count, 4) * across_), tiles_(images * per_image_),
      chunk_(use == kFilterGrad ? chunk_size(tiles_, 2 * kChunk, 4 * kChunk)
                                : chunk_size(tiles_, kChunk, kMostResident)),
      width_(least(padded<S>(outputs), use == kFilterGrad ? kPanel : block_width<S>(tiles_))),
      depth_(chunk_ < tiles_ ? padded<S>(channels) : least(padded<S>(channels), kPanel)),
      source_point_(padded<S>(channels)), source_tile_(skewed<S>(36 * source_point_)),
      result_tile_(skewed<S>(36 * width_)), filter_point_(skewed<S>(depth_ * width_)), sources_(chunk_ * source_tile_),
      results_(chunk_ * result_tile_), filters_(36 * filter_point_),
      zeros_(most(x.size * channels, x.count * outputs)) {}

// Calls body(tile) for the tiles of a chunk, and sets `counts_`. A tile that does not need a point has the slot of the
// next that does: that one writes there later, and what the first reads there reaches only outputs outside the image.
template <class S>
template <class F>
DCN_INLINE void Winograd<S>::for_tiles(Range chunk, F body) {
  const Int top = -lead(y_), left = -lead(x_);
  Tile tile{chunk.begin / per_image_, top + chunk.begin % per_image_ / across_ * 4, left + chunk.begin % across_ * 4};
  for (Int index = chunk.begin; index < chunk.end; ++index) {
    body(tile);
    const bool down[3] = {tile.line >= 0, true, tile.line + 3 < y_.count};
    const bool across[3] = {tile.column >= 0, true, tile.column + 3 < x_.count};
    for (int i = 0; i < 3; ++i)
      for (int j = 0; j < 3; ++j) tile.slots[i][j] += down[i] & across[j];
    if ((tile.column += 4) < x_.count) continue;
    tile.column = left;
    if ((tile.line += 4) >= y_.count) tile.line = top, ++tile.image;
  }
  std::memcpy(counts_, tile.slots, sizeof counts_);
}

template <class S>
Int Winograd<S>::rows(Int point) const {
  return counts_[kind(point / 6)][kind(point % 6)];
}

template <class S>
void Winograd<S>::transform_sources(const S* source, Range chunk) {
  const Int channels = channels_, width = x_.size, tile_step = source_tile_, point_step = source_point_;
  S* const into = sources_;
  for_tiles(chunk, [&](const Tile& tile) DCN_LAMBDA {
    const S* lines[6];
    for (Int i = 0, line = tile.line + y_.origin; i < 6; ++i, ++line)
      lines[i] = within(line, y_.size) ? source + (tile.image * y_.size + line) * width * channels : zeros_.data();
    const Int left = tile.column + x_.origin;
    both_axes<Source>(
        channels,
        [&](int i, int j, Int c, Int lanes) DCN_LAMBDA { return load(lines[i] + ((left + j) * channels + c), lanes); },
        [&](int i, int j, Int c, Int lanes, Vec<S> v)
            DCN_LAMBDA { store(into + tile.slot(i, j) * tile_step + (6 * i + j) * point_step + c, v); },
        [&](int j) DCN_LAMBDA { return within(left + j, width); });
  });
}

template <class S>
void Winograd<S>::transform_grads(const S* grad, const Step& step) {
  const Int outputs = outputs_, width = x_.count, tile_step = result_tile_, point_step = width_;
  S* const into = results_;
  for_tiles(step.tiles, [&](const Tile& tile) DCN_LAMBDA {
    const S* lines[4];
    for (Int i = 0, line = tile.line; i < 4; ++i, ++line)
      lines[i] = within(line, y_.count) ? grad + (tile.image * y_.count + line) * width * outputs + step.outputs.begin
                                        : zeros_.data();
    both_axes<Evaluate<4>>(
        step.outputs.size(),
        [&](int i, int j, Int o, Int lanes)
            DCN_LAMBDA { return load(lines[i] + ((tile.column + j) * outputs + o), lanes); },
        [&](int i, int j, Int o, Int lanes, Vec<S> v)
            DCN_LAMBDA { store(into + tile.slot(i, j) * tile_step + (6 * i + j) * point_step + o, v); },
        [&](int j) DCN_LAMBDA { return within(tile.column + j, width); });
  });
}

template <class S>
void Winograd<S>::gather_outputs(S* output, const Step& step, Start<S> start) {
  const Int outputs = outputs_, height = y_.count, width = x_.count, tile_step = result_tile_, point_step = width_;
  const S* const from = results_;
  const S* const bias = start.bias ? start.bias + step.outputs.begin : zeros_.data();
  const bool add = start.kind == Start<S>::kOutput;
  for_tiles(step.tiles, [&](const Tile& tile) DCN_LAMBDA {
    const Int corner = ((tile.image * height + tile.line) * width + tile.column) * outputs + step.outputs.begin;
    both_axes<Gather<4>>(
        step.outputs.size(),
        [&](int i, int j, Int o, Int lanes)
            DCN_LAMBDA { return load(from + tile.slot(i, j) * tile_step + (6 * i + j) * point_step + o); },
        [&](int i, int j, Int o, Int lanes, Vec<S> v) DCN_LAMBDA {
          if (!within(tile.column + j, width)) return;
          S* pixel = output + (corner + (i * width + j) * outputs + o);
          store(pixel, v + (add ? load(pixel, lanes) : load(bias + o, lanes)), lanes);
        },
        kAll, [&](int i) DCN_LAMBDA { return within(tile.line + i, height); });
  });
}

template <class S>
void Winograd<S>::transform_filters(const S* filters, const Step& step) {
  const Int depth = step.channels.size(), width = step.outputs.size(), tap_step = channels_ * outputs_;
  if (transformed_.corner == filters && transformed_.depth == depth && transformed_.width == width) return;
  transformed_ = {filters, depth, width};
  const Int pitch = padded<S>(width), point_step = filter_point_,
            most_rows = pitch > 2 * kLine<S> ? kLanes<S> : kLine<S>;
  alignas(64) S taps[9][most(kLanes<S> * kPanel, 2 * kLine<S> * kLine<S>) + kLine<S>];  // a few channels by the outputs
  for (Int c = 0; c < depth; c += most_rows) {
    const Int rows = least(most_rows, depth - c);
    for (Int tap = 0; tap < 9; ++tap)
      if (use_ == kInputGrad)
        copy_padded(filters + tap * tap_step + c * outputs_, outputs_, taps[8 - tap], pitch, rows, width);
      else transpose(filters + tap * tap_step + c, channels_, taps[tap], pitch, width, rows, true);
    S* const into = filters_ + c * pitch;
    both_axes<Evaluate<3>>(
        rows * pitch, [&](int i, int j, Int k, Int) DCN_LAMBDA { return load(taps[3 * i + j] + k); },
        [&](int i, int j, Int k, Int, Vec<S> v)
            DCN_LAMBDA { store(into + (6 * i + j) * point_step + k, v * (S(kWeights[i]) * S(kWeights[j]))); });
  }
}

template <class S>
void Winograd<S>::gather_filters(S* corner, Int tap_step, Int row_step, const Step& step) const {
  const Int point_step = filter_point_;
  for (Int o = 0; o < step.outputs.size(); ++o) {
    const S* from = filters_ + o * depth_;
    S* into = corner + o * row_step;
    both_axes<Gather<3>>(
        step.channels.size(),
        [&](int i, int j, Int c, Int)
            DCN_LAMBDA { return load(from + (6 * i + j) * point_step + c) * (S(kWeights[i]) * S(kWeights[j])); },
        [&](int i, int j, Int c, Int lanes, Vec<S> v)
            DCN_LAMBDA { store(into + (3 * i + j) * tap_step + c, v, lanes); });
  }
}

// Members that share the outputs all transform the same sources; those that share the tiles, the same filters.
// For the filters' gradient the size of the team plays no part, since all teams must make the same sums.
template <class S>
bool Winograd<S>::shares_outputs(Int members) const {
  if (use_ == kFilterGrad) return tiles_ < outputs_;
  const Int width = vectors<S>(outputs_), sources = tiles_, filters = outputs_, products = tiles_ * outputs_ / 6;
  return sources + (filters + products) / least(members, width) <
         filters + (sources + products) / least(members, tiles_);
}

// Calls body(step) for this member's share of the work, with the chunk's sources transformed. If the tiles are many,
// a block of filters has all the channels and serves each chunk in turn. If they are one chunk, the blocks are small.
template <class S>
template <class F>
void Winograd<S>::for_steps(const S* source, const Team& team, F body) {
  Range tiles{0, tiles_}, outputs{0, outputs_};
  const Range own = team.share(vectors<S>(outputs_));
  if (shares_outputs(team.size)) outputs = {own.begin * kLanes<S>, least(own.end * kLanes<S>, outputs_)};
  else tiles = team.share(tiles_);
  const Int end = tiles.size() || !sums_over_team() ? tiles.end : tiles.end + 1;  // an empty chunk joins the sums
  for (Int o = outputs.begin; o < outputs.end; o += width_)
    for (Int first = tiles.begin; first < end; first += chunk_) {
      const Range chunk{first, least(first + chunk_, tiles.end)};
      if (o == outputs.begin || tiles.size() > chunk_) transform_sources(source, chunk);
      for (Int c = 0; c < channels_; c += depth_)
        body(Step{chunk,
                  {o, least(o + width_, outputs.end)},
                  {c, least(c + depth_, channels_)},
                  first == tiles.begin,
                  chunk.end == tiles.end});
    }
}

// The elements of some images that lie under a chunk from tile `first` on. After the last image comes the next task,
// as a rule.
template <class S>
Range Winograd<S>::under(Int first, Int height, Int line_size) const {
  const auto offset = [&](Int tile, Int lines) {
    return (tile / per_image_ * height + least(tile % per_image_ / across_ * 4 + lines, height)) * line_size;
  };
  return {offset(first, 0), offset(first + chunk_ - 1, 5)};
}

template <class S>
void Winograd<S>::forward(const S* source, const S* filters, S* output, Start<S> start, const Team& team) {
  const bool reversed = use_ == kInputGrad;
  const auto corner = [&](Int o, Int c) { return reversed ? c * outputs_ + o : o * channels_ + c; };
  for_steps(source, team, [&](const Step& step) {
    const Int o = step.outputs.begin, c = step.channels.begin, width = padded<S>(step.outputs.size());
    const bool has_last_channels = step.channels.end == channels_;
    transform_filters(filters + corner(o, c), step);
    Prefetch<S> reads{filters,
                      has_last_channels ? corner(step.outputs.end, 0) : corner(o, step.channels.end),
                      channels_ * outputs_,
                      (reversed ? depth_ : width_) / 4,
                      reversed ? outputs_ : channels_,
                      reversed ? width_ : depth_},
        writes{};
    if (chunk_ < tiles_) {
      reads = Prefetch<S>::span(source, under(step.tiles.end, y_.size, x_.size * channels_));
      writes = Prefetch<S>::span(output, under(step.tiles.begin, y_.count, x_.count * outputs_));
    }
    for (Int p = 0; p < 36; ++p) {
      reads.before(p), writes.before(p);
      gemm<S>({rows(p), width, step.channels.size(), sources_ + p * source_point_ + c, source_tile_, 1,
               filters_ + p * filter_point_, width, results_ + p * width_, result_tile_, Start<S>::adding(c)});
    }
    if (has_last_channels) gather_outputs(output, step, start);
  });
}

template <class S>
void Winograd<S>::filter_grad(const S* source, const S* grad, S* filters, const Team& team) {
  const Int tap_step = channels_ * outputs_;
  const Scratch<S> part(sums_over_team() && team.barriers ? 9 * width_ * depth_ : 0);
  for_steps(source, team, [&](const Step& step) {
    const Int c = step.channels.begin, corner = step.outputs.begin * channels_ + c;
    if (c == 0) transform_grads(grad, step);
    Prefetch<S> first{filters, corner, tap_step, width_ / 4, channels_, depth_}, second{};
    if (chunk_ < tiles_) {
      first = Prefetch<S>::span(source, under(step.tiles.end, y_.size, x_.size * channels_));
      second = Prefetch<S>::span(grad, under(step.tiles.end, y_.count, x_.count * outputs_));
    }
    for (Int p = 0; p < 36; ++p) {
      first.before(p), second.before(p);
      gemm<S>({step.outputs.size(), padded<S>(step.channels.size()), rows(p), results_ + p * width_, 1, result_tile_,
               sources_ + p * source_point_ + c, source_tile_, filters_ + p * filter_point_, depth_,
               Start<S>::adding(!step.is_first)});
    }
    if (!step.is_last) return;
    if (!part.size()) return gather_filters(filters + corner, tap_step, channels_, step);
    const Int height = step.outputs.size(), length = step.channels.size();
    gather_filters(part, height * length, length, step);
    team.sum<S>(part, 9 * height * length);
    const Range taps = team.share(9);
    for (Int tap = taps.begin; tap < taps.end; ++tap)
      copy<S>(part + tap * height * length, length, filters + tap * tap_step + corner, channels_, height, length);
  });
}

template class Winograd<float>;
template class Winograd<double>;

}  // namespace dcn::DCN_ISA
