// The three contractions of a linear map y [rows, O] = x [rows, I] * weight [O, I]', each shared among a team.
#pragma once

#include "gemm.h"
#include "team.h"

namespace dcn::DCN_ISA {

template <class S>
class Linear {
 public:
  Linear(Int rows, Int inputs, Int outputs)
      : rows_(rows), I_(inputs), O_(outputs),
        packed_(least(kDepth, most(rows, most(inputs, outputs))) * least(kWidth, padded<S>(most(inputs, outputs)))),
        columns_(outputs > kRows ? least(kDepth, rows) * (kRows + kLanes<S>) : 0) {}

  void forward(const S* x, const S* weight, S* y, Start<S> start, const Team& team) const {
    multiply(rows_, O_, I_, x, I_, 1, y, start, team, [&](Int k, Int depth, Int column, Int width, S* into, Int step) {
      transpose(weight + column * I_ + k, I_, into, step, width, depth, true);
    });
  }

  void input_grad(const S* grad, const S* weight, S* dx, const Team& team) const {
    if ((rows_ > kFewRows && (I_ * O_ > kSmall || team.size > 1)) || I_ % kLanes<S>)
      return multiply(rows_, I_, O_, grad, O_, 1, dx, {}, team, rows_of(weight));
    const Range mine = team.share(I_ / kLanes<S>);  // a copy of the weights would gain nothing
    const Int first = mine.begin * kLanes<S>, width = mine.size() * kLanes<S>;
    for (Int k = 0; k < O_; k += kDepth / 4)
      gemm<S>({rows_, width, least(kDepth / 4, O_ - k), grad + k, O_, 1, weight + k * I_ + first, I_, dx + first, I_,
               Start<S>::adding(k)});
  }

  // With many rows, each member sums over its own, which the ops before left in its cache.
  void filter_grad(const S* x, const S* grad, S* dweight, const Team& team) const {
    if (!team.barriers && rows_ * I_ <= kSmall && O_ <= kRows && I_ % kLanes<S> == 0)
      return gemm<S>({O_, I_, rows_, grad, 1, O_, x, I_, dweight, I_});
    if (!team.barriers || rows_ * (I_ + O_) < 2 * team.size * I_ * O_ || rows_ < team.size) {
      multiply(O_, I_, rows_, grad, 1, O_, dweight, {}, team, rows_of(x));
      return team.sum<S>(dweight, 0);  // another team of this region may be of a size that sums
    }
    const Range mine = team.share(rows_);
    const Scratch<S> part(team.leads() ? 0 : O_ * I_);
    S* sums = team.leads() ? dweight : part.data();
    multiply(O_, I_, mine.size(), grad + mine.begin * O_, 1, O_, sums, {}, Team{0, 1, nullptr, nullptr},
             rows_of(x + mine.begin * I_));
    team.sum(sums, O_ * I_);
  }

 private:
  // A block of the right-hand side stays in L2, and a strip of that block in L1.
  static constexpr Int kDepth = 128, kWidth = 8 * kStrip<S>, kRows = 96, kFewRows = 8;
  static constexpr Int kSmall = 2048;  // the elements of a right-hand side that stays in L1 as it lies

  auto rows_of(const S* matrix) const {
    return [=](Int k, Int depth, Int column, Int width, S* into, Int step) {
      copy_padded(matrix + k * I_ + column, I_, into, step, depth, width);
    };
  }

  // c [rows, columns] = start + a * b, where pack(k, depth, column, width, into, step) copies a part of b.
  // Members take whole strips of columns if there are few rows, so that they do not all pack the same.
  template <class Pack>
  void multiply(Int rows, Int columns, Int depth, const S* a, Int a_row, Int a_depth, S* c, Start<S> start,
                const Team& team, Pack pack) const {
    const Int strips = ceil_div(columns, kStrip<S>);
    const bool by_columns = rows < columns && (strips % team.size == 0 || strips >= 4 * team.size);
    const Range down = by_columns ? Range{0, rows} : team.share(rows),
                across = by_columns ? team.share(strips) : Range{0, strips};
    const Int last = least(across.end * kStrip<S>, columns);
    for (Int first = across.begin * kStrip<S>; first < last && down.begin < down.end; first += kWidth)
      for (Int k = 0; k < depth; k += kDepth) {
        const Int part = least(kDepth, depth - k), end = least(first + kWidth, last);
        for (Int row = down.begin; row < down.end; row += kRows) {
          const Int count = least(kRows, down.end - row);
          const S* left = a + row * a_row + k * a_depth;
          Int left_step = a_depth;
          if (a_depth > kRows) {  // a wide matrix's columns would compete for cache sets
            copy_padded(left, a_depth, columns_.data(), left_step = kRows + kLanes<S>, part, count);
            left = columns_;
          }
          for (Int column = first; column < end; column += kStrip<S>) {
            const Int width = least(kStrip<S>, end - column), step = padded<S>(width);
            S* b = packed_ + (column - first) * part;
            if (row == down.begin) pack(k, part, column, width, b, step);
            const Start<S> from =
                k ? Start<S>::adding(true) : Start<S>{start.kind, start.bias ? start.bias + column : nullptr};
            gemm<S>({count, width, part, left, a_row, left_step, b, step, c + row * columns + column, columns, from, 0,
                     true});
          }
        }
      }
  }

  const Int rows_, I_, O_;
  const Scratch<S> packed_, columns_;
};

}  // namespace dcn::DCN_ISA
