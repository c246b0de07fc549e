// Dual numbers. An op's double backward is the derivative of its forward and its backward along the tangents, so a
// kernel written once over `Number` gives all three orders.
#pragma once

#include "memory.h"

namespace dcn::DCN_ISA {

template <class T>
struct Dual {
  T value, tangent;
};

template <class T, bool kDual>
using Number = std::conditional_t<kDual, Dual<T>, T>;

#define DCN_DUAL_OPERATOR(op, both, left, right)                                          \
  template <class A, class B>                                                             \
  DCN_INLINE auto operator op(Dual<A> a, Dual<B> b)->Dual<decltype(a.value op b.value)> { \
    return {a.value op b.value, both};                                                    \
  }                                                                                       \
  template <class A, class B>                                                             \
  DCN_INLINE auto operator op(Dual<A> a, B b)->Dual<decltype(a.value op b)> {             \
    return {a.value op b, left};                                                          \
  }                                                                                       \
  template <class A, class B>                                                             \
  DCN_INLINE auto operator op(A a, Dual<B> b)->Dual<decltype(a op b.value)> {             \
    return {a op b.value, right};                                                         \
  }
DCN_DUAL_OPERATOR(+, a.tangent + b.tangent, a.tangent, b.tangent)
DCN_DUAL_OPERATOR(-, a.tangent - b.tangent, a.tangent, -b.tangent)
DCN_DUAL_OPERATOR(*, a.tangent* b.value + a.value * b.tangent, a.tangent* b, a* b.tangent)
#undef DCN_DUAL_OPERATOR

template <class A, class B>
DCN_INLINE void operator+=(Dual<A>& a, B b) {
  a = a + b;
}

template <class T>
DCN_INLINE T value(T x) {
  return x;
}
template <class T>
DCN_INLINE T value(Dual<T> x) {
  return x.value;
}

// What a kernel stores: the number itself, or in a double backward its tangent.
template <class T>
DCN_INLINE T result(T x) {
  return x;
}
template <class T>
DCN_INLINE T result(Dual<T> x) {
  return x.tangent;
}

// A linear function of a number.
template <class T, class F>
DCN_INLINE auto linear(T x, F f) {
  return f(x);
}
template <class T, class F>
DCN_INLINE auto linear(Dual<T> x, F f) -> Dual<decltype(f(x.value))> {
  return {f(x.value), f(x.tangent)};
}

// f(x), given its value and its slope there.
template <class T>
DCN_INLINE T chain(T, T y, T) {
  return y;
}
template <class T>
DCN_INLINE Dual<T> chain(Dual<T> x, T y, T slope) {
  return {y, slope * x.tangent};
}

template <class S, class N>
DCN_INLINE auto cast(N x) {
  return linear(x, [](auto part) DCN_LAMBDA { return static_cast<S>(part); });
}

template <class N>
DCN_INLINE auto total(N x) {
  return linear(x, [](auto part) DCN_LAMBDA { return sum_lanes(part); });
}

template <class N>
DCN_INLINE N reciprocal(N x) {
  const auto y = 1 / value(x);
  return chain(x, y, -y * y);
}

// The slope at zero is taken as zero.
template <class N>
DCN_INLINE N square_root(N x) {
  const double y = __builtin_sqrt(value(x));
  return chain(x, y, y > 0 ? 0.5 / y : 0);
}

// An input and, in a double backward, its tangent; a null tangent is zero.
template <class S, bool kDual>
struct Input {
  const S *values, *tangents;

  Input(const Call& call, int index, Int t = 0, Int offset = 0)
      : values(at<S>(call.inputs[index], t, offset)), tangents(at<S>(call.tangents[index], t, offset)) {}

  DCN_INLINE Number<S, kDual> operator[](Int i) const {
    if constexpr (kDual) return {values[i], tangents ? tangents[i] : 0};
    else return values[i];
  }

  DCN_INLINE Number<Vec<S>, kDual> operator()(Int i, Int n) const {
    if constexpr (kDual) return {load(values + i, n), tangents ? load(tangents + i, n) : Vec<S>{}};
    else return load(values + i, n);
  }
};

// Element i of an array of vector numbers.
template <class N>
DCN_INLINE auto element(const N* array, Int i) {
  constexpr Int lanes = kLanes<Lane<decltype(value(N{}))>>;
  return linear(array[i / lanes], [=](const auto& part) DCN_LAMBDA { return part[i % lanes]; });
}

template <class V>
DCN_INLINE void set_element(V* array, Int i, Lane<V> x) {
  array[i / kLanes<Lane<V>>][i % kLanes<Lane<V>>] = x;
}
template <class V>
DCN_INLINE void set_element(Dual<V>* array, Int i, Dual<Lane<V>> x) {
  set_element(&array[i / kLanes<Lane<V>>].value, i % kLanes<Lane<V>>, x.value);
  set_element(&array[i / kLanes<Lane<V>>].tangent, i % kLanes<Lane<V>>, x.tangent);
}

}  // namespace dcn::DCN_ISA
