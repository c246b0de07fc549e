// Working memory for kernels. Small pieces come from a stack that each thread has: `malloc` would cost a small launch
// as much as its arithmetic.
#pragma once

#include <cstddef>

namespace dcn {

// Aligned to a cache line. Throws std::bad_alloc.
void* borrow(std::size_t bytes);

// On the thread that borrowed it.
void give_back(void* memory, std::size_t bytes);

}  // namespace dcn
