// The C++ side of dcn_kernels/backends/call.py. Plain data only: every instruction set's build includes this file.
#pragma once

#include <cstdint>

namespace dcn {

using Int = std::int64_t;

enum Order { kForward, kBackward, kDoubleBackward };
enum Activation { kNoActivation, kRelu, kElu };
enum Pool { kNoPool, kMeanPool, kMaxPool, kMaxPoolCeil };

constexpr int kMaxInputs = 4, kMaxOptions = 9, kMaxRank = 5, kMaxStates = 12;

// Contiguous after its first axis. `data` is null where Python has None.
struct Tensor {
  void* data;
  Int stride;
  Int size[kMaxRank];
};

struct Call {
  Order order;
  bool float64;
  int threads;
  double options[kMaxOptions];
  Tensor inputs[kMaxInputs], saved, output, grad, input_grads[kMaxInputs], tangents[kMaxInputs];
};

// Each is a function `void name(const Call&)` in csrc/name.cpp, built once in each instruction set's namespace.
#define DCN_FOR_EACH_OP(X) \
  X(activation)            \
  X(attention)             \
  X(capsule_route)         \
  X(conv_relu_pool)        \
  X(decoder_mix)           \
  X(firing_strengths)      \
  X(grouped_linear)        \
  X(patch_moments)         \
  X(task_conv2d)           \
  X(task_layer_norm)       \
  X(task_norm)             \
  X(tile_norm)

}  // namespace dcn
