// A pass as the CPU's interpreter runs it. lstm_ext/scanning/backends/bytecode.py writes it.
#pragma once

#include <vector>

#include "scan/operations.h"

namespace lstm::scan {

#define LSTM_SCAN_OTHER_OPCODES(X)                                    \
  X(fma)        /* a * b + c */                                       \
  X(add3)       /* a + b + c */                                       \
  X(copy)       /* the only one that leaves the next columns alone */ \
  X(load)       /* from input `index`, starting at column `start` */  \
  X(store)      /* to output `index`, likewise */                     \
  X(accumulate) /* adds every row to the destination */               \
  X(sum)                                                              \
  X(amax)                                                             \
  X(gather) /* by table `index` */

enum class Opcode {
#define LSTM_SCAN_NAME(name, ...) name,
  LSTM_SCAN_OPERATIONS(LSTM_SCAN_NAME) LSTM_SCAN_OTHER_OPCODES(LSTM_SCAN_NAME)
#undef LSTM_SCAN_NAME
};

// What the rows of a scratch matrix stand for.
enum class Scope {
  kTile,    // the few batch rows that a thread takes through a stage at a time
  kSums,    // one row for each thread
  kShared,  // one row for all
  kSlot,    // the rows of a block of the batch
  kToken,   // the tokens of a chunk
};

struct Area {
  Scope scope;
  int width;
};
// The first areas of every pass. They are followed by one for each state.
enum { kTileArea, kSumsArea, kSharedArea, kFirstStateArea };

struct Place {
  int area, column;
  bool broadcast;
};

struct Instruction {
  Opcode opcode;
  int width, index, start;
  Place to, a, b, c;
};

// Between the first columns of two areas.
struct GemmInstruction {
  int weight, from, to;
};

struct Stage {
  std::vector<GemmInstruction> gemms;
  std::vector<Instruction> instructions;
};

// Columns of an area that an operand fills before the loop, or that fill a gradient after it.
struct Binding {
  enum Kind { kVector, kScalar, kConstant, kRow, kKeep, kVectorGradient } kind;
  int index, start, width;
  Place place;
  double constant;
};

struct Code {
  bool backward;
  int states;
  std::vector<std::pair<int, int>> weights;  // rows and columns
  std::vector<Area> areas;
  std::vector<Binding> bindings;
  std::vector<std::vector<int>> tables;
  // For each chunk: `loads` and `before`, every step's `stages`, then the other GEMMs.
  std::vector<Instruction> loads;
  std::vector<GemmInstruction> before;
  std::vector<Stage> stages;
  std::vector<GemmInstruction> after;
  std::vector<Instruction> stores;                // one for each of `after`
  std::vector<GemmInstruction> weight_gradients;  // from^T * to
};

}  // namespace lstm::scan
