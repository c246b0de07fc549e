#include "memory.h"

namespace dcn::DCN_ISA {
namespace {

template <class S>
DCN_INLINE void transpose_square(const S* from, Int from_step, S* to, Int to_step, Int rows, Int columns, Int width) {
  constexpr int n = kLanes<S>;
  Vec<S> square[n], next[n];
  DCN_UNROLL
  for (int r = 0; r < n; ++r) square[r] = r < rows ? load(from + r * from_step, columns) : Vec<S>{};
  DCN_UNROLL
  for (int round = 1; round < n; round *= 2) {
    DCN_UNROLL
    for (int r = 0; r < n / 2; ++r) {
      next[2 * r] = interleave<0>(square[r], square[r + n / 2]);
      next[2 * r + 1] = interleave<1>(square[r], square[r + n / 2]);
    }
    DCN_UNROLL
    for (int r = 0; r < n; ++r) square[r] = next[r];
  }
  DCN_UNROLL
  for (int c = 0; c < n; ++c)
    if (c < columns) store(to + c * to_step, square[c], width);
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// AVX2's shuffles are slow across a vector's halves, so the loads cross them instead.
DCN_INLINE void transpose_whole(const float* from, Int from_step, float* to, Int to_step) {
  DCN_UNROLL
  for (int c = 0; c < 8; c += 4) {
    __m256 rows[4];
    DCN_UNROLL
    for (int r = 0; r < 4; ++r) rows[r] = _mm256_loadu2_m128(from + (r + 4) * from_step + c, from + r * from_step + c);
    const __m256 low[2] = {_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])};
    const __m256 high[2] = {_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
    _mm256_storeu_ps(to + c * to_step, _mm256_shuffle_ps(low[0], low[1], 0x44));
    _mm256_storeu_ps(to + (c + 1) * to_step, _mm256_shuffle_ps(low[0], low[1], 0xee));
    _mm256_storeu_ps(to + (c + 2) * to_step, _mm256_shuffle_ps(high[0], high[1], 0x44));
    _mm256_storeu_ps(to + (c + 3) * to_step, _mm256_shuffle_ps(high[0], high[1], 0xee));
  }
}
#endif

template <class S>
DCN_INLINE void transpose_whole(const S* from, Int from_step, S* to, Int to_step) {
  transpose_square(from, from_step, to, to_step, kLanes<S>, kLanes<S>, kLanes<S>);
}

}  // namespace

template <class S>
void transpose(const S* from, Int from_step, S* to, Int to_step, Int rows, Int columns, bool pad) {
  constexpr Int n = kLanes<S>;
  for (Int r = 0; r < rows; r += n)
    for (Int c = 0; c < columns; c += n) {
      const S* source = from + r * from_step + c;
      S* target = to + c * to_step + r;
      if (r + n <= rows && c + n <= columns) transpose_whole(source, from_step, target, to_step);
      else transpose_square(source, from_step, target, to_step, rows - r, columns - c, pad ? n : rows - r);
    }
}

template void transpose(const float*, Int, float*, Int, Int, Int, bool);
template void transpose(const double*, Int, double*, Int, Int, Int, bool);

}  // namespace dcn::DCN_ISA
