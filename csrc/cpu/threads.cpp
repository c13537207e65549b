// Parallel regions are opened through the entry points of the OpenMP runtime that torch has loaded.
// Linking against a runtime could bring a second one, whose threads would compete with torch's.
#include "cpu/threads.h"

#include <cstdint>
#include <thread>

#include "system.h"

namespace lstm::cpu {
namespace {

// The ident_t of LLVM's and Intel's runtimes.
struct SourceLocation {
  int32_t reserved = 0, flags = 2, more_reserved[2] = {};
  const char* text = ";lstm_ext;run_team;0;0;;";
};
using Microtask = void(int32_t*, int32_t*, void* argument);

#define ENTRY_POINT(name, ...)                 \
  std::add_pointer_t<__VA_ARGS__> const name = \
      reinterpret_cast<std::add_pointer_t<__VA_ARGS__>>(system::find_openmp_symbol(#name))
struct OpenMp {
  ENTRY_POINT(omp_get_thread_num, int());
  ENTRY_POINT(omp_get_num_threads, int());
  ENTRY_POINT(omp_get_max_threads, int());
  ENTRY_POINT(omp_pause_resource_all, int(int kind));
  // GNU's
  ENTRY_POINT(GOMP_parallel, void(void (*)(void*), void*, unsigned threads, unsigned flags));
  // LLVM's and Intel's
  ENTRY_POINT(__kmpc_global_thread_num, int32_t(SourceLocation*));
  ENTRY_POINT(__kmpc_push_num_threads, void(SourceLocation*, int32_t caller, int32_t threads));
  ENTRY_POINT(__kmpc_fork_call, void(SourceLocation*, int32_t arguments, Microtask*, ...));

  bool is_gnu() const { return GOMP_parallel && !__kmpc_fork_call; }
};
#undef ENTRY_POINT

const OpenMp& openmp() {
  static const OpenMp found;
  return found;
}

// GNU's runtime keeps a pool of threads for each thread that has led a team. A forked child
// inherits the pool without its threads, and waits for them for ever in its first parallel region.
bool pool_may_be_dead() { return openmp().is_gnu() && system::forked_before_import(); }

// Before a fork, this lets both processes start a new pool. It is torch's pool too, so a team of
// ours cannot make torch's own operators hang in a child either.
void empty_pool() {
  constexpr int kSoftPause = 1;
  if (!openmp().is_gnu() || !openmp().omp_pause_resource_all || pool_may_be_dead()) return;
  openmp().omp_pause_resource_all(kSoftPause);
}
[[maybe_unused]] const bool kForkHandler = (system::call_before_fork(empty_pool), true);

template <class Body>
void run_region(int threads, Body body) {
  if (openmp().is_gnu()) {
    return openmp().GOMP_parallel([](void* erased) { (*static_cast<Body*>(erased))(); }, &body,
                                  threads, 0);
  }
  static SourceLocation location;
  Microtask* const task = [](int32_t*, int32_t*, void* erased) { (*static_cast<Body*>(erased))(); };
  openmp().__kmpc_push_num_threads(&location, openmp().__kmpc_global_thread_num(&location),
                                   threads);
  openmp().__kmpc_fork_call(&location, 1, task, &body);
}

}  // namespace

void run_team(int threads, const std::function<void(int, int)>& work) {
  // torch can be built without OpenMP.
  if (threads == 1 || !(openmp().GOMP_parallel || openmp().__kmpc_fork_call)) return work(0, 1);
  const auto member = [&] {
    const int thread = openmp().omp_get_thread_num();
    if (thread < threads) work(thread, min(threads, openmp().omp_get_num_threads()));
  };
  // A nested region does without the pool.
  if (pool_may_be_dead()) return run_region(1, [&] { run_region(threads, member); });
  // GNU's runtime ends the threads that a region leaves out, and torch's next operator would have
  // to start them again. So they all join, and those that are not needed do nothing.
  run_region(openmp().is_gnu() ? max(threads, openmp().omp_get_max_threads()) : threads, member);
}

void Barrier::arrive_and_wait(int team_size) {
  ++arrived_;
  while (arrived_ < team_size) std::this_thread::yield();
}

bool teams_start_slowly() { return pool_may_be_dead(); }

}  // namespace lstm::cpu
