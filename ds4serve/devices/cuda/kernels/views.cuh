// The arguments that `launcher.py` passes, and the layout of operands.
#pragma once
#include "ptx.cuh"

using byte = unsigned char;
using half = unsigned short;  // only its bits

#define INFINITE __uint_as_float(0x7f800000)

// A `Buffer`, or None.
template <class T>
struct View {
  T* data;
  long long stride;  // in bytes
  DEVICE T* operator[](int row) const { return (T*)((byte*)data + row * stride); }
  DEVICE T& operator()(int row) const { return *(*this)[row]; }
  DEVICE explicit operator bool() const { return data != nullptr; }
};

struct Rows {
  View<int> tokens, positions, slots, firsts, page_table;
};

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }

// Tells the compiler that all lanes have the same value, so that it works out addresses once for the warp.
template <class T>
DEVICE T uniform(T value) {
  return (T)__shfl_sync(0xffffffff, (unsigned long long)value, 0);
}
DEVICE int uniform_warp() { return __shfl_sync(0xffffffff, warp(), 0); }

constexpr __host__ __device__ int divide_up(int a, int b) { return (a + b - 1) / b; }

template <int VALUE>
struct Constant {
  static constexpr int value = VALUE;
};

// Adds 32 columns to an mma's sums. A lane brings eight numbers of each of its two rows, and of one column of the
// result.
DEVICE void multiply(float (&sums)[4], const uint4& first_row, const uint4& second_row, const uint4& x) {
  mma(sums, first_row.x, second_row.x, first_row.y, second_row.y, x.x, x.y);
  mma(sums, first_row.z, second_row.z, first_row.w, second_row.w, x.z, x.w);
}

// `multiply` adds the first four of every eight columns in one mma, and the others in the next. Hopper's mmas take 16
// adjacent ones. To give the same bits, they need each four in this place.
DEVICE int mma_place(int column) { return (column & ~28) + (column & 4) * 4 + (column & 24) / 2; }

// How a kernel with no weights to load ahead begins.
DEVICE void begin() {
  let_next_start();
  await_previous();
}

// Entry `index` of a sequence, in a cache of ENTRIES per page.
template <int ENTRIES, int WIDTH>
DEVICE half* cached(View<half> cache, const int* page_table, int index) {
  return cache[page_table[index / ENTRIES]] + index % ENTRIES * WIDTH;
}

// Four consecutive floats at an aligned address.
struct __align__(16) Four {
  float v[4];
  DEVICE float& operator[](int i) { return v[i]; }
  DEVICE float operator[](int i) const { return v[i]; }
  DEVICE float squares() const { return fmaf(v[3], v[3], fmaf(v[2], v[2], fmaf(v[1], v[1], v[0] * v[0]))); }
  DEVICE uint2 fp16() const { return make_uint2(make_pair(v[0], v[1]), make_pair(v[2], v[3])); }
};

DEVICE Four& four(float* at) { return *(Four*)at; }

DEVICE Four four_once(const float* at) {
  uint4 v = load_once(at);
  return {__uint_as_float(v.x), __uint_as_float(v.y), __uint_as_float(v.z), __uint_as_float(v.w)};
}

DEVICE uint4 to_fp16(const float (&v)[8]) {
  return make_uint4(make_pair(v[0], v[1]), make_pair(v[2], v[3]), make_pair(v[4], v[5]), make_pair(v[6], v[7]));
}

DEVICE void from_fp16(const half* at, float (&v)[8]) {
  uint4 all = *(const uint4*)at;
  unsigned pairs[] = {all.x, all.y, all.z, all.w};
#pragma unroll
  for (int i = 0; i < 4; i++) v[2 * i] = split_pair(pairs[i]).x, v[2 * i + 1] = split_pair(pairs[i]).y;
}

// An operand holds fp16, padded with zeros to whole steps of 128 columns. In a matmul, lane t of four owns columns
// 32t to 32t + 31 of a step, in four chunks of 8. So that the four lanes read adjacent bytes, chunk c of lane t is
// stored at 4c + t.
constexpr int STEP = 128;

DEVICE half* operand_at(half* row, int column) {
  return row + (column & ~0x78) + (column >> 2 & 0x18) + (column << 2 & 0x60);
}

DEVICE void store_operand(half* row, int column, const Four& values) {
  *(uint2*)operand_at(row, column) = values.fp16();
}

// Hopper's tensor cores read an operand themselves, and want it interleaved: of each 4 x 4 pairs, the transpose.
DEVICE half* interleaved_at(half* row, int even_column) {
  return row + (even_column & ~0x7f) + (even_column << 2 & 0x78) + (even_column >> 4 & 6);
}

DEVICE void store_interleaved(half* row, int column, const Four& values) {
  unsigned* at = (unsigned*)interleaved_at(row, column);
  at[0] = values.fp16().x, at[4] = values.fp16().y;
}
