// Threads. Work is divided statically and summed in a fixed order, so a thread count always gives the same bits.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif

#include "memory.h"

namespace dcn::DCN_ISA {

struct Range {
  Int begin, end;
};

// The threads that work on one thing. Each runs the same code, and all make the same calls of `sum`.
struct Team {
  Int rank, size;
  bool waits;    // whether any team of the parallel region has several threads, since a barrier stops them all
  void** slots;  // one for each member

  bool leads() const { return rank == 0; }

  // This member's part of n items.
  Range share(Int n) const { return {n * rank / size, n * (rank + 1) / size}; }

  // Replaces every member's `data` by the sum of them all.
  template <class T>
  void sum(T* data, Int n) const {
    if (!waits) return;
    slots[rank] = data;
    barrier();
    const Range mine = share(n);
    T* first = static_cast<T*>(slots[0]);
    for (Int member = 1; member < size; ++member) {
      const T* other = static_cast<T*>(slots[member]);
      for (Int i = mine.begin; i < mine.end; ++i) first[i] += other[i];
    }
    for (Int member = 1; member < size; ++member) {
      T* other = static_cast<T*>(slots[member]);
      for (Int i = mine.begin; i < mine.end; ++i) other[i] = first[i];
    }
    barrier();
  }

  // Calls body(t, team) for each task: on one thread if there are tasks enough, else on a share of the threads.
  template <class F>
  void for_tasks(Int tasks, F body) const {
    Range mine = share(tasks);
    Team part{0, 1, false, nullptr};
    if (tasks < size) {
      const Int t = rank * tasks / size, first = ceil_div(t * size, tasks), end = ceil_div((t + 1) * size, tasks);
      mine = {t, t + 1};
      part = {rank - first, end - first, true, slots + first};
    }
    for (Int t = mine.begin; t < mine.end; ++t) body(t, part);
  }

 private:
  static void barrier() {
#ifdef _OPENMP
#pragma omp barrier
#endif
  }
};

// Runs body(team) on all of torch's threads, or on one if `work`, roughly in vector operations, would not repay waking
// them. A number in between would make OpenMP end threads and start them again.
template <class F>
void parallel(const Call& call, double work, F body) {
  const int threads = work > 2e4 ? call.threads : 1;
  Scratch<void*> slots(threads);
  bool out_of_memory = false;
  const auto member = [&](Int rank, Int size) __attribute__((noinline)) {
    try {
      body(Team{rank, size, size > 1, slots});
    } catch (const std::bad_alloc&) {
      __atomic_store_n(&out_of_memory, true, __ATOMIC_RELAXED);
    }
  };
#ifdef _OPENMP
  if (threads > 1) {
#pragma omp parallel num_threads(threads)
    member(omp_get_thread_num(), omp_get_num_threads());
  } else
#endif
    member(0, 1);
  if (out_of_memory) throw std::bad_alloc();
}

// Defines an op's entry point from `run<S>(call)`.
#define DCN_OP(name, run) \
  void name(const Call& call) { call.float64 ? run<double>(call) : run<float>(call); }

// Defines it from `run<S, kDual>(call)`.
#define DCN_DUAL_OP(name, run)                                                                          \
  void name(const Call& call) {                                                                         \
    if (call.order == kDoubleBackward) call.float64 ? run<double, true>(call) : run<float, true>(call); \
    else call.float64 ? run<double, false>(call) : run<float, false>(call);                             \
  }

}  // namespace dcn::DCN_ISA
