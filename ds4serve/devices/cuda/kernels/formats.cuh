// How each type is packed for the tensor cores, and unpacked to halves in registers.
//
// A tile is 16 rows, and a step 128 of its columns. Lane (g, t) owns one group of 32 columns, the t-th, of rows 2g and
// 2g + 1. A step is stored as [vector][lane][16 bytes], then the lanes' tails; after a tile's steps come its heads, one
// for each row and 256 columns. So every read is coalesced, and the packed size is the file's (Q4_K: 3% more).
#pragma once
#include "../../blocks.h"
#include "views.cuh"

using namespace blocks;

// One group of one row.
template <int VECTORS>
struct Packed {
  unsigned words[2 * VECTORS], tail, head;
};

DEVICE unsigned both(unsigned half_bits) { return __byte_perm(half_bits, 0, 0x1010); }
DEVICE unsigned both_of_high(unsigned pair) { return __byte_perm(pair, 0, 0x3232); }
DEVICE unsigned integer_pair(unsigned small) { return pair_subtract(small * 0x10001 + 0x64006400, 0x64006400); }

// Packs 32 numbers of BITS each, so that pair p has one number in each half of a word.
template <int BITS, class Number>
DEVICE void pack_fields(unsigned* words, Number number) {
#pragma unroll
  for (int i = 0; i < 32; i++) words[i * BITS / 32] |= number(i) << (i / 2 * BITS % 16 + i % 2 * 16);
}

// Pair p of those, minus ZERO. A field is dropped into the fraction of a half whose exponent makes its unit 1.
template <int BITS, int ZERO = 0>
DEVICE unsigned field_pair(const unsigned* words, int p) {
  int bit = p * BITS % 16;
  unsigned word = words[p * BITS / 16] >> (bit & 8), base = (25 - bit % 8 << 10) * 0x10001;
  unsigned mask = ((1 << BITS) - 1 << bit % 8) * 0x10001;
  return pair_subtract(mask_xor(word, mask, base), base + (ZERO << bit % 8) * 0x10001);
}

// A format has `vectors` of 16 bytes for each lane and step, and a tail and head of so many bytes for each row.
// pack(row, group) reads the file's bytes, and pair(packed, p) gives numbers 2p and 2p + 1. Float types become halves.
template <int TYPE>
struct Format {
  static constexpr int vectors = 8, tail = 0, head = 0;
  static DEVICE void pack(const byte* row, int group, Packed<8>& out) {
    float values[32];
    dequantize<TYPE>(row, group, nullptr, values);
#pragma unroll
    for (int p = 0; p < 16; p++) out.words[p] = make_pair(values[2 * p], values[2 * p + 1]);
  }
  static DEVICE unsigned pair(const Packed<8>& in, int p) { return in.words[p]; }
};

template <>
struct Format<Q8_0> {
  static constexpr int vectors = 4, tail = 2, head = 0;
  static DEVICE void pack(const byte* row, int group, Packed<4>& out) {
    const byte* block = row + group * Block<Q8_0>::bytes;
    Group numbers = Block<Q8_0>::unpack(block, 0, nullptr);
    pack_fields<8>(out.words, [&](int i) { return unsigned(numbers.q[i] + 128); });
    out.tail = read16(block);
  }
  static DEVICE unsigned pair(const Packed<4>& in, int p) {
    unsigned plus_1152 = __byte_perm(in.words[p / 2], 0x64646464, p % 2 ? 0x4341 : 0x4240);
    return pair_multiply(pair_subtract(plus_1152, 0x64806480), both(in.tail));
  }
};

template <>
struct Format<Q4_0> {
  static constexpr int vectors = 2, tail = 2, head = 0;
  static DEVICE void pack(const byte* row, int group, Packed<2>& out) {
    const byte* block = row + group * Block<Q4_0>::bytes;
    Group numbers = Block<Q4_0>::unpack(block, 0, nullptr);
    pack_fields<4>(out.words, [&](int i) { return unsigned(numbers.q[i] + 8); });
    out.tail = read16(block);
  }
  static DEVICE unsigned pair(const Packed<2>& in, int p) {
    return pair_multiply(field_pair<4, 8>(in.words, p), both(in.tail));
  }
};

