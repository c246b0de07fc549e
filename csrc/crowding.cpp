#include "crowding.h"

#if defined(_OPENMP) && defined(__linux__)
#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

namespace dcn {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kLate = 1ms, kStay = 2s;

// libgomp ends the process if it cannot start a thread, so this tries first.
bool can_start(int count) {
  std::vector<std::thread> threads;
  try {
    while (static_cast<int>(threads.size()) < count) threads.emplace_back([] {});
  } catch (const std::exception&) {
  }
  for (std::thread& thread : threads) thread.join();
  return static_cast<int>(threads.size()) == count;
}

// A team lasts as long as the thread that started it.
void keep_sleepers(int count) {
  if (!can_start(count)) return;
#pragma omp parallel num_threads(count + 1)
  asm volatile("");
  std::this_thread::sleep_for(kStay);
}

}  // namespace

void note_start_delay(Clock::duration delay, int threads) {
  static std::atomic<Clock::time_point> last_late{}, sleepers_leave{};
  if (delay < kLate) return;
  const Clock::time_point now = Clock::now(), before = last_late.exchange(now);
  if (now - before > 20 * delay || now < sleepers_leave.load()) return;  // a rare late start costs little
  sleepers_leave = now + kStay;
  try {
    std::thread(keep_sleepers, std::max(1, omp_get_num_procs() - threads + 1)).detach();
  } catch (const std::exception&) {
  }
}

}  // namespace dcn
#else
void dcn::note_start_delay(Clock::duration, int) {}
#endif
