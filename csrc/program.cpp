#include "program.h"

#include "common/team.h"

namespace dcn::DCN_ISA {
namespace {

template <class S>
DCN_INLINE Vec<S> read(const S* from, Int stride, Int i, Int n) {
  if (stride == 1) return load(from + i, n);
  if (stride == 0) return splat(*from);
  Vec<S> v{};
  for (Int lane = 0; lane < least(n, kLanes<S>); ++lane) v[lane] = from[(i + lane) * stride];
  return v;
}

// Each rounds as torch's own operator does. x(k) reads operand k.
template <Formula kF, class S, class Read>
DCN_INLINE Vec<S> evaluate(Read x) {
  if constexpr (kF == kCopy) return x(1);
  if constexpr (kF == kAdd) return x(1) + x(2);
  if constexpr (kF == kMultiply) return x(1) * x(2);
  if constexpr (kF == kDivide) return x(1) / x(2);
  if constexpr (kF == kRectify) return larger(Vec<S>{}, x(1));
  if constexpr (kF == kGate) return x(2) <= x(3) ? Vec<S>{} : x(1);
  if constexpr (kF == kMultiplyAdd) return x(1) + x(2) * x(3);
  if constexpr (kF == kAddScaledProduct) return x(1) + x(4) * x(2) * x(3);
  if constexpr (kF == kScaledDifference) return x(4) * (x(1) - x(2)) * x(3);
}

// A row's whole vectors, with no branch among them, if each operand is contiguous or constant. Returns where it
// stopped.
template <class S, Formula kF>
DCN_INLINE Int sweep_whole_vectors(S* const* at, const Int* strides, Range range) {
  Vec<S> constants[kMaxOperands];
  const S* from[kMaxOperands];
  for (int k = 1; k < kMaxOperands; ++k) {
    if (strides[k] > 1) return range.begin;
    if (at[k] && !strides[k]) constants[k] = splat(*at[k]);
    from[k] = strides[k] ? at[k] : reinterpret_cast<const S*>(constants + k);
  }
  Int i = range.begin;
  for (; i + kLanes<S> <= range.end; i += kLanes<S>)
    store(at[0] + i, evaluate<kF, S>([&](int k) DCN_LAMBDA { return load(from[k] + i * strides[k]); }));
  return i;
}

// One thread's indices along one axis of a loop.
struct Share {
  int axis;
  Range range;
};

// The axes from `axis` on. The output is contiguous along the last.
template <class S, Formula kF>
void sweep(const Loop& loop, int axis, const Share& share, S* const* origins) {
  const Range range = axis == share.axis ? share.range : Range{0, loop.size[axis]};
  S* at[kMaxOperands];
  if (axis + 1 < loop.rank) {
    for (Int i = range.begin; i < range.end; ++i) {
      for (int k = 0; k < kMaxOperands; ++k) at[k] = origins[k] + i * loop.strides[k][axis];
      sweep<S, kF>(loop, axis + 1, share, at);
    }
    return;
  }
  Int strides[kMaxOperands];
  for (int k = 0; k < kMaxOperands; ++k) at[k] = origins[k], strides[k] = loop.strides[k][axis];
  Int i = range.begin;
  if (range.end - i >= 4 * kLanes<S>) i = sweep_whole_vectors<S, kF>(at, strides, range);
  for (; i < range.end; i += kLanes<S>) {
    const Int n = range.end - i;
    store(at[0] + i, evaluate<kF, S>([&](int k) DCN_LAMBDA { return read<S>(at[k], strides[k], i, n); }), n);
  }
}

template <class S, Formula kF = kCopy>
void run_formula(const Loop& loop, const Share& share) {
  if (loop.formula != kF) {
    if constexpr (kF != kScaledDifference) run_formula<S, Formula(kF + 1)>(loop, share);
    return;
  }
  S* origins[kMaxOperands];
  for (int k = 0; k < kMaxOperands; ++k) origins[k] = static_cast<S*>(loop.operands[k]);
  sweep<S, kF>(loop, 0, share, origins);
}

void run_loop(const Loop& loop, const Share& share) {
  loop.float64 ? run_formula<double>(loop, share) : run_formula<float>(loop, share);
}

// The same launch on some of its tasks, and on the calling thread.
void launch_tasks(const Instruction& instruction, Range range) {
  Call call = instruction.call;
  const auto narrow = [&](Tensor& tensor) {
    if (!tensor.data) return;
    tensor.data = static_cast<char*>(tensor.data) + range.begin * tensor.stride * (call.float64 ? 8 : 4);
    tensor.size[0] = range.end - range.begin;
  };
  narrow(call.saved), narrow(call.output), narrow(call.grad);
  for (int i = 0; i < kMaxInputs; ++i)
    if (instruction.per_task[i]) narrow(call.inputs[i]), narrow(call.input_grads[i]), narrow(call.tangents[i]);
  call.threads = 1;
  instruction.kernel(call);
}

}  // namespace

void run_program(const Program& program) {
  const Instruction *const first = program.instructions, *const last = first + program.count;
  Call threads{};
  threads.threads = program.threads;
  if (program.tasks)
    return parallel(threads, __builtin_inf(), [&](const Team& team) {
      const Range mine = team.share(program.tasks);
      for (const Instruction* each = first; each < last && mine.begin < mine.end; ++each) {
        const Int rows = (each->kernel ? each->call.inputs[0].size[0] : each->loop.size[0]) / program.tasks;
        const Range range{mine.begin * rows, mine.end * rows};
        each->kernel ? launch_tasks(*each, range) : run_loop(each->loop, {0, range});
      }
    });
  for (const Instruction* each = first; each < last; ++each) {
    if (each->kernel) {
      each->kernel(each->call);
      continue;
    }
    const Loop& loop = each->loop;
    double work = 0.5;
    for (int axis = 0; axis < loop.rank; ++axis) work *= loop.size[axis];
    parallel(threads, work, [&](const Team& team) {
      int axis = 0;  // the first that the threads can share about evenly
      while (axis + 1 < loop.rank && loop.size[axis] % team.size && loop.size[axis] < 8 * team.size) ++axis;
      run_loop(loop, {axis, team.share(loop.size[axis])});
    });
  }
}

}  // namespace dcn::DCN_ISA
