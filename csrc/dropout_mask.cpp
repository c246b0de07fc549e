// seeds [T, 4] -> [T, size]. It has no derivatives.
#include "common/dropout.h"

namespace dcn::DCN_ISA {
namespace {

template <class S>
void run(const Call& call) {
  const Int tasks = call.output.size[0], size = call.output.size[1];
  parallel(call, 8.0 * tasks * vectors<S>(size), [&](const Team& all) {
    all.for_tasks(tasks, [&](Int t, const Team& team) {
      fill_dropout_mask(at<S>(call.output, t), at<S>(call.inputs[0], t), 0, team.share(size), call.option("dropout"));
    });
  });
}

}  // namespace

DCN_OP(dropout_mask, run)

}  // namespace dcn::DCN_ISA
