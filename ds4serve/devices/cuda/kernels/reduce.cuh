// Reductions with a fixed order. Every thread that takes part gets the result.
#pragma once
#include "views.cuh"

constexpr unsigned ALL_LANES = 0xffffffff;

struct Sum {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  DEVICE unsigned long long operator()(unsigned long long a, unsigned long long b) const { return a > b ? a : b; }
};

// Over the lanes that differ only in the bits from FIRST up to, but not including, END.
template <int END = 32, int FIRST = 1, class T, class Op>
DEVICE T across_lanes(T value, Op op) {
#pragma unroll
  for (int bit = FIRST; bit < END; bit *= 2) value = op(value, __shfl_xor_sync(ALL_LANES, value, bit));
  return value;
}

// THREADS is a power of two, unless a value may count twice, as for a maximum.
template <int THREADS, class T, class Op>
DEVICE T across_block(T value, Op op) {
  value = across_lanes(value, op);
  if constexpr (THREADS > 32) {
    __shared__ T of_warp[THREADS / 32];
    if (lane() == 0) of_warp[warp()] = value;
    __syncthreads();
    value = across_lanes<THREADS&(THREADS - 1) ? 32 : THREADS / 32>(of_warp[lane() % (THREADS / 32)], op);
    __syncthreads();
  }
  return value;
}

// The sum over the threads before this one, in a block of 1,024, and the total.
DEVICE unsigned sum_before(unsigned value, unsigned& total) {
  __shared__ unsigned of_warp[32];
  auto through_lane = [](unsigned sum) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      unsigned lower = __shfl_up_sync(ALL_LANES, sum, distance);
      if (lane() >= distance) sum += lower;
    }
    return sum;
  };
  unsigned in_warp = through_lane(value);
  if (lane() == 31) of_warp[warp()] = in_warp;
  __syncthreads();
  unsigned own = of_warp[lane()], through = through_lane(own);
  __syncthreads();
  total = __shfl_sync(ALL_LANES, through, 31);
  return __shfl_sync(ALL_LANES, through - own, warp()) + in_warp - value;
}

// Unsigned numbers in the order of the floats, with -0 equal to 0.
DEVICE unsigned ordered(float value) {
  unsigned bits = __float_as_uint(value + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

// A value and its index in one number, whose maximum is the first of the largest values. None is 0.
using Ranked = unsigned long long;
DEVICE Ranked ranked(float value, int index) { return (Ranked)ordered(value) << 32 | ~(unsigned)index; }
DEVICE int index_of(Ranked best) { return ~(unsigned)best; }

DEVICE float inverse_rms(float squares, int width, float epsilon) { return 1 / sqrtf(squares / width + epsilon); }
DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
DEVICE float silu(float x) { return x / (1 + expf(-x)); }
DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }
