// The SIMD layer's primitives for any processor. The compiler maps its vector types to whatever registers there are.
// A "pair" is a 32-bit lane that holds two 16-bit integers, the first in its low half.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

constexpr int LANES = 4;
constexpr int TILE_TOKENS = 2;     // how many tokens' sums fit in the registers
constexpr int TILE_UNROLLING = 1;  // pairs per turn of a tile's inner loop; more only makes this build slow

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Floats splat(float x) { return Floats{x, x, x, x}; }
inline Ints splat(int32_t x) { return Ints{x, x, x, x}; }

// An instruction set may fuse this or not, as long as it always does the same.
inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

// Each lane gets one unsigned number.
inline Ints load_bytes(const void* at) {
  auto* bytes = static_cast<const uint8_t*>(at);
  return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
}
inline Ints load_shorts(const void* at) {
  auto* shorts = static_cast<const uint16_t*>(at);
  return Ints{shorts[0], shorts[1], shorts[2], shorts[3]};
}

// Each lane gets two bytes, as a pair.
template <class Byte>
Ints load_pairs(const void* at) {
  int16_t __attribute__((vector_size(16))) wide = {};
  for (int i = 0; i < 2 * LANES; i++) wide[i] = static_cast<const Byte*>(at)[i];
  return Ints(wide);
}
inline Ints load_signed_pairs(const void* at) { return load_pairs<int8_t>(at); }
inline Ints load_unsigned_pairs(const void* at) { return load_pairs<uint8_t>(at); }

// A hint to hold x in a register, not to load it again for each use.
inline Floats in_register(Floats x) { return x; }

inline Ints add_pair_products(Ints sum, Ints a, Ints b) {
  return sum + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}

inline Floats load_halves(const void* at) {
  Ints bits = load_shorts(at), size = bits & 0x7fff;
  Ints normal = (size << 13) + ((127 - 15) << 23);
  Ints subnormal = Ints(__builtin_convertvector(size, Floats) * 0x1p-24f);
  Ints value = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 0x7f800000;
  return Floats(value | (bits ^ size) << 16);
}

// To nearest, ties to even.
inline uint16_t to_half(float x) {
  uint32_t bits = std::bit_cast<uint32_t>(x), size = bits & 0x7fffffff, sign = bits >> 16 & 0x8000;
  if (std::isnan(x)) return sign | 0x7e00;
  if (std::abs(x) >= 65520) return sign | 0x7c00;
  if (std::abs(x) < 0x1p-14f) return sign | std::lrint(std::abs(x) * 0x1p24f);
  return sign | (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}
inline void store_halves(void* at, Floats x) {
  for (int i = 0; i < LANES; i++) static_cast<uint16_t*>(at)[i] = to_half(x[i]);
}

inline void transpose(Floats (&square)[LANES]) {
  Floats a = square[0], b = square[1], c = square[2], d = square[3];
  for (int i = 0; i < LANES; i++) square[i] = Floats{a[i], b[i], c[i], d[i]};
}
