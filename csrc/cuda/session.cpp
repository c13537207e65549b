#include "cuda/session.h"

namespace lstm::cuda {
namespace {

// The address of a dry run's memory, which is never touched. It is well aligned, and so far from
// zero that no offset makes it null.
void* const kNowhere = reinterpret_cast<void*>(1ull << 56);

}  // namespace

void Target::run(StackPass pass, const Stack& stack, const Allocator& allocator) const {
  run([&](Session& session) { pass(stack, session); }, allocator);
}

void Target::run(const std::function<void(Session&)>& pass, const Allocator& allocator) const {
  Session dry_run(*this);
  pass(dry_run);
  const i64 workspace_bytes = round_up(dry_run.queue.workspace_bytes(), Arena::kGrain);
  const i64 bytes = workspace_bytes + dry_run.arena.peak();
  // With one grain to spare, in case the allocator aligns less.
  const Buffer memory = bytes ? allocator((bytes + Arena::kGrain) / 8, Dtype::kFloat64) : Buffer{};
  char* const first =
      reinterpret_cast<char*>(round_up(address_of(memory.array.data), Arena::kGrain));
  Session session(*this, allocator, first + workspace_bytes, first, workspace_bytes);
  try {
    pass(session);
    session.queue.flush();
  } catch (const LaunchRefused& refusal) {  // which invites a retry with another kernel
    if (session.has_spent_gates) throw std::runtime_error(refusal.what());
    throw;
  }
}

Session::Session(const Target& target) : target(target), queue(target), arena(kNowhere) {}

Session::Session(const Target& target, const Allocator& allocator, void* scratch, void* workspace,
                 i64 workspace_bytes)
    : target(target),
      queue(target, workspace, workspace_bytes),
      arena(scratch),
      allocator_(&allocator) {}

const i64* Session::share(const std::vector<i64>& table) {
  host_offsets = table.data();
  table_ = allocate(table.size(), Dtype::kFloat64);
  queue.write_table(static_cast<i64*>(table_.array.data), table);
  return static_cast<i64*>(table_.array.data);
}

// Copies a flat array as full rows and one short one, since only full rows are sure to vectorise.
void Session::copy(const MaskedCopy& job) {
  constexpr i64 kRow = 1024;
  const auto copy_rows = [&](i64 first, i64 rows, i64 columns) {
    Source source(dense(job.from + first, rows, columns));
    source.mask = job.keep ? job.keep + first : nullptr;
    source.scale = job.scale;
    queue.copy(dense(job.to + first, rows, columns), source);
  };
  copy_rows(0, job.count / kRow, kRow);
  copy_rows(job.count / kRow * kRow, 1, job.count % kRow);
}

const Session::Kept& Session::find(WeightStore& store, const WeightStore::Key& key) {
  return store.get<Kept>(key, [] { return std::make_shared<Kept>(); });
}

Buffer Session::placeholder(Dtype dtype) { return {nullptr, {kNowhere, dtype}}; }

// Waits for the contents, because any stream may read them from now on.
Array Session::publish(const Kept& kept, const Buffer& buffer) {
  queue.flush();
  target.support.device.wait_for(target.stream);
  std::call_once(kept.once, [&] {
    kept.buffer = buffer;
    kept.ready.store(true, std::memory_order_release);
  });
  return kept.buffer.array;
}

}  // namespace lstm::cuda
