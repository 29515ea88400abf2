// A causal convolution of four taps, for the four channels that a thread holds. `Convolution` has the definition.
#pragma once
#include "reduce.cuh"

DEVICE float quick_sigmoid(float x) { return quick_inverse(1 + quick_exp(-x)); }

template <int CHANNELS, int DILATION>
struct Convolution {
  static constexpr int length = 3 * DILATION + 1;
  View<float> taps, ring;

  DEVICE float* entry(int slot, int position) const { return ring[slot] + position % length * CHANNELS; }

  DEVICE void load_taps(int column, Four (&own)[4]) const {
#pragma unroll
    for (int c = 0; c < 4; c++) own[c] = four(taps[column + c]);
  }

  // The inputs of the first three taps: rows of x from position `first` on, and the ring's before that.
  DEVICE void load_past(View<float> x, int row, int position, int first, int slot, int column, Four (&own)[4]) const {
#pragma unroll
    for (int t = 0; t < 3; t++) {
      int age = (3 - t) * DILATION, member = position - age;
      own[t] = member < 0 ? Four{} : four((member >= first ? x[row - age] : entry(slot, member)) + column);
    }
  }

  static DEVICE Four apply(const Four (&own_taps)[4], const Four (&inputs)[4]) {
    Four out = {};
#pragma unroll
    for (int c = 0; c < 4; c++) {
#pragma unroll
      for (int t = 0; t < 4; t++) out[c] = fmaf(own_taps[c][t], inputs[t][c], out[c]);
      out[c] = out[c] * quick_sigmoid(out[c]);
    }
    return out;
  }
};
