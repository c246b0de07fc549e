// Threads. Work is divided statically and summed in a fixed order, so a thread count always gives the same bits.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif

#include "../crowding.h"
#include "memory.h"

namespace dcn::DCN_ISA {

struct Range {
  Int begin, end;

  Int size() const { return end - begin; }
};

// A thread's way through the barriers of a parallel region. One that runs out of memory goes to one more barrier, and
// the others leave there too, so that none waits for ever.
struct Barriers {
  static constexpr Int kNever = Int{1} << 62;
  struct Abandoned {};

  Int* failed_at;  // how many barriers a thread had passed when it failed
  Int passed = 0;

  void wait() {
#ifdef _OPENMP
#pragma omp barrier
#endif
    if (__atomic_load_n(failed_at, __ATOMIC_RELAXED) < ++passed) throw Abandoned{};
  }
};

// The threads that work on one thing. Each runs the same code, and all make the same calls of `sum`.
struct Team {
  Int rank, size;
  Barriers* barriers;  // null unless some team of the parallel region has several threads: a barrier stops them all
  void** slots;        // one for each member

  bool leads() const { return rank == 0; }

  // This member's part of n items.
  Range share(Int n) const { return {n * rank / size, n * (rank + 1) / size}; }

  // Replaces every member's `data` by the sum of them all.
  template <class T>
  void sum(T* data, Int n) const {
    if (!barriers) return;
    slots[rank] = data;
    barriers->wait();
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
    barriers->wait();
  }

  // Calls body(t, team) for each task: on one thread if there are tasks enough, else on a share of the threads.
  template <class F>
  void for_tasks(Int tasks, F body) const {
    Range mine = share(tasks);
    Team part{0, 1, nullptr, nullptr};
    if (tasks < size) {
      const Int t = rank * tasks / size, first = ceil_div(t * size, tasks), end = ceil_div((t + 1) * size, tasks);
      mine = {t, t + 1};
      part = {rank - first, end - first, barriers, slots + first};
    }
    for (Int t = mine.begin; t < mine.end; ++t) body(t, part);
  }
};

// Runs body(team) on all of torch's threads, or on one if `work`, roughly in vector operations, would not repay waking
// them. A number in between would make OpenMP end threads and start them again.
template <class F>
void parallel(const Call& call, double work, F body) {
  const int threads = work > 2e4 ? call.threads : 1;
  Scratch<void*> slots(threads);
  Int failed_at = Barriers::kNever;
  const auto member = [&](Int rank, Int size) __attribute__((noinline)) {
    Barriers barriers{&failed_at};
    try {
      try {
        body(Team{rank, size, size > 1 ? &barriers : nullptr, slots});
      } catch (const std::bad_alloc&) {
        __atomic_store_n(&failed_at, barriers.passed, __ATOMIC_RELAXED);
      }
      if (size > 1) barriers.wait();
    } catch (const Barriers::Abandoned&) {
    }
  };
#ifdef _OPENMP
  if (threads > 1) {
    const Clock::time_point start = Clock::now();
    Clock::rep delay = 0;
#pragma omp parallel num_threads(threads) reduction(max : delay)
    {
      delay = (Clock::now() - start).count();
      member(omp_get_thread_num(), omp_get_num_threads());
    }
    note_start_delay(Clock::duration(delay), threads);
  } else
#endif
    member(0, 1);
  if (failed_at != Barriers::kNever) throw std::bad_alloc();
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
