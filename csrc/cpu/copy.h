// Dropout between layers, and plain copies.
#pragma once

#include "cpu/storage.h"

namespace lstm::cpu::INSTRUCTION_SET {

template <class Real>
void copy(const MaskedCopy& job) {
  prefer_huge_pages(job.to, job.count);
  if (!job.keep)
    return void(std::memcpy(job.to.data, job.from.data, job.count * size_of(job.to.dtype)));
  const auto* keep = reinterpret_cast<const unsigned char*>(job.keep);
  for (i64 at = 0; at < job.count; at += kLanes<Real>) {
    const i64 count = job.count - at;
    Vector<Real> factor{};
    if (count >= kLanes<Real>) {
      UNROLL for (int lane = 0; lane < kLanes<Real>; ++lane) factor[lane] = keep[at + lane];
    } else {
      for (int lane = 0; lane < count; ++lane) factor[lane] = keep[at + lane];
    }
    store<Real>(job.to, at, count, load<Real>(job.from, at, count) * (factor * Real(job.scale)));
  }
}

}  // namespace lstm::cpu::INSTRUCTION_SET
