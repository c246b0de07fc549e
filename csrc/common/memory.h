// Reaching tensors' elements, working memory, and copies.
#pragma once

#include <new>

#include "../scratch.h"
#include "simd.h"

namespace dcn::DCN_ISA {

// Index t along the first axis and then `offset` elements on, or null if the tensor is absent.
template <class S>
DCN_INLINE S* at(const Tensor& tensor, Int t = 0, Int offset = 0) {
  return tensor.data ? static_cast<S*>(tensor.data) + t * tensor.stride + offset : nullptr;
}

// The i-th of a few indices spread over [0, n) by the golden ratio, and so in step with no image's size.
DCN_INLINE Int scattered(Int i, Int n) { return Int((i + 1) * 0.6180339887498949 * n) % n; }

// Aligned working memory, not initialised.
template <class T>
class Scratch {
 public:
  explicit Scratch(Int size) : size_(size), data_(static_cast<T*>(borrow(size * sizeof(T)))) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { give_back(data_, size_ * sizeof(T)); }

  operator T*() const { return data_; }
  T* data() const { return data_; }
  Int size() const { return size_; }
  void zero() const { std::memset(static_cast<void*>(data_), 0, size_ * sizeof(T)); }

 private:
  Int size_;
  T* data_;
};

template <class T>
struct Zeros : Scratch<T> {
  explicit Zeros(Int size) : Scratch<T>(size) { this->zero(); }
};

template <class S>
DCN_INLINE void clear(S* to, Int n) {
  for (Int i = 0; i < n; i += kLanes<S>) store(to + i, Vec<S>{}, n - i);
}

template <class S>
DCN_INLINE void copy(const S* from, S* to, Int n) {
  for (Int i = 0; i < n; i += kLanes<S>) store(to + i, load(from + i, n - i), n - i);
}

// Copies a matrix. The steps are from one row to the next.
template <class S>
void copy(const S* from, Int from_step, S* to, Int to_step, Int rows, Int columns) {
  for (Int r = 0; r < rows; ++r) copy(from + r * from_step, to + r * to_step, columns);
}

// Copies a matrix to rows of whole vectors, filled out with zeros.
template <class S>
void copy_padded(const S* from, Int from_step, S* to, Int to_step, Int rows, Int columns) {
  for (Int r = 0; r < rows; ++r)
    for (Int c = 0; c < columns; c += kLanes<S>)
      store(to + r * to_step + c, load(from + r * from_step + c, columns - c));
}

// to[c][r] = from[r][c]. With `pad`, the rows of `to` are filled out with zeros to whole vectors.
template <class S>
void transpose(const S* from, Int from_step, S* to, Int to_step, Int rows, Int columns, bool pad = false);

}  // namespace dcn::DCN_ISA
