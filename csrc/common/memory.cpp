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

}  // namespace

template <class S>
void transpose(const S* from, Int from_step, S* to, Int to_step, Int rows, Int columns, bool pad) {
  constexpr Int n = kLanes<S>;
  for (Int r = 0; r < rows; r += n)
    for (Int c = 0; c < columns; c += n) {
      const S* source = from + r * from_step + c;
      S* target = to + c * to_step + r;
      if (r + n <= rows && c + n <= columns) transpose_square(source, from_step, target, to_step, n, n, n);
      else transpose_square(source, from_step, target, to_step, rows - r, columns - c, pad ? n : rows - r);
    }
}

template void transpose(const float*, Int, float*, Int, Int, Int, bool);
template void transpose(const double*, Int, double*, Int, Int, Int, bool);

}  // namespace dcn::DCN_ISA
