// RoPE, and the rounding of cached rows.
#pragma once
#include "reduce.cuh"

// The sines and cosines of one position, which a whole block makes together, before it awaits the previous kernel.
template <int PAIRS>
struct Rope {
  const float2* angles;

  DEVICE Rope(int position, View<float> frequencies) {
    __shared__ float2 table[PAIRS];
    for (int pair = threadIdx.x; pair < PAIRS; pair += blockDim.x) {
      // Whole turns are dropped in double precision, so that an angle of a million radians loses nothing.
      double whole = (double)(position * frequencies.data[pair]) * 0.15915494309189535;
      sincospif(2 * (float)(whole - rint(whole)), &table[pair].x, &table[pair].y);
    }
    __syncthreads();
    angles = table;
  }

  // Rotates those of COUNT numbers from `column` on that are among the row's last 2 * PAIRS. DIRECTION -1 undoes it.
  template <int WIDTH, int DIRECTION = 1, int COUNT>
  DEVICE void rotate(float (&v)[COUNT], int column) const {
    if (column + COUNT <= WIDTH - 2 * PAIRS) return;
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) {
      int pair = (column + i - WIDTH) / 2 + PAIRS;
      if (2 * PAIRS % COUNT && pair < 0) continue;
      float sine = DIRECTION * angles[pair].x, cosine = angles[pair].y, first = v[i];
      v[i] = first * cosine - v[i + 1] * sine, v[i + 1] = first * sine + v[i + 1] * cosine;
    }
  }

  // The same for a row's first 2 * PAIRS, in adjacent lanes, where i pairs with i + PAIRS. Whole warps call it.
  DEVICE void rotate_split(Four& v, int column) const {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float2 angle = angles[column % PAIRS + i];
      float other = __shfl_xor_sync(ALL_LANES, v[i], PAIRS / 4);
      if (column < 2 * PAIRS) v[i] = v[i] * angle.y + other * (column < PAIRS ? -angle.x : angle.x);
    }
  }

  template <int WIDTH, bool SPLIT>
  DEVICE void rotate_head(Four& v, int column) const {
    SPLIT ? rotate_split(v, column) : rotate<WIDTH>(v.v, column);
  }
};

// No RoPE.
template <>
struct Rope<0> {
  template <class... Ignored>
  DEVICE Rope(Ignored...) {}
  template <int WIDTH, bool SPLIT>
  DEVICE void rotate_head(Four&, int) const {}
  template <int WIDTH, int DIRECTION = 1, int COUNT>
  DEVICE void rotate(float (&)[COUNT], int) const {}
};

enum Rounding { NONE, FP8, FP4 };

// LANES adjacent lanes share a scale. The small float has FRACTION bits, and no exponent below LOWEST.
template <int LANES, int FRACTION, int LOWEST>
DEVICE Four round_block(Four v, float largest_value, float least_size) {
  float size = across_lanes<LANES>(fmaxf(fmaxf(fabsf(v[0]), fabsf(v[1])), fmaxf(fabsf(v[2]), fabsf(v[3]))), Max{});
  float scale = __uint_as_float(__float_as_uint(fmaxf(size, least_size) / largest_value) + 0x7fffff & 0x7f800000);
#pragma unroll
  for (int i = 0; i < 4; i++) {
    float scaled = v[i] / scale;
    int exponent = max(int(__float_as_uint(scaled) >> 23 & 255), 127 + LOWEST) - FRACTION;
    v[i] = rintf(scaled * __uint_as_float(254 - exponent << 23)) * __uint_as_float(exponent << 23) * scale;
  }
  return v;
}

// Of the 128 numbers that a warp holds.
DEVICE Four hadamard(Four v) {
  v = {v[0] + v[1], v[0] - v[1], v[2] + v[3], v[2] - v[3]};
  v = {v[0] + v[2], v[1] + v[3], v[0] - v[2], v[1] - v[3]};
#pragma unroll
  for (int i = 0; i < 4; i++) {
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) {
      float other = __shfl_xor_sync(ALL_LANES, v[i], bit);
      v[i] = lane() & bit ? other - v[i] : v[i] + other;
    }
    v[i] *= 0.08838834764831845f;
  }
  return v;
}

// Rotates and rounds a row, of which each thread of whole warps holds the four numbers at `column`.
template <int WIDTH, int ROUNDING, bool SPLIT = false, int PAIRS>
DEVICE uint2 as_cached(Four v, int column, const Rope<PAIRS>& rope) {
  rope.template rotate_head<WIDTH, SPLIT>(v, column);
  if constexpr (ROUNDING == FP8) {
    Four rounded = round_block<16, 3, -6>(v, 448, 1e-4f);
    if (column < WIDTH - 2 * PAIRS) v = rounded;
  }
  if constexpr (ROUNDING == FP4) {
    static_assert(WIDTH == 128);
    v = round_block<8, 1, 0>(hadamard(v), 6, 6 * 0x1p-126f);
  }
  return v.fp16();
}
