// Vectors as wide as the instruction set that this file is built for, which DCN_ISA names.
//
// Kernels keep to that namespace and use no standard containers: the linker merges equal symbols, and could keep an
// AVX-512 copy for every processor.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns of its own intrinsics
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "../call.h"

#define DCN_INLINE inline __attribute__((always_inline))
#define DCN_LAMBDA __attribute__((always_inline))
#define DCN_UNROLL _Pragma("GCC unroll 16")

namespace dcn::DCN_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class S>
struct VectorOf {
  typedef S type __attribute__((vector_size(kVectorBytes)));
};
template <class S>
using Vec = typename VectorOf<S>::type;
template <class V>
using Lane = std::decay_t<decltype(std::declval<V>()[0])>;
template <class V>
using Mask = decltype(V{} < V{});
template <class S>
constexpr Int kLanes = kVectorBytes / sizeof(S);
template <class S>
constexpr Int kLine = 64 / sizeof(S);  // of the cache

DCN_INLINE constexpr Int least(Int a, Int b) { return a < b ? a : b; }
DCN_INLINE constexpr Int most(Int a, Int b) { return a > b ? a : b; }
DCN_INLINE bool within(Int index, Int size) { return std::uint64_t(index) < std::uint64_t(size); }
DCN_INLINE constexpr Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
template <class S>
DCN_INLINE constexpr Int vectors(Int n) {
  return ceil_div(n, kLanes<S>);
}
template <class S>
DCN_INLINE constexpr Int padded(Int n) {
  return vectors<S>(n) * kLanes<S>;
}

template <class S>
DCN_INLINE Vec<S> splat(S x) {
  return x - Vec<S>{};
}

template <class S>
DCN_INLINE Vec<S> load(const S* p) {
  typedef Vec<S> Unaligned __attribute__((aligned(sizeof(S))));
  return *reinterpret_cast<const Unaligned*>(p);
}

template <class S>
DCN_INLINE void store(S* p, Vec<S> v) {
  typedef Vec<S> Unaligned __attribute__((aligned(sizeof(S))));
  *reinterpret_cast<Unaligned*>(p) = v;
}

// True in the first n lanes, for n below the vector's width.
template <class S>
DCN_INLINE Mask<Vec<S>> first_lanes(Int n) {
  Mask<Vec<S>> index;
  for (int i = 0; i < kLanes<S>; ++i) index[i] = i;
  return index < static_cast<Lane<Mask<Vec<S>>>>(n);
}

// The first n lanes, n >= 1; the others are zero, and their memory is not touched.
// AddressSanitizer does not see masked instructions, so its build takes the plain path.
template <class S>
DCN_INLINE Vec<S> load(const S* p, Int n) {
  if (__builtin_expect(n >= kLanes<S>, 1)) return load(p);
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  if constexpr (sizeof(S) == 4) return _mm512_maskz_loadu_ps((1u << n) - 1, p);
  else return _mm512_maskz_loadu_pd((1u << n) - 1, p);
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
  if constexpr (sizeof(S) == 4) return _mm256_maskload_ps(p, (__m256i)first_lanes<S>(n));
  else return _mm256_maskload_pd(p, (__m256i)first_lanes<S>(n));
#else
  Vec<S> v{};
  for (int i = 0; i < kLanes<S> - 1; ++i)
    if (i < n) v[i] = p[i];
  return v;
#endif
}

// The first n lanes, for n below the vector's width: half a vector, a quarter and so on, as the bits of n say.
template <class S, class V>
DCN_INLINE void store_in_halves(S* p, V v, Int n) {
  constexpr Int half = sizeof(V) / sizeof(S) / 2;
  if constexpr (half == 1) {
    if (n & 1) *p = v[0];
  } else {
    typedef S Half __attribute__((vector_size(sizeof(V) / 2)));
    typedef Half Unaligned __attribute__((aligned(sizeof(S))));
    Half halves[2];
    std::memcpy(halves, &v, sizeof(V));
    if (n & half) *reinterpret_cast<Unaligned*>(p) = halves[0], p += half, halves[0] = halves[1];
    store_in_halves(p, halves[0], n);
  }
}

template <class S>
DCN_INLINE void store(S* p, Vec<S> v, Int n) {
  if (__builtin_expect(n >= kLanes<S>, 1)) return store(p, v);
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  if constexpr (sizeof(S) == 4) _mm512_mask_storeu_ps(p, (1u << n) - 1, v);
  else _mm512_mask_storeu_pd(p, (1u << n) - 1, v);
#else
  store_in_halves(p, v, n);  // AVX2's masked store is slower than this on AMD processors
#endif
}

// Calls body(index, offset, lanes) for the vectors from element `begin` to `end`. For whole ones, `lanes` is a
// constant.
template <class S, class F>
DCN_INLINE void for_vectors(Int begin, Int end, F body) {
  Int index = 0;
#pragma GCC unroll 1
  for (; begin + kLanes<S> <= end; begin += kLanes<S>) body(index++, begin, kLanes<S>);
  if (begin < end) body(index, begin, end - begin);
}

// v with zeros after its first n lanes.
template <class V>
DCN_INLINE V keep_first(V v, Int n) {
  return n >= kLanes<Lane<V>> ? v : first_lanes<Lane<V>>(n) ? v : V{};
}

