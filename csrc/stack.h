// A stack of layers in one pass: cuts the call's tensors into layers and runs them in order.
#pragma once

#include <vector>

#include "backend.h"

namespace lstm {

struct WeightField {
  const char* name;
  Array Weights::* member;
};

// By their names in lstm_ext.functional.Weights.
constexpr WeightField kWeightFields[] = {
    {"weight_ih", &Weights::ih},       {"weight_hh", &Weights::hh},
    {"bias_ih", &Weights::bias_ih},    {"bias_hh", &Weights::bias_hh},
    {"weight_hr", &Weights::hr},       {"weight_ph", &Weights::peephole},
    {"weight_ln_ih", &Weights::ln_ih}, {"weight_ln_hh", &Weights::ln_hh},
    {"weight_ln_c", &Weights::ln_c},   {"bias_ln_c", &Weights::ln_c_bias}};

struct Stack {
  // The first layer, with y and dy those of the last. Its first direction's states, mask and
  // saved tensors are the starts of arrays that cover every layer and direction.
  Layer whole;
  int layers;
  std::vector<Weights> weights, gradients;  // by layer, then direction
  std::vector<i64> batch_sizes;             // packed input only
  // The saved outputs of the layers. Where backward recomputes the gates they are as the layers
  // gave them. Otherwise they are after dropout, and the last is left out.
  Array outputs;
  bool keeps_every_output;
  const bool* dropout_masks;  // [layers - 1, tokens, y_stride] dropout between layers
  double dropout_scale;
};

void forward(const Stack& stack, Backend& backend);
void backward(const Stack& stack, Backend& backend);

}  // namespace lstm
