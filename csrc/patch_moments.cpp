// x [T, N, H, W, C] -> [T, 1 + K, K]: the mean, then the covariance, of the patches, with each tap but
// the first taken as its difference from the first.
#include "common/patches.h"

namespace dcn::DCN_ISA {
namespace {

constexpr Int kChunkPixels = 256, kPilots = 61;

template <class S>
void run(const Call& call) {
  const Int *size = call.inputs[0].size, N = size[1], C = size[4];
  const Axis y = Axis::of(call, 0), x = Axis::of(call, 1);
  const Int K = y.taps * x.taps * C, Kp = padded<S>(K + 1), count = N * y.count * x.count;
  parallel(call, 2.0 * size[0] * count * K * vectors<S>(K), [&](const Team& all) {
    Patches<S> patches(N, y, x, C, kChunkPixels);
    const Int* taps = patches.tap_offsets().table;
    Zeros<S> rows(patches.max_pixels() * Kp), part(K * Kp), centre(K);
    Scratch<Int> firsts(K);
    for (Int k = 0; k < K; ++k) firsts[k] = taps[k % C];
    Scratch<double> sums(K * Kp);
    for (Int pixel = 0; pixel < patches.max_pixels(); ++pixel) rows[pixel * Kp + K] = 1;  // gives the plain sums

    all.for_tasks(size[0], [&](Int t, const Team& team) {
      // Sums are taken about a rough mean, so that an offset in the images does not cancel their variance.
      const S* images = at<S>(call.inputs[0], t);
      for (Int c = 0, pixels = N * y.size * x.size; c < C; ++c) {
        S sum = 0;
        for (Int i = 0; i < kPilots; ++i) sum += images[scattered(i, pixels) * C + c];
        centre[c] = sum / kPilots;
      }
      sums.zero();
      patches.for_chunks(images, team, [&](const auto& chunk) {
        for (Int pixel = 0; pixel < chunk.pixels; ++pixel) {
          const S* __restrict patch = patches.data() + patches.pixel_offsets()[pixel];
          S* __restrict row = rows + pixel * Kp;
          for (Int k = 0; k < C; ++k) row[k] = patch[taps[k]] - centre[k];
          for (Int k = C; k < K; ++k) row[k] = patch[taps[k]] - patch[firsts[k]];
        }
        gemm<S>({K, Kp, chunk.pixels, rows, 1, Kp, rows, Kp, part, Kp});
        for (Int i = 0; i < K * Kp; ++i) sums[i] += part[i];
      });
      team.sum<double>(sums, K * Kp);
      S* output = at<S>(call.output, t);
      for (Int i = 0; i < K && team.leads(); ++i) {
        const double mean = sums[i * Kp + K] / count;
        output[i] = centre[i] + mean;
        for (Int j = 0; j < K; ++j) output[(1 + i) * K + j] = (sums[i * Kp + j] - mean * sums[j * Kp + K]) / count;
      }
    });
  });
}

}  // namespace

DCN_OP(patch_moments, run)

}  // namespace dcn::DCN_ISA
