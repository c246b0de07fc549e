// The softshrink's mask in the decoder mixture, as a short list.
#pragma once

#include "common/memory.h"

namespace dcn::DCN_ISA {

// The entries of the heads' outputs z, [rows, G], that products with merged heads get wrong.
template <class S>
class Exceptions {
 public:
  struct Entry {
    int row, group;
  };

  Exceptions(Int rows, Int G)
      : rows_(rows), G_(G), words_(ceil_div(G, 64)), zeros_(rows * words_), entries_(rows * G / 2 + kBatch) {}

  // Notes where `count` rows of z, from row `first` on, are zero.
  void note(const S* z, Int first, Int count) {
    const Int G = G_, words = words_;
    for (Int row = 0; row < count; ++row)
      for (Int word = 0; word < words; ++word) {
        std::uint64_t bits = 0;
        DCN_UNROLL
        for (Int g = 0; g < 64; g += kLanes<S>)
          if (64 * word + g < G) bits |= zero_lanes(load(z + row * padded<S>(G) + 64 * word + g)) << g;
        zeros_[(first + row) * words + word] = bits & valid(word);
      }
  }

  // Lists the zeros or the other entries, whichever are fewer.
  void list() {
    Int zeros = 0;
    for (Int i = 0; i < zeros_.size(); ++i) zeros += __builtin_popcountll(zeros_[i]);
    merged = 2 * zeros <= rows_ * G_;
    Entry* next = entries_;
    for (Int word = 0, words = words_, rows = rows_; word < words; ++word) {
      const std::uint64_t *column = zeros_ + word, flip = merged ? 0 : valid(word);
      for (Int row = 0; row < rows; ++row) {
        std::uint64_t bits = column[row * words] ^ flip;
        Entry* const end = next + __builtin_popcountll(bits);
        do {  // a batch at a time, needed or not, since the branch for each would be unpredictable
          DCN_UNROLL
          for (int i = 0; i < kBatch; ++i, bits &= bits - 1)
            *next++ = {int(row), int(64 * word + __builtin_ctzll(bits | std::uint64_t{1} << 63))};
        } while (bits);
        next = end;
      }
    }
    end_ = next;
  }

  const Entry* begin() const { return entries_; }
  const Entry* end() const { return end_; }
  S sign() const { return merged ? -1 : 1; }

  bool merged = true;  // whether the entries correct the merged products, or replace them

 private:
  static constexpr int kBatch = 4;

  std::uint64_t valid(Int word) const { return ~std::uint64_t{0} >> most(64 * (word + 1) - G_, 0); }

  const Int rows_, G_, words_;
  Zeros<std::uint64_t> zeros_;
  Scratch<Entry> entries_;
  const Entry* end_ = nullptr;
};

}  // namespace dcn::DCN_ISA
