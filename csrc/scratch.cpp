#include "scratch.h"

#include <memory>
#include <new>

namespace dcn {
namespace {

constexpr std::size_t kLine = 64;
#ifdef __SANITIZE_ADDRESS__
constexpr std::size_t kLargest = 0;  // so that every piece has its own bounds
#else
constexpr std::size_t kLargest = 64 << 10;
#endif

struct Stack {
  alignas(kLine) char bytes[256 << 10];
  std::size_t top = 0, pieces = 0;
};

thread_local std::unique_ptr<Stack> own_stack;

std::size_t whole_lines(std::size_t bytes) { return (bytes + kLine - 1) / kLine * kLine; }

}  // namespace

void* borrow(std::size_t bytes) {
  if (bytes < kLargest) {
    if (!own_stack) own_stack.reset(new Stack);
    Stack& stack = *own_stack;
    if (const std::size_t start = stack.top; start + whole_lines(bytes) < sizeof stack.bytes) {
      stack.top += whole_lines(bytes), ++stack.pieces;
      return stack.bytes + start;
    }
  }
  return ::operator new(bytes, std::align_val_t{kLine});
}

void give_back(void* memory, std::size_t bytes) {
  Stack* stack = own_stack.get();
  const std::size_t start = reinterpret_cast<std::size_t>(memory) - reinterpret_cast<std::size_t>(stack);
  if (!stack || start >= sizeof stack->bytes) return ::operator delete(memory, std::align_val_t{kLine});
  if (--stack->pieces == 0) stack->top = 0;
  else if (start + whole_lines(bytes) == stack->top) stack->top = start;  // one below the top waits for the others
}

}  // namespace dcn
