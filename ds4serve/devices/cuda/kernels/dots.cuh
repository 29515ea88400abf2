// Float32 matmuls with few outputs: routers and mixers. A block of 8 warps takes a chunk of 512 inputs, of which a
// lane holds four fours, and 8 rows at a time. A later kernel adds the chunks' sums in order.
#pragma once
#include "reduce.cuh"

// Sums COUNT values over the warp, as `across_lanes` would, but leaves a lane only the sum of its first. A lane's i-th
// value must belong with the (i ^ bit)-th of the lane that differs in that bit, so each shuffle serves two values.
template <int COUNT>
DEVICE float sum_staggered(float (&v)[COUNT]) {
#pragma unroll
  for (int bit = 1; bit < COUNT; bit *= 2)
#pragma unroll
    for (int i = 0; i < COUNT; i += 2 * bit) v[i] += __shfl_xor_sync(ALL_LANES, v[i + bit], bit);
  return across_lanes<32, COUNT>(v[0], Sum{});
}

// A warp takes PER_WARP outputs for ROWS rows at a time. ROWS is a power of two, and their product is at most 32.
template <int PER_WARP, int ROWS>
struct ChunkDots {
  static constexpr int together = PER_WARP & -PER_WARP;  // outputs whose sums share shuffles
  Four weights[PER_WARP][4];
  int first, outputs;

  // input(output, i) gives the lane's i-th four of that output's weights.
  template <class Input>
  DEVICE ChunkDots(int first_of_block, int outputs, Input input)
      : first(first_of_block + warp() * PER_WARP), outputs(outputs) {
#pragma unroll
    for (int o = 0; o < PER_WARP; o++)
#pragma unroll
      for (int i = 0; i < 4; i++) weights[o][i] = input(min(first + own_output(o), outputs - 1), i);
  }

  // load(row, x) gives the lane's fours of a row, and is called by one warp. sums(row) is where its sums go.
  template <class Load, class Sums>
  DEVICE void run(int rows, Load load, Sums sums) {
    __shared__ Four inputs[8][4][32];
    Four next[4] = {};
    if (8 * blockIdx.y + warp() < rows) load(8 * blockIdx.y + warp(), next);
    for (int first_row = 8 * blockIdx.y; first_row < rows; first_row += 8 * gridDim.y) {
#pragma unroll
      for (int i = 0; i < 4; i++) inputs[warp()][i][lane()] = next[i];
      __syncthreads();
      if (int row = first_row + 8 * gridDim.y + warp(); row < rows) load(row, next);
#pragma unroll 1
      for (int from = 0; from < min(8, rows - first_row) && first < outputs; from += ROWS) {
        float dots[PER_WARP / together][together * ROWS] = {};
#pragma unroll
        for (int i = 0; i < 4 * ROWS; i++) {
          Four x = inputs[from + own_row(i % ROWS)][i / ROWS][lane()];
#pragma unroll
          for (int k = 0; k < 4 * PER_WARP; k++) {
            int o = k % PER_WARP;
            float& dot = dots[o / together][o % together * ROWS + i % ROWS];
            dot = fmaf(weights[o][i / ROWS][k / PER_WARP], x[k / PER_WARP], dot);
          }
        }
        float dot;
#pragma unroll
        for (int i = 0; i < PER_WARP / together; i++)
          if (float sum = sum_staggered(dots[i]); i == 0 || lane() / (together * ROWS) == i) dot = sum;
        int row = first_row + from + own_row(0), output = first + lane() / ROWS;
        if (lane() < PER_WARP * ROWS && row < rows && output < outputs) sums(row)[output] = dot;
      }
      __syncthreads();
    }
  }

 private:
  // The lane's r-th row and o-th output, in the order that `sum_staggered` needs.
  static DEVICE int own_row(int r) { return r ^ lane() % ROWS; }
  static DEVICE int own_output(int o) { return o ^ lane() / ROWS % together; }
};

template <int CHUNKS, int STRIDE>
DEVICE float add_chunks(const float* sums) {
  float total = 0;
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++) total += sums[chunk * STRIDE];
  return total;
}
