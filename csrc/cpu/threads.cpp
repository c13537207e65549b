// GNU's OpenMP keeps a pool of threads for each thread that has led a team. A forked child inherits
// the pool without its threads, and waits for them for ever in its first parallel region.
#include "cpu/threads.h"

#include <omp.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>
#include <sstream>
#include <string>
#include <thread>

namespace lstm::cpu {
namespace {

bool forked_without_exec() {
  constexpr unsigned kForkedWithoutExec = 0x40;  // the kernel's PF_FORKNOEXEC
  std::string status, skipped;
  std::getline(std::ifstream("/proc/self/stat"), status, '\0');
  std::istringstream after_name(status.substr(status.rfind(')') + 1));
  for (int field = 0; field < 6; ++field) after_name >> skipped;
  unsigned flags = 0;
  after_name >> flags;
  return flags & kForkedWithoutExec;
}

// If this module is loaded only after a fork, nothing has emptied the pool of the thread that
// forked.
const bool kLoadedAfterFork = forked_without_exec();

bool pool_may_be_dead() { return kLoadedAfterFork && syscall(SYS_gettid) == getpid(); }

// Emptying the pool before each fork lets both processes start a new one. It is torch's pool too,
// so a team of ours cannot make torch's own operators hang in a child either.
[[maybe_unused]] const int kForkHandler = pthread_atfork(
    [] {
      if (!pool_may_be_dead()) omp_pause_resource_all(omp_pause_soft);
    },
    nullptr, nullptr);

void run_region(int threads, const std::function<void(int, int)>& work) {
#pragma omp parallel num_threads(threads)
  work(omp_get_thread_num(), omp_get_num_threads());
}

}  // namespace

void run_team(int threads, const std::function<void(int, int)>& work) {
  if (threads == 1) return work(0, 1);
  if (!pool_may_be_dead()) return run_region(threads, work);
  // A nested region does without the pool.
#pragma omp parallel num_threads(1)
  run_region(threads, work);
}

void Barrier::arrive_and_wait(int team_size) {
  ++arrived_;
  while (arrived_ < team_size) std::this_thread::yield();
}

bool teams_start_slowly() { return pool_may_be_dead(); }

}  // namespace lstm::cpu
