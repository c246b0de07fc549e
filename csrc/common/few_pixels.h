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
    return pixels >= 12 && pixels <= 160 && pixels <= outputs && channels >= 128 && channels % kLanes<S> == 0;
  }

  FewPixels(Int images, const Axis& y, const Axis& x, Int channels, Int outputs)
      : images_(images), y_(y), x_(x), C_(channels), O_(outputs), pixels_(images * y.count * x.count),
        step_(padded<S>(pixels_)), pitch_(channels + kLanes<S>), rows_(pixels_ * pitch_), columns_(channels * step_),
        sums_(outputs * step_), inside_(pixels_), sources_(pixels_) {}

  // Members share the output channels.
  void forward(const S* source, const S* filters, S* output, Start<S> start, const Team& team) {
    const Range mine = team.share(O_);
    const Int count = mine.size();
    if (start.kind == Start<S>::kOutput) transpose<S>(output + mine.begin, O_, sums_, step_, pixels_, count, true);
    else start = Start<S>::by_row(start.bias ? start.bias + mine.begin : nullptr);
    for (Int tap = 0; tap < y_.taps * x_.taps; ++tap, start = Start<S>::adding(true)) {
      const Int seen = locate(tap);
      rows_.zero();
      for (Int i = 0; i < seen; ++i) copy(source + sources_[i], rows_ + inside_[i] * pitch_, C_);
      transpose<S>(rows_, pitch_, columns_, step_, pixels_, C_, true);
      const S* own = filters + (tap * O_ + mine.begin) * C_;
      for (Int o = 0; o < count; o += kBlock) {
        const Start<S> from{start.kind, start.bias ? start.bias + o : nullptr};
        gemm<S>({least(kBlock, count - o), step_, C_, own + o * C_, C_, 1, columns_, step_, sums_ + o * step_, step_,
                 from});
      }
    }
    transpose<S>(sums_, step_, output + mine.begin, O_, count, pixels_);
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
        S* block = block_;
        copy_padded(filters + (tap * O_ + o) * C_ + first, C_, block, pitch_, depth, width);
        gemm<S>({seen, width, depth, grad + o, inside_.data(), 1, block, pitch_, dx + first, sources_.data(),
                 Start<S>::adding(true)});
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

  // Lists the output pixels whose `tap` is inside the image, times `unit`, and where it reads. Returns their number.
  Int locate(Int tap, Int unit = 1) {
    Int seen = 0;
    for (Int n = 0, pixel = 0; n < images_; ++n)
      for (Int i = 0; i < y_.count; ++i)
        for (Int j = 0; j < x_.count; ++j, ++pixel) {
          const Int line = y_.origin + i * y_.step + tap / x_.taps * y_.gap;
          const Int column = x_.origin + j * x_.step + tap % x_.taps * x_.gap;
          if (line < 0 || line >= y_.size || column < 0 || column >= x_.size) continue;
          inside_[seen] = pixel * unit, sources_[seen++] = ((n * y_.size + line) * x_.size + column) * C_;
        }
    return seen;
  }

  const Int images_;
  const Axis y_, x_;
  const Int C_, O_, pixels_, step_, pitch_;
  const Scratch<S> rows_, columns_, sums_, block_{kBlock * pitch_};
  const Scratch<Int> inside_, sources_;
};

}  // namespace dcn::DCN_ISA
