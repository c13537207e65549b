// Sends work to a stream. Small jobs wait, to share one launch, until something depends on them:
// the results are those of doing every job in the order given.
#pragma once

#include <optional>

#include "cuda/launch.h"
#include "cuda/target.h"

namespace lstm::cuda {

class Queue {
 public:
  // For a rehearsal, which runs nothing and only notes the workspace that cuBLAS will want.
  explicit Queue(const Target& target) : target_(target), rehearsing_(true) {}
  Queue(const Target& target, void* workspace, i64 workspace_bytes);

  bool rehearsing() const { return rehearsing_; }
  i64 workspace_bytes() const { return workspace_bytes_; }

  // Columns that `from` lacks become zeros.
  void copy(const Matrix& to, const Source& from);
  void zero(void* memory, i64 bytes);
  // Writes the sum of the matrix's rows to each array that is given.
  void sum(const Matrix& from, Array to, Array also = {});
  void check_permutation(const i64* order, i64* scratch, i64 count);
  void write_table(i64* to, const std::vector<i64>& table);
  // A launch takes one layer's packings. `hh_bytes` is for a W_hh that a job may be computing.
  void pack(const Recurrence& recurrence, const Packing& packing, i64 hh_bytes);

  // Whether a product of this shape goes to cuBLAS, or is so small that it joins the other jobs.
  bool goes_to_cublas(i64 rows, i64 columns, i64 depth, Dtype dtype) const;
  void multiply(const Multiplication& product);
  // W_ih x. Only its terms can be large enough for the order of a true float32 sum to show in the
  // results, so there it is left to cuBLAS, as stock leaves it.
  void multiply_input(const Multiplication& product);
  // Two of one shape in one call. Either has the lower address in all three of its matrices.
  void multiply(const Multiplication& first, const Multiplication& second);

  // The kernel may depend on every job before it.
  void launch(CUfunction function, const Shape& shape, const void* argument);
  void flush();

 private:
  struct Access {
    Extent extent;
    bool writes;
  };

  // Launches the waiting jobs if any conflicts with these accesses.
  void clear_way(std::initializer_list<Access> accesses);
  // The same, or if there is no room, for a job that will wait too.
  void admit(bool has_room, std::initializer_list<Access> accesses);
  Chore& add_chore(Chore::Kind kind, i64 blocks, std::initializer_list<Access> accesses);
  void add_product(const Multiplication& product);
  void call_cublas(const Multiplication& first, const Multiplication* second);
  bool goes_to_cublas(const Multiplication& product) const;
  bool is_exact(Dtype dtype) const { return target_.settings.exact && dtype == Dtype::kFloat32; }
  int depth_warps(i64 tiles, i64 rounds) const;

  const Target& target_;
  const bool rehearsing_;
  void* workspace_ = nullptr;
  i64 workspace_bytes_ = 0;
  std::optional<Blas> blas_;

  // What waits. The chores are in `preparation_`, and go with the products if there are any.
  Preparation preparation_;
  Products products_;
  const Recurrence* packer_ = nullptr;
  std::vector<Access> accesses_;
};

}  // namespace lstm::cuda
