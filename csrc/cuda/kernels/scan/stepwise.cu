// The stages of a step program between its GEMMs. Generated source goes before this file, and
// defines Program.
#include "cuda/kernels/scan/row.cuh"

namespace lstm::cuda {

INLINE void run_stage(Row& row, Time step, int stage) {
  if (row.move_to(step)) {
    Program::run(row, stage);
  } else if (stage == 0 && row.sequence.has_padding()) {
    Program::zero_token(row);
  }
}

// The barriers pass the states from the threads that write them to those that read them.
KERNEL(KERNEL_NAME, kThreads, ScanArguments, arguments) {
  constexpr int kLastStage = Program::kStages - 1;
  Row row(arguments);
  const Time step = arguments.step, steps = row.sequence.steps;
  if (kLastStage > 1 && arguments.stage > 0) return run_stage(row, step, arguments.stage);

  step == 0 ? Program::read_states(row) : run_stage(row, step - 1, kLastStage);
  sync_block();
  if (kLastStage > 0 && step < steps) return run_stage(row, step, 0);
  NO_UNROLL for (Time each = 0; kLastStage == 0 && each < steps; ++each) {
    run_stage(row, each, 0);
    sync_block();
  }
  Program::write_states(row);
}

}  // namespace lstm::cuda
