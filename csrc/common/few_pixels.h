// Convolutions of small maps by many filters, as in a network's last stages. The filters then outweigh the images, so
// they are read and written where they lie, and the images are rearranged instead.
#pragma once

#include "patches.h"

namespace dcn::DCN_ISA {

template <class S>
class FewPixels {
 public:
  static bool pays(Int images, const Axis& y, const Axis& x, Int channels, Int outputs) {
    const Int pixels = images * y.count * x.count;
    if (channels < 32 || channels % kLanes<S>) return false;
    if (y.pointwise() && x.pointwise())
      return pixels <= least(80, outputs) && channels >= 128 && channels * outputs >= 1 << 17;
    if (pixels <= least(160, 3 * outputs)) return true;
    return pixels <= 512 && 3 * products(images, y, x) <= 2 * pixels * y.taps * x.taps;  // much of it is padding
  }

  // The multiplications for each pair of channels.
  static Int products(Int images, const Axis& y, const Axis& x) {
    const auto inside = [](const Axis& axis) {
      Int count = 0;
      for (Int i = 0; i < axis.count; ++i)
        for (Int tap = 0; tap < axis.taps; ++tap)
          count += within(axis.origin + i * axis.step + tap * axis.gap, axis.size);
      return count;
    };
    return images * inside(y) * inside(x);
  }

  FewPixels(Int images, const Axis& y, const Axis& x, Int channels, Int outputs)
      : images_(images), y_(y), x_(x), C_(channels), O_(outputs), pixels_(images * y.count * x.count),
        step_(padded<S>(pixels_)), pitch_(channels + kLanes<S>), rows_(pixels_ * pitch_), sums_(outputs * step_),
        inside_(pixels_), sources_(pixels_) {}

  // Members share the output channels.
  void forward(const S* source, const S* filters, S* output, Start<S> start, const Team& team) {
    const Range mine = team.share(vectors<S>(O_));
    const Int first = mine.begin * kLanes<S>, last = least(mine.end * kLanes<S>, O_);
    for (Int pixel = 0; pixel < pixels_ && start.kind != Start<S>::kOutput; ++pixel)
      if (start.bias) copy(start.bias + first, output + pixel * O_ + first, last - first);
      else clear(output + pixel * O_ + first, last - first);
    for (Int tap = 0; tap < y_.taps * x_.taps; ++tap) {
      const Int seen = locate(tap, O_);
      for (Int o = first; o < last && seen; o += kStrip<S>) {
        const Int width = least(kStrip<S>, last - o), corner = (tap * O_ + o) * C_;
        transpose<S>(filters + corner, C_, block_, kStrip<S>, width, C_, true);
        gemm<S>(
            {seen, width, C_, source, sources_.data(), 1, block_, kStrip<S>, output + o, inside_.data(),
             Start<S>::adding(true), 0, false,
             upcoming(filters, o + width < last ? tap * O_ + o + width : (tap + 1) * O_ + first, kStrip<S>, {0, C_})});
      }
    }
  }

  // Members share the input channels. Taps that fall on the padding are skipped.
  void input_grad(const S* grad, const S* filters, S* dx, const Team& team) {
    const Range mine = team.share(C_ / kLanes<S>);
    const Int first = mine.begin * kLanes<S>, width = mine.size() * kLanes<S>;
    for (Int pixel = 0; pixel < images_ * y_.size * x_.size; ++pixel) clear(dx + pixel * C_ + first, width);
    for (Int tap = 0; tap < y_.taps * x_.taps; ++tap) {
      const Int seen = locate(tap, O_);
      for (Int o = 0; o < O_ && seen; o += kBlock) {
        const Int depth = least(kBlock, O_ - o);
        const S* block = filters + (tap * O_ + o) * C_ + first;
        const bool is_reused = seen > 8;
        if (is_reused) copy_padded<S>(block, C_, block_, pitch_, depth, width);
        gemm<S>({seen, width, depth, grad + o, inside_.data(), 1, is_reused ? block_.data() : block,
                 is_reused ? pitch_ : C_, dx + first, sources_.data(), Start<S>::adding(true), 0, false,
                 upcoming(filters, tap * O_ + o + depth, kBlock, {first, first + width})});
      }
    }
  }

  // Members share the output channels.
  void filter_grad(const S* source, const S* grad, S* filters, const Team& team) {
    const Range mine = team.share(O_);
    transpose<S>(grad + mine.begin, O_, sums_, step_, pixels_, mine.size());
    for (Int tap = 0; tap < y_.taps * x_.taps; ++tap) {
      const Int seen = locate(tap);
      for (Int i = 0; i < seen; ++i) copy(source + sources_[i], rows_ + i * pitch_, C_);
      for (Int o = mine.begin; o < mine.end; o += kBlock)
        gemm<S>({least(kBlock, mine.end - o),
                 C_,
                 seen,
                 sums_ + (o - mine.begin) * step_,
                 step_,
                 inside_.data(),
                 rows_,
                 pitch_,
                 filters + (tap * O_ + o) * C_,
                 C_,
                 {},
                 0,
                 true});
    }
  }

 private:
  static constexpr Int kBlock = 48;  // filters at a time

  // Up to `count` filters from number `first` on, counted through all the taps.
  Upcoming<S> upcoming(const S* filters, Int first, Int count, Range channels) const {
    return {filters + first * C_ + channels.begin, least(count, y_.taps * x_.taps * O_ - first), channels.size(), C_};
  }

  // Lists the output pixels whose `tap` is inside the image, times `unit`, and where it reads. Returns their number.
  Int locate(Int tap, Int unit = 1) {
    Int seen = 0;
    for (Int n = 0, pixel = 0; n < images_; ++n)
      for (Int i = 0; i < y_.count; ++i)
        for (Int j = 0; j < x_.count; ++j, ++pixel) {
          const Int line = y_.origin + i * y_.step + tap / x_.taps * y_.gap;
          const Int column = x_.origin + j * x_.step + tap % x_.taps * x_.gap;
          if (!within(line, y_.size) || !within(column, x_.size)) continue;
          inside_[seen] = pixel * unit, sources_[seen++] = ((n * y_.size + line) * x_.size + column) * C_;
        }
    return seen;
  }

  const Int images_;
  const Axis y_, x_;
  const Int C_, O_, pixels_, step_, pitch_;
  const Scratch<S> rows_, sums_, block_{most(kBlock, kStrip<S>) * pitch_};
  const Scratch<Int> inside_, sources_;
};

}  // namespace dcn::DCN_ISA