// An E2M1 code, moved to bits 15 and 11 to 9, is a half of 2^-14 times its value. The tail is the high byte of a half
// of 2^7 times the scale, which covers scales from 2^-21 to 2^8; larger ones become infinite, and smaller ones 0.
template <>
struct Format<MXFP4> {
  static constexpr int vectors = 2, tail = 1, head = 0;
  static DEVICE void pack(const byte* row, int group, Packed<2>& out) {
    const byte* block = row + group * Block<MXFP4>::bytes;
    pack_fields<4>(out.words, [&](int i) { return unsigned(block[1 + i % 16] >> i / 16 * 4 & 15); });
    out.tail = min(max(block[0] - 127 + 7 + 15, 0), 31) << 2;
  }
  static DEVICE unsigned pair(const Packed<2>& in, int p) {
    unsigned word = in.words[p / 4], bit = p % 4 * 4;
    unsigned size = (bit < 9 ? word << 9 - bit : word >> bit - 9) & 0x0e000e00;
    unsigned tiny = mask_xor(word << 12 - bit, 0x80008000, size);
    return pair_multiply(pair_multiply(tiny, 0x58005800), __byte_perm(in.tail, 0, 0x0404));
  }
};

// With a head of (d, dmin): d * scale * number - dmin * offset.
DEVICE unsigned k_quant_pair(unsigned numbers, unsigned head, unsigned scale, unsigned offset) {
  unsigned factors = pair_multiply(head ^ 0x80000000, pair_subtract(scale + (offset << 16) + 0x64006400, 0x64006400));
  return pair_fma(numbers, both(factors), both_of_high(factors));
}

template <>
struct Format<Q4_K> {
  static constexpr int vectors = 2, tail = 2, head = 4;
  static DEVICE void pack(const byte* row, int group, Packed<2>& out) {
    using B = Block<Q4_K>;
    const byte* block = row + group / 8 * B::bytes;
    Group numbers = B::unpack(block, group % 8, nullptr);
    pack_fields<4>(out.words, [&](int i) { return unsigned(numbers.q[i]); });
    out.tail = B::factor(block + 4, group % 8, 0) | B::factor(block + 4, group % 8, 1) << 8;
    out.head = read32(block);
  }
  static DEVICE unsigned pair(const Packed<2>& in, int p) {
    return k_quant_pair(field_pair<4>(in.words, p), in.head, in.tail & 255, in.tail >> 8 & 255);
  }
};

template <>
struct Format<Q2_K> {
  static constexpr int vectors = 1, tail = 2, head = 4;
  static DEVICE void pack(const byte* row, int group, Packed<1>& out) {
    const byte* block = row + group / 8 * Block<Q2_K>::bytes;
    Group numbers = Block<Q2_K>::unpack(block, group % 8, nullptr);
    pack_fields<2>(out.words, [&](int i) { return unsigned(numbers.q[i]); });
    out.tail = read16(block + group % 8 * 2);
    out.head = read32(block + 80);
  }
  static DEVICE unsigned pair(const Packed<1>& in, int p) {
    unsigned factors = in.tail >> p / 8 * 8;
    return k_quant_pair(field_pair<2>(in.words, p), in.head, factors & 15, factors >> 4 & 15);
  }
};

// Word 0 has the four codes. Word 1 has all 32 signs: shifted left by c + 4i, those of pair i of code c are the sign
// bits of a pair. Each code's signs have even parity, so the nibbles XOR to 0, and the 4-bit scale is XORed onto the
// lowest. The codebook lies at the start of shared memory as halves of an eighth of each magnitude, once for each of
// the 8 lanes that read together, so that no two of them meet in a bank.
template <>
struct Format<IQ2_XXS> {
  static constexpr int vectors = 1, tail = 0, head = 2;
  static DEVICE void pack(const byte* row, int group, Packed<1>& out) {
    const byte* block = row + group / 8 * Block<IQ2_XXS>::bytes;
    unsigned rest = read32(block + 6 + group % 8 * 8);
    out.words[0] = read32(block + 2 + group % 8 * 8);
    out.words[1] = rest >> 28;
#pragma unroll
    for (int c = 0; c < 4; c++) {
      unsigned signs = Block<IQ2_XXS>::signs(rest >> 7 * c & 127);
#pragma unroll
      for (int i = 0; i < 8; i++) out.words[1] ^= (signs >> i & 1) << 15 - c - i / 2 * 4 + i % 2 * 16;
    }
    out.head = read16(block);
  }
  static DEVICE uint4 chunk(const Packed<1>& in, int c) {
    unsigned folded = in.words[1] ^ in.words[1] >> 16;
    folded ^= folded >> 8;
    folded = (folded ^ folded >> 4) & 15;
    unsigned signs = in.words[1] ^ folded, scale = pair_multiply(both(in.head), integer_pair(2 * folded + 1));
    unsigned code_times_128 = c ? in.words[0] >> 8 * c - 7 : in.words[0] << 7;
    uint4 sizes = *(const uint4*)(dynamic_shared() + mask_xor(code_times_128, 0x7f80, threadIdx.x % 8 * 16));
    auto pair = [&](unsigned size, int i) {
      return pair_multiply(size, mask_xor(signs << c + 4 * i, 0x80008000, scale));
    };
    return make_uint4(pair(sizes.x, 0), pair(sizes.y, 1), pair(sizes.z, 2), pair(sizes.w, 3));
  }
};