#if defined(__AVX512F__)
#define DCN_X86_OP(name, a, b)                                      \
  if constexpr (sizeof(a[0]) == 4) return _mm512_##name##_ps(a, b); \
  else return _mm512_##name##_pd(a, b)
#elif defined(__AVX2__)
#define DCN_X86_OP(name, a, b)                                      \
  if constexpr (sizeof(a[0]) == 4) return _mm256_##name##_ps(a, b); \
  else return _mm256_##name##_pd(a, b)
#elif defined(__SSE2__)
#define DCN_X86_OP(name, a, b)                                   \
  if constexpr (sizeof(a[0]) == 4) return _mm_##name##_ps(a, b); \
  else return _mm_##name##_pd(a, b)
#endif

// Both give b where either is NaN.
template <class V>
DCN_INLINE V larger(V a, V b) {
#ifdef DCN_X86_OP
  DCN_X86_OP(max, a, b);
#else
  return a > b ? a : b;
#endif
}
template <class V>
DCN_INLINE V smaller(V a, V b) {
#ifdef DCN_X86_OP
  DCN_X86_OP(min, a, b);
#else
  return a < b ? a : b;
#endif
}

template <int kHalf, class V, std::size_t... kIndex>
DCN_INLINE V interleave(V a, V b, std::index_sequence<kIndex...>) {
  constexpr int n = sizeof...(kIndex);
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kHalf * n / 2 + kIndex / 2 + kIndex % 2 * n)...);
#else
  return __builtin_shuffle(a, b, Mask<V>{(kHalf * n / 2 + kIndex / 2 + kIndex % 2 * n)...});
#endif
}

// a[0], b[0], a[1], b[1], ... from the lower (0) or upper (1) halves.
template <int kHalf, class V>
DCN_INLINE V interleave(V a, V b) {
  return interleave<kHalf>(a, b, std::make_index_sequence<kLanes<Lane<V>>>());
}

template <class V>
DCN_INLINE Lane<V> sum_lanes(V v) {
  if constexpr (sizeof(V) == 2 * sizeof(Lane<V>)) {
    return v[0] + v[1];
  } else {
    typedef Lane<V> Half __attribute__((vector_size(sizeof(V) / 2)));
    Half halves[2];
    std::memcpy(halves, &v, sizeof(V));
    return sum_lanes(halves[0] + halves[1]);
  }
}

// Bit i is set if lane i is zero.
template <class V>
DCN_INLINE std::uint64_t zero_lanes(V v) {
#if defined(__AVX512F__)
  if constexpr (sizeof(v[0]) == 4) return _mm512_cmpeq_ps_mask(v, V{});
  else return _mm512_cmpeq_pd_mask(v, V{});
#elif defined(__AVX2__)
  if constexpr (sizeof(v[0]) == 4) return _mm256_movemask_ps((V)(v == V{}));
  else return _mm256_movemask_pd((V)(v == V{}));
#elif defined(__SSE2__)
  if constexpr (sizeof(v[0]) == 4) return _mm_movemask_ps((V)(v == V{}));
  else return _mm_movemask_pd((V)(v == V{}));
#else
  std::uint64_t bits = 0;
  for (int i = 0; i < kLanes<Lane<V>>; ++i) bits |= std::uint64_t{v[i] == 0} << i;
  return bits;
#endif
}

constexpr double kLn2 = 0.693147180559945309417, kLog2E = 1.44269504088896340736;

constexpr double exp2_coefficient(int power) { return power ? exp2_coefficient(power - 1) * kLn2 / power : 1; }

// Two terms at a time, which halves the chain of dependent operations.
template <int kPower, int kDegree, class V>
DCN_INLINE V exp2_series(V r, V square) {
  constexpr Lane<V> even = exp2_coefficient(kPower), odd = exp2_coefficient(kPower + 1);
  if constexpr (kPower == kDegree) return splat(even);
  else return exp2_series<kPower + 2, kDegree>(r, square) * square + (odd * r + even);
}

// 2**n, where n is the integer nearest to x, for |x| < 126. `rest` becomes x - n.
template <class V>
DCN_INLINE V whole_power(V x, V& rest) {
  using S = Lane<V>;
  constexpr bool single = sizeof(S) == 4;
  constexpr int mantissa = single ? 23 : 52;
  // Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
  constexpr S magic = 1.5 * (Int{1} << mantissa) + (single ? 127 : 1023);
  const V shifted = x + magic;
  rest = x - (shifted - magic);
  return (V)((Mask<V>)shifted << mantissa);
}

// 2**x for |x| < 126.
template <class V>
DCN_INLINE V exp2_in_range(V x) {
  V r;
  const V power = whole_power(x, r);
  return exp2_series<0, sizeof(x[0]) == 4 ? 6 : 14>(r, r * r) * power;
}

// 2**x for x <= 0. It stops far below rounding error, and far above the denormals that are slow to multiply.
template <class V>
DCN_INLINE V exp2(V x) {
  return exp2_in_range(larger(splat<Lane<V>>(sizeof(x[0]) == 4 ? -80 : -300), x));
}

}  // namespace dcn::DCN_ISA
