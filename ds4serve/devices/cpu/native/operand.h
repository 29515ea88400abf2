// The input of a matrix product. A row holds its floats, for float weights, and then the same in integer groups.
#pragma once

#include "arguments.h"
#include "simd.h"

constexpr int GROUP = 32;

// 16-bit numbers lose next to nothing, and AVX2 multiplies them as fast as signed bytes, whose signs it must move
// first.
struct OperandGroup {
  int32_t pairs[GROUP / 2];
  float scale;
  float sums[2];  // of each half's numbers, for types with offsets
  float sum;
};
static_assert(sizeof(OperandGroup) == 80, "footprint.py counts on this");

inline Int operand_stride(Int columns) {
  return divide_up(columns * sizeof(float) + columns / GROUP * sizeof(OperandGroup), 64) * 64;
}

// A row, from some column on.
struct OperandRow {
  float* floats;
  OperandGroup* groups;

  OperandRow() = default;
  OperandRow(const View& operand, Int row, Int column = 0)
      : floats(operand.row(row) + column),
        groups(reinterpret_cast<OperandGroup*>(operand.row(row) + operand.columns) + column / GROUP) {}

  // Makes the groups of the first `columns` floats. One that isn't finite spoils its group's scale, so it shows.
  void quantize(Int columns) const {
    using Shorts = int16_t __attribute__((vector_size(2 * LANES)));
    constexpr float LARGEST = 32767;  // times 128 times 32 still fits a 32-bit sum
    for (Int g = 0; g < columns / GROUP; g++) {
      const float* x = floats + g * GROUP;
      Ints sizes = {}, sums[2] = {};
      for (int i = 0; i < GROUP; i += LANES) sizes = larger(sizes, Ints(load(x + i)) & 0x7fffffff);
      float scale = __builtin_bit_cast(float, lane_max(sizes)) / LARGEST;
      float inverse = scale > 0x1p-126f ? 1 / scale : 0;
      UNROLLED for (int i = 0; i < GROUP; i += LANES) {
        Ints numbers = Ints(load(x + i) * inverse + ROUNDER) << 16 >> 16;
        Shorts narrow = __builtin_convertvector(numbers, Shorts);
        std::memcpy(groups[g].pairs + i / 2, &narrow, sizeof narrow);
        sums[i / 16] += numbers;
      }
      groups[g].scale = scale;
      for (int half = 0; half < 2; half++) groups[g].sums[half] = scale * lane_sum(sums[half]);
      groups[g].sum = groups[g].sums[0] + groups[g].sums[1];
    }
  }
};
