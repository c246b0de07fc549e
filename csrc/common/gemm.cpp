#include "gemm.h"

namespace dcn::DCN_ISA {
namespace {

// The rows from `row` on, kRows at a time, of kVectors vectors of columns. A tile's sums stay in registers.
template <class S, int kRows, int kVectors, bool kTable>
__attribute__((noinline)) void tiles(const Product<S>& p, Int row, Int end, Int column) {
  constexpr Int lanes = kLanes<S>;
  const Int last = p.columns - column - (kVectors - 1) * lanes;
  const auto width = [=](int v) DCN_LAMBDA { return v == kVectors - 1 ? last : lanes; };
  const Int depth = p.depth, b_step = p.b_step, a_step = p.a_depth.step;
  const Int* table = p.a_depth.table;
  for (; row < end; row += kRows) {
    const auto index = [=](int r) DCN_LAMBDA { return least(row + r, end - 1); };  // a short tile repeats its last row
    Vec<S> sums[kRows][kVectors];
    const auto fill = [&](auto with) DCN_LAMBDA {
      DCN_UNROLL
      for (int r = 0; r < kRows; ++r) DCN_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = with(r, v);
    };
    if (p.start.kind == Start<S>::kZero) fill([](int, int) DCN_LAMBDA { return Vec<S>{}; });
    else if (p.start.kind == Start<S>::kOutput)
      fill([&](int r, int v) DCN_LAMBDA { return load(p.c + p.c_rows[index(r)] + column + v * lanes, width(v)); });
    else if (p.start.kind == Start<S>::kRowBias)
      fill([&](int r, int) DCN_LAMBDA { return splat(p.start.bias[index(r)]); });
    else fill([&](int, int v) DCN_LAMBDA { return load(p.start.bias + column + v * lanes, width(v)); });

    if (p.cold) {  // this tile's results, or the next tile's if they are read first
      const Int ahead = p.start.kind == Start<S>::kOutput ? kRows : 0;
      DCN_UNROLL
      for (int r = 0; r < kRows; ++r) DCN_UNROLL
      for (int v = 0; v < kVectors; ++v) __builtin_prefetch(p.c + p.c_rows[index(r + ahead)] + column + v * lanes, 1);
    }

    const S* a[kRows];
    DCN_UNROLL
    for (int r = 0; r < kRows; ++r) a[r] = p.a + p.a_rows[index(r)];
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
    DCN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      S* c = p.c + p.c_rows[index(r)] + column;
      DCN_UNROLL
      for (int v = 0; v < kVectors; ++v) store(c + v * lanes, sums[r][v], width(v));
    }
  }
}

template <class S, int kVectors, bool kTable>
void strip(const Product<S>& p, Int column) {
  constexpr int tall = kVectors * 9 < kRegisters ? 8 : 6;
  if (kVectors > 1 && p.rows % 5 == 0 && p.rows <= 15)  // the usual numbers of shots and ways
    return tiles<S, 5, most(kVectors, 2), kTable>(p, 0, p.rows, column);
  // Short tiles take what is left over, where that wastes fewer rows than one more tall tile.
  const Int left = p.rows % tall;
  const Int short_rows = left <= 2 && left && tall == 6 && p.rows > tall ? left + tall : left <= 4 ? left : 0;
  if (p.rows > short_rows) tiles<S, tall, kVectors, kTable>(p, 0, p.rows - short_rows, column);
  if (short_rows) tiles<S, 4, kVectors, kTable>(p, p.rows - short_rows, p.rows, column);
}

template <class S, bool kTable>
void strips(const Product<S>& p) {
  constexpr Int widest = kRegisters / 8;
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
