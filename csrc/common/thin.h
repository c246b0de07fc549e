// A linear map y [rows, O] = x [rows, I] * weight [O, I]' of which one size, k, is at most four: a network's first or
// last layer, or a few samples. Packing would cost more than the product, which is one pass over the only large matrix.
//
// With that matrix `wide` [m, n], the others are `thin` [m, k] and `flat` [k, n], and each can be found from the rest:
//
//   spread: wide = thin * flat      collect: flat = thin' * wide      project: thin = wide * flat'
#pragma once

#include "gemm.h"
#include "team.h"

namespace dcn::DCN_ISA {

template <class S>
class Thin {
 public:
  static constexpr Int kMost = 4;

  static bool pays(Int rows, Int inputs, Int outputs) { return least(rows, least(inputs, outputs)) <= kMost; }

  Thin(Int rows, Int inputs, Int outputs);

  // `start` is zero, the output or a bias by column.
  void forward(const S* x, const S* weight, S* y, Start<S> start, const Team& team) const;
  void input_grad(const S* grad, const S* weight, S* dx, const Team& team) const;
  void filter_grad(const S* x, const S* grad, S* dweight, const Team& team) const;

  // The gradient of a bias, which is the weight of an input that is always 1.
  static void bias_grad(Int rows, Int outputs, const S* grad, S* dbias, const Team& team);

 private:
  // Where thin[row, j] lies.
  struct Steps {
    Int row, j;
  };

  void spread(const S* thin, const S* flat, S* wide, Start<S> start, const Team& team) const;
  void collect(const S* thin, const S* wide, S* flat, const Team& team) const;
  void project(const S* wide, const S* flat, S* thin, Start<S> start, const Team& team) const;
  const S* by_rows(const S* flat) const;

  const Int k_;
  const enum { kInputs, kOutputs, kRows } axis_;  // the size that is k
  const Int m_, n_;
  Steps steps_;
  const Scratch<S> flat_;  // [k, n]
};

}  // namespace dcn::DCN_ISA
