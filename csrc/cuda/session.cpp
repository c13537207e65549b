#include "cuda/session.h"

#include <algorithm>

namespace lstm::cuda {

void Target::run(StackPass pass, const Stack& stack, const Allocator& allocator) const {
  Session session(*this, allocator);
  pass(stack, session);
}

Session::Session(const Target& target, const Allocator& allocator)
    : target(target),
      support(*target.support),
      blas(*target.blas, reinterpret_cast<void*>(target.blas_handle), target.exact),
      allocator_(allocator) {}

const i64* Session::share(const std::vector<i64>& table) {
  host_offsets = table.data();
  table_ = allocate(table.size(), Dtype::kFloat64);
  i64* const destination = static_cast<i64*>(table_.array.data);
  for (size_t first = 0; first < table.size(); first += TablePiece::kCapacity) {
    TablePiece piece{destination + first, lesser(TablePiece::kCapacity, table.size() - first)};
    std::copy_n(table.begin() + first, piece.count, piece.above_base);
    launch(support.write_table, {1, kSupportThreads}, &piece);
  }
  return destination;
}

}  // namespace lstm::cuda
