// The C++ side of dcn_kernels/backends/call.py. Plain data only: every instruction set's build includes this file.
#pragma once

#include <cstdint>

namespace dcn {

using Int = std::int64_t;

enum Order { kForward, kBackward, kDoubleBackward };
enum Activation { kNoActivation, kRelu, kElu, kLeakyRelu, kSwish };
enum Pool { kNoPool, kMeanPool, kMaxPool, kMaxPoolCeil };

constexpr int kMaxInputs = 5, kMaxOptions = 9, kMaxRank = 5, kMaxStates = 12;

// Contiguous after its first axis. `data` is null where Python has None.
struct Tensor {
  void* data;
  Int stride;
  Int size[kMaxRank];
};

struct Option {
  char name[16];
  double value;
};

// An op is a function `void name(const Call&)` in csrc/name.cpp, built once in each instruction set's namespace.
struct Call {
  Order order;
  bool float64;
  int threads;
  Option options[kMaxOptions];
  Tensor inputs[kMaxInputs], saved, output, grad, input_grads[kMaxInputs], tangents[kMaxInputs];

  // `name` is that of a parameter of the op's reference.
  double option(const char* name) const;
};

}  // namespace dcn
