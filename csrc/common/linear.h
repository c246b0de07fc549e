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
    multiply(rows_, O_, I_, {x, I_, 1}, {weight, I_, 1}, y, start, team);
  }

  void input_grad(const S* grad, const S* weight, S* dx, const Team& team) const {
    if ((rows_ > kFewRows && (I_ * O_ > kSmall || team.size > 1)) || I_ % kLanes<S>)
      return multiply(rows_, I_, O_, {grad, O_, 1}, {weight, 1, I_}, dx, {}, team);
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
      multiply(O_, I_, rows_, {grad, 1, O_}, {x, 1, I_}, dweight, {}, team);
      return team.sum<S>(dweight, 0);  // another team of this region may be of a size that sums
    }
    const Range mine = team.share(rows_);
    const Scratch<S> part(team.leads() ? 0 : O_ * I_);
    S* sums = team.leads() ? dweight : part.data();
    multiply(O_, I_, mine.size(), {grad + mine.begin * O_, 1, O_}, {x + mine.begin * I_, 1, I_}, sums, {},
             Team{0, 1, nullptr, nullptr});
    team.sum(sums, O_ * I_);
  }

 private:
  // A block of the right-hand side stays in L2, and a strip of that block in L1.
  static constexpr Int kDepth = 128, kWidth = 8 * kStrip<S>, kRows = 96, kFewRows = 8, kLarge = 1 << 19;
  static constexpr Int kSmall = 2048;  // the elements of a right-hand side that stays in L1 as it lies

  // One side of a product: an index of the result by the depth. One of the two steps is 1.
  struct Factor {
    const S* data;
    Int step, depth_step;

    const S* at(Int index, Int k) const { return data + index * step + k * depth_step; }

    Upcoming<S> block(Int index, Int count, Int k, Int depth) const {
      if (count <= 0 || depth <= 0) return {};
      return depth_step == 1 ? Upcoming<S>{at(index, k), count, depth, step}
                             : Upcoming<S>{at(index, k), depth, count, depth_step};
    }
  };

  // c [rows, columns] = start + a * b'.
  // Members take whole strips of columns if there are few rows, so that they do not all pack the same.
  void multiply(Int rows, Int columns, Int depth, Factor a, Factor b, S* c, Start<S> start, const Team& team) const {
    const Int strips = ceil_div(columns, kStrip<S>);
    const bool by_columns = rows < columns && (strips % team.size == 0 || strips >= 4 * team.size);
    // Large or long-saved factors are out of cache. A thin product has no time in which to fetch them.
    const bool is_cold = a.step == 1 || (rows + columns) * depth >= kLarge;
    const bool fetches_ahead = is_cold && least(rows, least(columns, depth)) >= 32;
    const Range down = by_columns ? Range{0, rows} : team.share(rows),
                across = by_columns ? team.share(strips) : Range{0, strips};
    const Int last = least(across.end * kStrip<S>, columns);
    for (Int first = across.begin * kStrip<S>; first < last && down.begin < down.end; first += kWidth)
      for (Int k = 0; k < depth; k += kDepth) {
        const Int part = least(kDepth, depth - k), end = least(first + kWidth, last);
        const Int calls = ceil_div(end - first, kStrip<S>), next_part = least(kDepth, depth - k - part);
        for (Int row = down.begin; row < down.end; row += kRows) {
          const Int count = least(kRows, down.end - row);
          Factor left{a.at(row, k), a.step, a.depth_step};
          if (a.depth_step > kRows) {  // a wide matrix's columns would compete for cache sets
            left = {columns_, 1, kRows + kLanes<S>};
            copy_padded<S>(a.at(row, k), a.depth_step, columns_, left.depth_step, part, count);
          }
          Upcoming<S> next_a, next_b;
          if (fetches_ahead && row + count < down.end) {
            next_a = a.block(row + count, least(kRows, down.end - row - count), k, part);
          } else if (fetches_ahead) {
            next_a = a.block(down.begin, least(kRows, down.size()), k + part, next_part);
            next_b = b.block(first, end - first, k + part, next_part);
          }
          const Int for_b = next_b.rows ? calls / 2 : 0;
          for (Int index = 0, column = first; index < calls; ++index, column += kStrip<S>) {
            const Int width = least(kStrip<S>, end - column), step = padded<S>(width);
            S* strip = packed_ + (column - first) * part;
            if (row == down.begin && b.step == 1) copy_padded(b.at(column, k), b.depth_step, strip, step, part, width);
            else if (row == down.begin) transpose(b.at(column, k), b.step, strip, step, width, part, true);
            const Start<S> from =
                k ? Start<S>::adding(true) : Start<S>{start.kind, start.bias ? start.bias + column : nullptr};
            Upcoming<S> upcoming;
            if (next_a.rows)
              upcoming = index < for_b ? next_b.part(index, for_b) : next_a.part(index - for_b, calls - for_b);
            gemm<S>({count, width, part, left.data, left.step, left.depth_step, strip, step, c + row * columns + column,
                     columns, from, 0, true, upcoming});
          }
        }
      }
  }

  const Int rows_, I_, O_;
  const Scratch<S> packed_, columns_;
};

}  // namespace dcn::DCN_ISA
