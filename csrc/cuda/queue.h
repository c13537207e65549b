// Sends work to a stream. Small jobs wait, to share one launch, until something depends on them:
// the results are those of doing every job in the order given.
#pragma once

#include <optional>

#include "cuda/launch.h"
#include "cuda/target.h"

namespace lstm::cuda {

class Queue {
 public:
  // For a dry run, which runs nothing and only notes the workspace that cuBLAS will want.
  explicit Queue(const Target& target) : target_(target), dry_run_(true) {}
  Queue(const Target& target, void* workspace, i64 workspace_bytes);

  bool is_dry_run() const { return dry_run_; }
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

  // Whether a GEMM of this shape goes to cuBLAS, or is so small that it joins the other jobs.
  bool goes_to_cublas(i64 rows, i64 columns, i64 size_k, Dtype dtype) const;
  void multiply(const Gemm& gemm);
  // Computes W_ih x. Only its terms can be large enough for the order of a true float32 sum to show
  // in the results, so in true float32 it always goes to cuBLAS, as in torch's layer.
  void multiply_input(const Gemm& gemm);
  // Two GEMMs of one shape in one call. One of them must have the lower address in all three
  // matrices.
  void multiply(const Gemm& first, const Gemm& second);

  // Launches the waiting jobs first, since the kernel may depend on any of them.
  void launch(CUfunction function, const Shape& shape, const void* argument);
  void flush();

 private:
  struct Access {
    Extent extent;
    bool writes;
  };

  // Launches the waiting jobs if any conflicts with these accesses.
  void clear_way(std::initializer_list<Access> accesses);
  // Notes the accesses of a job that will wait, after a flush if they conflict or there is no room.
  void admit(bool has_room, std::initializer_list<Access> accesses);
  AuxOp& add_aux_op(AuxOp::Kind kind, i64 blocks, std::initializer_list<Access> accesses);
  void add_gemm(const Gemm& gemm);
  void call_cublas(const Gemm& first, const Gemm* second);
  bool goes_to_cublas(const Gemm& gemm) const;
  bool is_exact(Dtype dtype) const { return target_.settings.exact && dtype == Dtype::kFloat32; }
  int split_k(i64 tiles, i64 rounds) const;

  const Target& target_;
  const bool dry_run_;
  void* workspace_ = nullptr;
  i64 workspace_bytes_ = 0;
  std::optional<Blas> blas_;

  // The waiting jobs. Auxiliary operations are kept in `preparation_`, but share the launch of the
  // small GEMMs if there are any.
  Preparation preparation_;
  SmallGemms gemms_;
  const Recurrence* packer_ = nullptr;
  std::vector<Access> accesses_;
};

}  // namespace lstm::cuda
