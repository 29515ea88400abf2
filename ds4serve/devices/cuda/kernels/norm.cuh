// A row that a block holds in registers, four consecutive numbers at a time.
#pragma once
#include "reduce.cuh"

template <int WIDTH, int THREADS>
struct HeldRow {
  static constexpr int count = divide_up(WIDTH, 4 * THREADS);
  Four parts[count] = {};

  // Calls visit(numbers, column, i) for the thread's i-th four.
  template <class Visit>
  DEVICE void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < count; i++)
      if (int column = 4 * (i * THREADS + threadIdx.x); column < WIDTH) visit(parts[i], column, i);
  }

  DEVICE void load(float* row) {
    each([&](Four& v, int column, int) { v = four(row + column); });
  }

  DEVICE void normalize(const HeldRow& weight, float epsilon) {
    float squares = 0;
    each([&](Four& v, int, int) { squares += v.squares(); });
    float factor = inverse_rms(across_block<THREADS>(squares, Sum{}), WIDTH, epsilon);
    each([&](Four& v, int, int i) {
#pragma unroll
      for (int j = 0; j < 4; j++) v[j] = v[j] * factor * weight.parts[i][j];
    });
  }

  DEVICE void store(View<half> operand, View<float> exact, int row) {
    each([&](Four& v, int column, int) {
      store_operand(operand[row], column, v);
      if (exact) four(exact[row] + column) = v;
    });
  }
};