template <int TYPE>
constexpr int CODEBOOK_BYTES = TYPE == IQ2_XXS ? 256 * 8 * 16 : 0;

template <int TYPE>
DEVICE void load_codebook(View<uint4> codebook) {
  if constexpr (CODEBOOK_BYTES<TYPE> > 0) {
#pragma unroll 8
    for (int i = threadIdx.x; i < 256 * 8; i += blockDim.x) ((uint4*)dynamic_shared())[i] = codebook.data[i / 8];
    __syncthreads();
  }
}

// One lane's share of one step. Loading computes nothing, so that it never waits for memory.
template <int TYPE, int COLUMNS>
struct Step {
  using F = Format<TYPE>;
  using Row = Packed<F::vectors>;
  static constexpr int count = divide_up(COLUMNS, STEP), bytes = 512 * F::vectors + 64 * F::tail;
  static constexpr int tile_bytes = count * bytes + count / 2 * 16 * F::head;

  uint4 vectors[F::vectors];  // two words of the even row, then two of the odd one
  uint2 tails, heads;         // the same, in as few bytes as they have

  template <bool ONCE = true>
  DEVICE void load(const byte* tile, int step) {
    load_vectors<ONCE>(tile, step, 0, F::vectors);
    load_scales(tile, step);
  }

  template <bool ONCE>
  DEVICE void load_vectors(const byte* tile, int step, int first, int end) {
    const byte* own = tile + step * bytes + 16 * lane();
#pragma unroll
    for (int v = first; v < end; v++) vectors[v] = ONCE ? load_once(own + 512 * v) : load_past_l1(own + 512 * v);
  }

  DEVICE void load_scales(const byte* tile, int step) {
    if constexpr (F::tail > 0) tails = load_small<2 * F::tail>(tile + tail_at(step, lane()));
    if constexpr (F::head > 0) heads = load_small<2 * F::head>(tile + head_at(step, lane()));
  }

  static DEVICE void store(byte* tile, int step, int owner, const Row& even, const Row& odd) {
#pragma unroll
    for (int v = 0; v < F::vectors; v++)
      *(uint4*)(tile + step * bytes + 512 * v + 16 * owner) =
          make_uint4(even.words[2 * v], even.words[2 * v + 1], odd.words[2 * v], odd.words[2 * v + 1]);
    store_both<F::tail>(tile + tail_at(step, owner), even.tail, odd.tail);
    if (step % 2 == 0 && owner % 4 == 0) store_both<F::head>(tile + head_at(step, owner), even.head, odd.head);
  }

  // Columns 8c to 8c + 7 of the lane's group in its even or odd row.
  DEVICE uint4 chunk(int odd, int c) const {
    Row in;
#pragma unroll
    for (int v = 0; v < F::vectors; v++)
      in.words[2 * v] = odd ? vectors[v].z : vectors[v].x, in.words[2 * v + 1] = odd ? vectors[v].w : vectors[v].y;
    if constexpr (F::tail > 0) in.tail = one_of<F::tail>(tails, odd);
    if constexpr (F::head > 0) in.head = one_of<F::head>(heads, odd);
    if constexpr (TYPE == IQ2_XXS)
      return F::chunk(in, c);
    else
      return make_uint4(F::pair(in, 4 * c), F::pair(in, 4 * c + 1), F::pair(in, 4 * c + 2), F::pair(in, 4 * c + 3));
  }

 private:
  static DEVICE int tail_at(int step, int owner) { return step * bytes + 512 * F::vectors + owner * 2 * F::tail; }
  static DEVICE int head_at(int step, int owner) { return count * bytes + (step / 2 * 8 + owner / 4) * 2 * F::head; }

  // The even row's value may come with the odd one's in its high bits.
  template <int BYTES>
  static DEVICE unsigned one_of(uint2 both, int odd) {
    if constexpr (BYTES == 4)
      return odd ? both.y : both.x;
    else
      return both.x >> odd * 8 * BYTES;
  }

  template <int BYTES>
  static DEVICE void store_both(byte* at, unsigned even, unsigned odd) {
    if constexpr (BYTES == 1) *(half*)at = even | odd << 8;
    if constexpr (BYTES == 2) *(unsigned*)at = even | odd << 16;
    if constexpr (BYTES == 4) *(uint2*)at = make_uint2(even, odd);
  }
};
