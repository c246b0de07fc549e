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

// With the output. The formulas are listed in order of this count, but for `kRectify`.
constexpr int count_operands(Formula formula) {
  return formula == kCopy || formula == kRectify ? 2 : formula <= kDivide ? 3 : formula <= kMultiplyAdd ? 4 : 5;
}

// Rows whose operands are each contiguous or constant, with no branch among their vectors.
template <class S, Formula kF>
void sweep_rows(S* const* origins, const Int* row_strides, const Int* strides, Range rows, Range columns) {
  constexpr int count = count_operands(kF);
  Int steps[count], moves[count];
  S* at[count];
  DCN_UNROLL
  for (int k = 0; k < count; ++k)
    steps[k] = row_strides[k], moves[k] = strides[k], at[k] = origins[k] + rows.begin * steps[k];
  for (Int row = rows.begin; row < rows.end; ++row) {
    Vec<S> constants[count];
    const S* from[count];
    DCN_UNROLL
    for (int k = 1; k < count; ++k) {
      constants[k] = splat(*at[k]);
      from[k] = moves[k] ? at[k] : reinterpret_cast<const S*>(constants + k);
    }
    const auto write = [&](Int i, Int n) DCN_LAMBDA {
      store(at[0] + i, evaluate<kF, S>([&](int k) DCN_LAMBDA { return load(from[k] + i * moves[k], n); }), n);
    };
    Int i = columns.begin;
    for (; i + kLanes<S> <= columns.end; i += kLanes<S>) write(i, kLanes<S>);
    if (i < columns.end) write(i, columns.end - i);
    DCN_UNROLL
    for (int k = 0; k < count; ++k) at[k] += steps[k];
  }
}

template <class S, Formula kF>
void sweep_matrix(S* const* origins, const Int* row_strides, const Int* strides, Range rows, Range columns) {
  bool is_scattered = false;
  for (int k = 1; k < count_operands(kF); ++k) is_scattered |= strides[k] > 1;
  if (!is_scattered) return sweep_rows<S, kF>(origins, row_strides, strides, rows, columns);
  if (kF == kCopy && row_strides[1] == 1)
    return transpose<S>(origins[1] + rows.begin + columns.begin * strides[1], strides[1],
                        origins[0] + rows.begin * row_strides[0] + columns.begin, row_strides[0], columns.size(),
                        rows.size());
  for (Int row = rows.begin; row < rows.end; ++row)
    for (Int i = columns.begin; i < columns.end; i += kLanes<S>) {
      const Int n = columns.end - i;
      const auto operand = [&](int k)
                               DCN_LAMBDA { return read<S>(origins[k] + row * row_strides[k], strides[k], i, n); };
      store(origins[0] + row * row_strides[0] + i, evaluate<kF, S>(operand), n);
    }
}

// One thread's indices along one axis of a loop.
struct Share {
  int axis;
  Range range;
};

// The axes from `axis` on. The output is contiguous along the last.
template <class S, Formula kF>
__attribute__((noinline)) void sweep(const Loop& loop, int axis, const Share& share, S* const* origins) {
  const auto range = [&](int axis) { return axis == share.axis ? share.range : Range{0, loop.size[axis]}; };
  const int last = loop.rank - 1;
  if (axis + 1 >= last) {
    Int row_strides[kMaxOperands], strides[kMaxOperands];
    for (int k = 0; k < kMaxOperands; ++k)
      row_strides[k] = last ? loop.strides[k][axis] : 0, strides[k] = loop.strides[k][last];
    return sweep_matrix<S, kF>(origins, row_strides, strides, last ? range(axis) : Range{0, 1}, range(last));
  }
  for (Int i = range(axis).begin; i < range(axis).end; ++i) {
    S* at[kMaxOperands];
    for (int k = 0; k < kMaxOperands; ++k) at[k] = origins[k] + i * loop.strides[k][axis];
    sweep<S, kF>(loop, axis + 1, share, at);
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
    tensor.size[0] = range.size();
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
