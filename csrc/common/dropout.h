// Dropout's masks, as dcn_kernels/backends/reference/dropout_mask.py defines them.
#pragma once

#include "team.h"

namespace dcn::DCN_ISA {

// As many 32-bit words as a vector of S has lanes.
template <class S>
struct WordsFor {
  typedef std::uint32_t Unsigned __attribute__((vector_size(4 * kLanes<S>)));
  typedef std::int32_t Signed __attribute__((vector_size(4 * kLanes<S>)));
};

template <class Words>
DCN_INLINE Words mix_bits(Words x) {
  x = (x ^ (x >> 16)) * 0x21F0AAADu;
  x = (x ^ (x >> 15)) * 0x735A2D97u;
  return x ^ (x >> 15);
}

// Writes some columns of a row of the mask. `into` is the row's start.
template <class S>
void fill_dropout_mask(S* into, const S* seed, Int row, Range columns, double dropout) {
  using Words = typename WordsFor<S>::Unsigned;
  using Integers = typename WordsFor<S>::Signed;
  constexpr std::uint32_t step = 0x61C88647;
  std::uint32_t key = row;
  for (int i = 0; i < 4; ++i) key += std::uint32_t(int(seed[i]) & 255) << 8 * i;
  Words counters;
  for (int i = 0; i < kLanes<S>; ++i) counters[i] = mix_bits(key) + std::uint32_t(columns.begin + i) * step;
  const Vec<S> least_kept = splat<S>(float(dropout) * (1 << 24)), gain = splat<S>(1 / (1 - dropout));
  for_vectors<S>(columns.begin, columns.end, [&](Int, Int column, Int lanes) DCN_LAMBDA {
    const Vec<S> draws = __builtin_convertvector((Integers)(mix_bits(counters) >> 8), Vec<S>);
    store(into + column, draws >= least_kept ? gain : Vec<S>{}, lanes);
    counters += std::uint32_t(kLanes<S> * step);
  });
}

}  // namespace dcn::DCN_ISA
