#include "gemm.h"

namespace dcn::DCN_ISA {
namespace {

template <class S>
DCN_INLINE void prefetch(const Upcoming<S>& matrix, Int row, Int end) {
  for (; row < least(end, matrix.rows); ++row)
    for (Int i = 0; i < matrix.columns; i += kLine<S>) __builtin_prefetch(matrix.corner + row * matrix.step + i, 0, 2);
}

// The rows from `row` on, kRows at a time, of kVectors vectors of columns. A tile's sums stay in registers.
// With `kWhole`, every tile is full and the rows of c are evenly spaced, which matters most to a shallow product.
template <class S, int kRows, int kVectors, bool kTable, bool kWhole>
__attribute__((noinline)) void tiles(const Product<S>& p, Int row, Int end, Int column) {
  constexpr Int lanes = kLanes<S>;
  const Int last = kWhole ? lanes : p.columns - column - (kVectors - 1) * lanes;
  const auto width = [=](int v) DCN_LAMBDA { return v == kVectors - 1 ? last : lanes; };
  const Int depth = p.depth, b_step = p.b_step, a_step = p.a_depth.step;
  const Int* table = p.a_depth.table;
  const auto kind = p.start.kind;
  const Offsets a_rows = p.a_rows, c_rows = kWhole ? p.c_rows.step : p.c_rows;
  S* const first = p.c + column;
  float due = 0, per_tile = 0;  // rows of the upcoming matrix
  if (p.upcoming.rows > 0) {
    const float per_result = float(p.upcoming.rows) / (p.rows * padded<S>(p.columns));
    due = per_result * (column * p.rows + row * kVectors * lanes), per_tile = per_result * (kRows * kVectors * lanes);
  }
  for (; row < end; row += kRows) {
    if (per_tile) prefetch(p.upcoming, due, due + per_tile), due += per_tile;
    // A short tile repeats its last row.
    const auto index = [=](int r) DCN_LAMBDA { return kWhole ? row + r : least(row + r, end - 1); };
    const auto c = [=](int r, int v) DCN_LAMBDA { return first + c_rows[index(r)] + v * lanes; };
    Vec<S> sums[kRows][kVectors];
    const auto each = [&](auto body) DCN_LAMBDA {
      DCN_UNROLL
      for (int r = 0; r < kRows; ++r) DCN_UNROLL
      for (int v = 0; v < kVectors; ++v) body(r, v);
    };
    const auto fill = [&](auto with) DCN_LAMBDA { each([&](int r, int v) DCN_LAMBDA { sums[r][v] = with(r, v); }); };
    if (kind == Start<S>::kZero) fill([](int, int) DCN_LAMBDA { return Vec<S>{}; });
    else if (kind == Start<S>::kOutput) fill([&](int r, int v) DCN_LAMBDA { return load(c(r, v), width(v)); });
    else if (kind == Start<S>::kRowBias) fill([&](int r, int) DCN_LAMBDA { return splat(p.start.bias[index(r)]); });
    else fill([&](int, int v) DCN_LAMBDA { return load(p.start.bias + column + v * lanes, width(v)); });

    if (p.cold) {  // this tile's results, or the next tile's if they are read first
      const Int ahead = kind == Start<S>::kOutput && row + kRows < end ? kRows : 0;
      each([&](int r, int v) DCN_LAMBDA { __builtin_prefetch(c(r + ahead, v), 1); });
    }

    const S* a[kRows];
    DCN_UNROLL
    for (int r = 0; r < kRows; ++r) a[r] = p.a + a_rows[index(r)];
    const S* b = p.b + column;
#pragma GCC unroll 2
    for (Int k = 0; k < depth; ++k, b += b_step) {
      const Int offset = kTable ? table[k] : k * a_step;
      Vec<S> line[kVectors];
      DCN_UNROLL
      for (int v = 0; v < kVectors; ++v) line[v] = load(b + v * lanes);
      DCN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec<S> factor = splat(a[r][offset]);
        DCN_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] += factor * line[v];
      }
    }

    if (p.shrink > 0) {
      const Vec<S> high = splat(p.shrink), low = -high;
      fill([&](int r, int v) DCN_LAMBDA { return sums[r][v] - smaller(high, larger(low, sums[r][v])); });
    }
    each([&](int r, int v) DCN_LAMBDA { store(c(r, v), sums[r][v], width(v)); });
  }
}

template <class S, int kRows, int kVectors, bool kTable>
DCN_INLINE void rows(const Product<S>& p, Int row, Int end, Int column) {
  const bool whole = (end - row) % kRows == 0 && column + kVectors * kLanes<S> <= p.columns && !p.c_rows.table;
  if (whole) tiles<S, kRows, kVectors, kTable, true>(p, row, end, column);
  else tiles<S, kRows, kVectors, kTable, false>(p, row, end, column);
}

template <class S, int kVectors, bool kTable>
void strip(const Product<S>& p, Int column) {
  constexpr int tall = kVectors * 9 < kRegisters ? 8 : 6;
  // Enough tiles of five rows that the other rows divide by six; or all, for the usual numbers of shots and ways.
  const Int fives = tall == 6 ? (6 - p.rows % 6) % 6 * 5 : p.rows % 5 == 0 && p.rows <= 15 ? p.rows : 0;
  if (kVectors > 1 && fives && fives <= p.rows) {
    if (p.rows > fives) rows<S, tall, kVectors, kTable>(p, 0, p.rows - fives, column);
    return rows<S, 5, most(kVectors, 2), kTable>(p, p.rows - fives, p.rows, column);
  }
  // Short tiles take what is left over, where that wastes fewer rows than one more tall tile.
  const Int left = p.rows % tall;
  const Int short_rows = left <= 2 && left && tall == 6 && p.rows > tall ? left + tall : left <= 4 ? left : 0;
  if (p.rows > short_rows) rows<S, tall, kVectors, kTable>(p, 0, p.rows - short_rows, column);
  if (short_rows) rows<S, 4, kVectors, kTable>(p, p.rows - short_rows, p.rows, column);
}

template <class S, bool kTable>
void strips(const Product<S>& p) {
  constexpr Int widest = kStrip<S> / kLanes<S>;
  for (Int left = vectors<S>(p.columns), column = 0; left > 0;) {
    const Int count = left == 5 && widest == 4 ? 3 : least(left, widest);
    if (count == 1) strip<S, 1, kTable>(p, column);
    if (count == 2) strip<S, 2, kTable>(p, column);
    if constexpr (widest == 4) {
      if (count == 3) strip<S, 3, kTable>(p, column);
      if (count == 4) strip<S, 4, kTable>(p, column);
    }
    left -= count;
    column += count * kLanes<S>;
  }
}

}  // namespace

template <class S>
void gemm(const Product<S>& product) {
  product.a_depth.table ? strips<S, true>(product) : strips<S, false>(product);
}

template void gemm(const Product<float>&);
template void gemm(const Product<double>&);

}  // namespace dcn::DCN_ISA
