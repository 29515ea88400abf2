// One group of 32 numbers in all rows of a panel, as small integers and scales.
//
// Unpacked<TYPE>(block, g, codebook) is the g-th group of a panel's block. For the LANES rows from `row` on,
// pair(j, row) gives numbers 2j and 2j + 1, and a number is scale(half, row) * integer - offset(half, row).
// The general form goes through blocks.h, so it serves any type. The others read the panel directly.
#pragma once

#include "blocks.h"
#include "codebook.h"
#include "panels.h"
#include "simd.h"

template <int TYPE>
struct Unpacked {
  static constexpr int HALVES = 2;  // 1 if the whole group shares its scale and offset
  static constexpr bool OFFSETS = true;
  int32_t pairs[16][PANEL];
  float scales[2][PANEL], offsets[2][PANEL];

  Unpacked(const byte* block, int g, const Codebook& codebook) {
    constexpr int BYTES = blocks::Block<TYPE>::bytes, ODD = BYTES % 2;
    for (int row = 0; row < PANEL; row++) {
      byte stored[BYTES];
      if (ODD) stored[0] = block[row];
      for (int at = ODD; at < BYTES; at += 2) std::memcpy(stored + at, block + at * PANEL + 2 * row, 2);
      blocks::Group group = blocks::Block<TYPE>::unpack(stored, g, codebook.grid);
      for (int j = 0; j < 16; j++) pairs[j][row] = uint16_t(group.q[2 * j]) | group.q[2 * j + 1] << 16;
      for (int half = 0; half < 2; half++) scales[half][row] = group.scale[half];
      for (int half = 0; half < 2; half++) offsets[half][row] = group.offset[half];
    }
  }
  Ints pair(int j, int row) const { return load(pairs[j] + row); }
  Floats scale(int half, int row) const { return load(scales[half] + row); }
  Floats offset(int half, int row) const { return load(offsets[half] + row); }
};

// Reads a panel's block by the byte offsets of the file's blocks.
struct InPlace {
  static constexpr int HALVES = 1;
  static constexpr bool OFFSETS = false;
  const byte* block;
  int g;

  InPlace(const byte* block, int g, const Codebook&) : block(block), g(g) {}
  const byte* unit(int at, int row) const { return block + at * PANEL + 2 * row; }
  Floats half_at(int at, int row) const { return load_halves(unit(at, row)); }
  Ints byte_at(int at, int row) const { return load_shorts(unit(at & ~1, row)) >> at % 2 * 8 & 255; }
  // The same bits of two neighbouring bytes.
  Ints bits_at(int at, int shift, int mask, int row) const {
    return load_unsigned_pairs(unit(at, row)) >> shift & mask * 0x10001;
  }
};

template <>
struct Unpacked<blocks::Q8_0> : InPlace {
  using InPlace::InPlace;
  Ints pair(int j, int row) const { return load_signed_pairs(unit(2 + 2 * j, row)); }
  Floats scale(int, int row) const { return half_at(0, row); }
};

template <>
struct Unpacked<blocks::Q4_0> : InPlace {
  using InPlace::InPlace;
  static constexpr bool OFFSETS = true;
  Ints pair(int j, int row) const { return bits_at(2 + j % 8 * 2, j / 8 * 4, 15, row); }
  Floats scale(int, int row) const { return half_at(0, row); }
  Floats offset(int, int row) const { return half_at(0, row) * 8.0f; }
};

template <>
struct Unpacked<blocks::Q4_K> : InPlace {
  using InPlace::InPlace;
  static constexpr bool OFFSETS = true;
  Ints pair(int j, int row) const { return bits_at(16 + g / 2 * 32 + 2 * j, g % 2 * 4, 15, row); }
  Floats scale(int, int row) const { return half_at(0, row) * factor(0, row); }
  Floats offset(int, int row) const { return half_at(2, row) * factor(1, row); }
  Floats factor(int which, int row) const {
    if (g < 4) return to_floats(byte_at(4 + g + 4 * which, row) & 63);
    return to_floats((byte_at(8 + g, row) >> 4 * which & 15) | byte_at(g + 4 * which, row) >> 6 << 4);
  }
};

template <>
struct Unpacked<blocks::Q2_K> : InPlace {
  using InPlace::InPlace;
  static constexpr int HALVES = 2;
  static constexpr bool OFFSETS = true;
  Ints pair(int j, int row) const { return bits_at(16 + g / 4 * 32 + 2 * j, g % 4 * 2, 3, row); }
  Floats scale(int half, int row) const { return half_at(80, row) * to_floats(byte_at(2 * g + half, row) & 15); }
  Floats offset(int half, int row) const { return half_at(82, row) * to_floats(byte_at(2 * g + half, row) >> 4); }
};

#ifdef SIMD_LOOK_UP

template <>
struct Unpacked<blocks::MXFP4> : InPlace {
  using InPlace::InPlace;
  static constexpr int8_t NUMBERS[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  Ints pair(int j, int row) const { return look_up(NUMBERS, bits_at(1 + j % 8 * 2, j / 8 * 4, 15, row)); }
  Floats scale(int, int row) const {
    Ints exponent = load_bytes(block + row);
    return Floats(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
  }
};

template <>
struct Unpacked<blocks::IQ2_XXS> : InPlace {
  int32_t words[4][PANEL];

  Unpacked(const byte* block, int g, const Codebook& codebook) : InPlace(block, g, codebook) {
    for (int row = 0; row < PANEL; row++) {
      unsigned signs = blocks::read16(unit(6 + 8 * g, row)) | blocks::read16(unit(8 + 8 * g, row)) << 16;
      UNROLLED for (int i = 0; i < 4; i++) {
        byte entry = unit(2 + 8 * g + i / 2 * 2, row)[i % 2];
        words[i][row] = codebook.grid_words[entry] | codebook.sign_words[signs >> 7 * i & 127];
      }
    }
  }
  Ints pair(int j, int row) const {
    return look_up(Codebook::NUMBERS, load(words[j / 4] + row) >> j % 4 * 4 & 0xf000f);
  }
  Floats scale(int, int row) const {
    return half_at(0, row) * (to_floats(byte_at(9 + 8 * g, row) >> 4) + 0.5f) * 0.25f;
  }
};

#endif
