// Teams of torch's own OpenMP threads, which are safe across fork().
#pragma once

#include <atomic>
#include <functional>

namespace lstm::cpu {

// Calls work(thread, team size) on a team of at most `threads`. It must not throw.
void run_team(int threads, const std::function<void(int, int)>& work);

// For one use by one team. OpenMP's own would also wait for threads that the team leaves idle.
class Barrier {
 public:
  void arrive_and_wait(int team_size);

 private:
  std::atomic<int> arrived_{0};
};

// Whether run_team starts new threads each time, which only long jobs repay.
bool teams_start_slowly();

}  // namespace lstm::cpu
