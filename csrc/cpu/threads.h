// Teams of OpenMP threads that are safe across fork().
#pragma once

#include <functional>

namespace lstm::cpu {

// Calls work(thread, team size) on a team of at most `threads`. It must not throw.
void run_team(int threads, const std::function<void(int, int)>& work);

// Whether run_team starts new threads each time, which only long jobs repay.
bool teams_start_slowly();

}  // namespace lstm::cpu
