// Compiled once for each instruction set, with INSTRUCTION_SET naming its namespace.
#include "cpu/backward.h"
#include "cpu/copy.h"
#include "cpu/forward.h"
#include "cpu/target.h"

namespace lstm::cpu::INSTRUCTION_SET {

extern const Kernels kKernels = {
    [](const Layer& layer, Processor processor) {
      (layer.dtype == Dtype::kFloat64 ? forward<double> : forward<float>)(layer, processor);
    },
    [](const Layer& layer, Processor processor) {
      (layer.dtype == Dtype::kFloat64 ? backward<double> : backward<float>)(layer, processor);
    },
    [](const MaskedCopy& job) {
      (job.to.dtype == Dtype::kFloat64 ? copy<double> : copy<float>)(job);
    },
};

}  // namespace lstm::cpu::INSTRUCTION_SET
