// The one matrix product under every contraction. Tables of offsets let it read patches of images where they lie.
#pragma once

#include "simd.h"

namespace dcn::DCN_ISA {

// Where the entries along an axis are: at even steps, or by a table.
struct Offsets {
  const Int* table = nullptr;
  Int step = 0;

  Offsets(Int step) : step(step) {}
  Offsets(const Int* table) : table(table) {}
  DCN_INLINE Int operator[](Int i) const { return table ? table[i] : i * step; }
};

// What the product is added to.
template <class S>
struct Start {
  enum Kind { kZero, kOutput, kRowBias, kColumnBias } kind = kZero;
  const S* bias = nullptr;

  static Start adding(bool add) { return {add ? kOutput : kZero}; }
  static Start by_row(const S* bias) { return {bias ? kRowBias : kZero, bias}; }
  static Start by_column(const S* bias) { return {bias ? kColumnBias : kZero, bias}; }
};

// A matrix that a later product needs. This one brings it into L2, a few rows with each tile.
template <class S>
struct Upcoming {
  const S* corner = nullptr;
  Int rows = 0, columns = 0, step = 0;

  // One of `count` runs of its rows.
  Upcoming part(Int index, Int count) const {
    const Int first = rows * index / count;
    return {corner + first * step, rows * (index + 1) / count - first, columns, step};
  }
};

// c[c_rows[r] + j] = start + sum over k of a[a_rows[r] + a_depth[k]] * b[k * b_step + j].
// The rows of b are read in whole vectors, so they must be padded. Those of c need not be.
template <class S>
struct Product {
  Int rows, columns, depth;
  const S* a;
  Offsets a_rows, a_depth;
  const S* b;
  Int b_step;
  S* c;
  Offsets c_rows;
  Start<S> start = {};
  S shrink = 0;       // if positive, the threshold of a softshrink on the result
  bool cold = false;  // whether c is likely to be out of cache
  Upcoming<S> upcoming = {};
};

// The columns that a product takes at a time.
template <class S>
constexpr Int kStrip = kRegisters / 8 * kLanes<S>;

template <class S>
void gemm(const Product<S>& product);

}  // namespace dcn::DCN_ISA
