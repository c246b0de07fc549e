// Sharing the cores with other processes.
//
// OpenMP's threads spin for milliseconds while they wait. That is fastest on an idle machine. On a busy one, a thread
// spins on the very core that the thread it waits for needs, and every parallel region, torch's included, takes that
// long. libgomp stops spinning while it manages more threads than there are cores. So when threads are seen to start
// late, some that only sleep are added for a while. The division of work, and so every result, stays the same.
#pragma once

#include <chrono>

namespace dcn {

using Clock = std::chrono::steady_clock;

// Told by each parallel region how long it took the last of its threads to start.
void note_start_delay(Clock::duration delay, int threads);

}  // namespace dcn
