// The kernels that have a file of their own; rows.cpp puts them in the table.
#pragma once

#include "ops/cpu/kernels.h"

namespace outrider::ops::cpu::OUTRIDER_ISA {

void multiply_floats(const PanelProduct& product);
void multiply_quantised(const PanelProduct& product);
void multiply_staged(const PanelProduct& product);
void quantise(const float* values, int count, InputBits bits, InputBlock* blocks);
void attend_page(const PageAttention& page);
void score_blocks(const float* queries, int heads, int head_size, const Half* keys, int count, float* scores);
void update_strip(const StripUpdate& update);
void convolve(const float* const* inputs, const float* taps, float length, float* out);

}  // namespace outrider::ops::cpu::OUTRIDER_ISA
