// The Python module: picks an instruction set, and turns a Python `Call` into one that the kernels read.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "program.h"

namespace py = pybind11;

namespace dcn {

double Call::option(const char* name) const {
  for (const Option& each : options)
    if (!std::strcmp(each.name, name)) return each.value;
  std::fprintf(stderr, "a kernel reads the option '%s', which its reference lacks\n", name);
  std::abort();  // an exception could not leave the kernel's parallel region
}

// setup.py defines DCN_FOR_EACH_OP, from the files that have a reference.
#define DCN_DECLARE(name) void name(const Call&);
#define DCN_DECLARE_ALL DCN_FOR_EACH_OP(DCN_DECLARE) void run_program(const Program&);
namespace baseline {
DCN_DECLARE_ALL
}
namespace avx2 {
DCN_DECLARE_ALL
}
namespace avx512 {
DCN_DECLARE_ALL
}

namespace {

struct Entry {
  std::string_view name;
  Kernel builds[3];  // in the order of instruction_sets()
};

#ifdef DCN_X86
#define DCN_BUILDS(name) {baseline::name, avx2::name, avx512::name}
#else
#define DCN_BUILDS(name) {baseline::name}
#endif
#define DCN_ENTRY(name) {#name, DCN_BUILDS(name)},
constexpr void (*kRunProgram[3])(const Program&) = DCN_BUILDS(run_program);
constexpr Entry kEntries[] = {DCN_FOR_EACH_OP(DCN_ENTRY)};

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names{"baseline"};
#ifdef DCN_X86
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi") ||
      !__builtin_cpu_supports("bmi2"))
    return names;
  names.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw"))
    names.push_back("avx512");
#endif
  return names;
}

std::size_t selected = 0;

void select_instruction_set(const std::string& name) {
  const auto names = instruction_sets();
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (names[i] != name) continue;
    selected = i;
    return;
  }
  throw py::value_error("this processor does not have the instruction set '" + name + "'");
}

py::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

Tensor read_tensor(py::handle tensor) {
  static const py::handle data_ptr = interned("data_ptr"), stride = interned("stride"), shape = interned("shape");
  Tensor result{};
  if (tensor.is_none()) return result;
  result.data = reinterpret_cast<void*>(tensor.attr(data_ptr)().cast<std::uintptr_t>());
  if (!result.data) throw py::type_error("the cpu backend got a tensor that has no data");
  result.stride = py::tuple(tensor.attr(stride)())[0].cast<Int>();
  const py::tuple sizes = tensor.attr(shape);
  if (sizes.size() > kMaxRank) throw py::value_error("a tensor has too many axes");
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) result.size[axis] = sizes[axis].cast<Int>();
  return result;
}

void read_tensors(const py::sequence& tensors, Tensor (&into)[kMaxInputs]) {
  const std::size_t count = tensors.size();
  if (count > kMaxInputs) throw py::value_error("an op has too many inputs");
  for (std::size_t i = 0; i < count; ++i) into[i] = read_tensor(tensors[i]);
}

void read_options(const py::dict& options, Option* into) {
  if (options.size() > kMaxOptions) throw py::value_error("an op has too many options");
  for (const auto& [key, value] : options) {
    const auto name = key.cast<std::string_view>();
    if (name.size() >= sizeof into->name) throw py::value_error("an option's name is too long");
    name.copy(into->name, name.size());
    into++->value = value.cast<double>();
  }
}

// A call bound to its kernel. It holds addresses, not tensors: whoever runs it keeps those alive.
class Launch {
 public:
  Launch(std::string_view op, int order, const py::dict& options, const py::sequence& inputs, py::handle saved,
         py::handle output, py::handle grad, const py::sequence& input_grads, const py::sequence& tangents,
         bool float64, int threads) {
    for (const Entry& entry : kEntries)
      if (entry.name == op) kernel_ = entry.builds[selected];
    if (!kernel_) throw py::value_error("there is no C++ kernel for " + std::string(op));
    call_.order = static_cast<Order>(order);
    call_.float64 = float64;
    call_.threads = threads;
    read_options(options, call_.options);
    read_tensors(inputs, call_.inputs);
    read_tensors(input_grads, call_.input_grads);
    read_tensors(tangents, call_.tangents);
    call_.saved = read_tensor(saved);
    call_.output = read_tensor(output);
    call_.grad = read_tensor(grad);
  }

  void run() const { kernel_(call_); }

 private:
  friend class Instructions;
  Kernel kernel_ = nullptr;
  Call call_{};
};

// Builds a `Program`. Like a launch, it holds only addresses.
class Instructions {
 public:
  Instructions(Int tasks, int threads) : tasks_(tasks), threads_(threads) {}

  void add_launch(const Launch& launch, const std::vector<bool>& per_task) {
    Instruction added{launch.kernel_, launch.call_, {}, {}};
    for (std::size_t i = 0; i < per_task.size() && i < kMaxInputs; ++i) added.per_task[i] = per_task[i];
    list_.push_back(added);
  }

  void add_loop(int formula, bool float64, const std::vector<Int>& shape, const std::vector<std::uintptr_t>& addresses,
                const std::vector<std::vector<Int>>& strides) {
    if (shape.size() > kMaxRank || addresses.size() > kMaxOperands) throw py::value_error("a loop is too large");
    Loop loop{static_cast<Formula>(formula), float64, static_cast<int>(shape.size()), {}, {}, {}};
    for (std::size_t k = 0; k < addresses.size(); ++k) {
      loop.operands[k] = reinterpret_cast<void*>(addresses[k]);
      for (int axis = 0; axis < loop.rank; ++axis)
        loop.size[axis] = shape[axis], loop.strides[k][axis] = strides.at(k).at(axis);
    }
    list_.push_back({nullptr, {}, {}, loop});
  }

  void run() const { kRunProgram[selected]({list_.data(), static_cast<Int>(list_.size()), tasks_, threads_}); }

 private:
  std::vector<Instruction> list_;
  Int tasks_;
  int threads_;
};

}  // namespace
}  // namespace dcn

PYBIND11_MODULE(_native, module) {
  using namespace dcn;
  selected = instruction_sets().size() - 1;
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
#ifdef DCN_X86
  module.attr("is_amd") = __builtin_cpu_is("amd") != 0;
#else
  module.attr("is_amd") = false;
#endif
  module.def("instruction_sets", &instruction_sets, "The instruction sets that this processor has, slowest first.");
  module.def("instruction_set", [] { return instruction_sets()[selected]; }, "The instruction set in use.");
  module.def("select_instruction_set", &select_instruction_set);
  py::class_<Launch>(module, "Launch")
      .def(py::init<std::string_view, int, const py::dict&, const py::sequence&, py::handle, py::handle, py::handle,
                    const py::sequence&, const py::sequence&, bool, int>())
      .def("run", &Launch::run, py::call_guard<py::gil_scoped_release>());
  py::class_<Instructions>(module, "Program")
      .def(py::init<Int, int>())
      .def("add_launch", &Instructions::add_launch)
      .def("add_loop", &Instructions::add_loop)
      .def("run", &Instructions::run, py::call_guard<py::gil_scoped_release>());
}
