// A recorded step's launches and elementwise operators, which run one after another without Python.
#pragma once

#include "call.h"

namespace dcn {

// As in dcn_kernels/graphs/loops.py.
enum Formula { kCopy, kAdd, kMultiply, kDivide, kRectify, kGate, kMultiplyAdd, kAddScaledProduct, kScaledDifference };

constexpr int kMaxOperands = 5;

// operands[0] = formula(operands[1], ...), over `rank` axes. Strides count elements.
struct Loop {
  Formula formula;
  bool float64;
  int rank;
  Int size[kMaxRank], strides[kMaxOperands][kMaxRank];
  void* operands[kMaxOperands];
};

using Kernel = void (*)(const Call&);

// A launch, or without a kernel a loop.
struct Instruction {
  Kernel kernel;
  Call call;
  bool per_task[kMaxInputs];
  Loop loop;
};

// If `tasks` is not 0, each thread takes its own tasks through all the instructions, and waits for no other.
struct Program {
  const Instruction* instructions;
  Int count, tasks;
  int threads;
};

}  // namespace dcn
