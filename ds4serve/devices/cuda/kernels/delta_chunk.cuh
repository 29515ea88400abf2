// The arithmetic of the gated delta rule for one head and one chunk of 16 tokens, in the WY form of "Gated Delta
// Networks" (Yang et al., 2024). S is the state before the chunk, and the rows of Q, K and V are its tokens. Leaving
// out the decays:
//
//   T = (I + diag(beta) below_diagonal(K K'))^-1 diag(beta)     P = lower_triangle(Q K')     which don't depend on S
//   U = T (V - K S)     results = Q S + P U     and the next S is S + K' U
//
// T and P are exactly 0 above the diagonal, so a token's result has the same bits whether or not those after it are
// known yet. Decays appear only as products from one token to a later one, which can't overflow.
#pragma once
#include "reduce.cuh"

enum { DIM = 128, CHUNK = 16, PAST = 3, THREADS = 256 };

// An operand of `Square::add`, from 16 x 16 numbers in shared memory whose rows are `stride` apart. The sum runs along
// those rows, or down the columns if TRANSPOSED.
enum Side { LEFT, RIGHT };
template <Side SIDE, bool TRANSPOSED = false>
DEVICE uint4 fragment(const half* corner, int stride) {
  const half* own = (SIDE == LEFT) != TRANSPOSED ? corner + lane() % 16 * stride + lane() / 16 * 8
                                                 : corner + (lane() % 8 + lane() / 16 * 8) * stride + (lane() & 8);
  return TRANSPOSED ? load_transposed(own) : load_squares(own);
}

// 16 x 16 sums, spread over a warp.
struct Square {
  float c[2][4] = {};

  DEVICE float& operator[](int i) { return c[i / 4][i % 4]; }
  static DEVICE int row(int i) { return lane() / 4 + (i & 2) * 4; }
  static DEVICE int column(int i) { return lane() % 4 * 2 + i % 2 + (i & 4) * 2; }

  DEVICE void add(const uint4& left, const uint4& right) {
    mma(c[0], left.x, left.y, left.z, left.w, right.x, right.y);
    mma(c[1], left.x, left.y, left.z, left.w, right.z, right.w);
  }

  DEVICE void scale_columns(const float* factors) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      float2 two = *(const float2*)(factors + column(i));
      (*this)[i] *= two.x, (*this)[i + 1] *= two.y;
    }
  }

  DEVICE uint4 as_left() const {
    return make_uint4(make_pair(c[0][0], c[0][1]), make_pair(c[0][2], c[0][3]), make_pair(c[1][0], c[1][1]),
                      make_pair(c[1][2], c[1][3]));
  }
};

// Rows of fp16 are an odd number of 16 bytes apart, against bank conflicts.
struct __align__(16) Token {
  half key[DIM], value[DIM];
  float beta, decay;  // the decay is 1 if each channel has its own
};
enum { TOKEN_STRIDE = sizeof(Token) / 2, WIDE = DIM + 8, NARROW = CHUNK + 8 };

// All that the state needs to take in a chunk.
template <bool PER_CHANNEL>
struct Chunk {
  Token tokens[CHUNK];
  half queries[CHUNK][WIDE], t[CHUNK][NARROW], p[CHUNK][NARROW];  // T and P are transposed
  float since_start[CHUNK], until_end[CHUNK];  // the decay up to and including each token, and that after it
};

// A decay for each channel doesn't factor out of a dot product, so it goes into the keys and the queries.
template <>
struct Chunk<true> : Chunk<false> {
  half keys_since_start[CHUNK][WIDE], keys_until_end[CHUNK][WIDE];
  float whole_decays[DIM];
};

// Sixteen channels of the keys, for looking up in S or for adding to it.
template <bool FOR_ADDING, bool PER_CHANNEL>
DEVICE uint4 keys_of(const Chunk<PER_CHANNEL>& chunk, int at) {
  if constexpr (PER_CHANNEL)
    return fragment<RIGHT, FOR_ADDING>((FOR_ADDING ? chunk.keys_until_end : chunk.keys_since_start)[0] + at, WIDE);
  else
    return fragment<RIGHT, FOR_ADDING>(chunk.tokens[0].key + at, TOKEN_STRIDE);
}

// Where a block makes a chunk.
template <bool PER_CHANNEL>
struct Workspace {
  Chunk<PER_CHANNEL> chunk;
  float inputs[PAST + CHUNK][3 * DIM];  // to the convolution: the query's, the key's and the value's
  float key_dots[CHUNK][CHUNK + 4];     // diag(beta) K K'
  float query_dots[CHUNK][CHUNK + 4];   // K Q'
  float between[CHUNK][CHUNK + 4];      // the head's decay from token j to token i, or 0 if i comes first
  float decays[PER_CHANNEL ? CHUNK : 1][DIM];

  // Completes a chunk that has its tokens, queries and decays. T and P are there after the caller's next barrier.
  DEVICE void relate() {
    int role = uniform_warp();
    if (role == 7) multiply_decays(lane() % CHUNK);
    if constexpr (PER_CHANNEL)
      dots_with_decays();
    else if (role < 2)
      plain_dots(role);
    __syncthreads();
    if (role < 2) make_column(role, lane() % CHUNK);
  }

  DEVICE void multiply_decays(int j) {
    float since = 1, until = 1;
    Four own[CHUNK / 4];
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
      float decay = chunk.tokens[i].decay;
      since *= i <= j ? decay : 1, until *= i <= j ? 1 : decay;
      own[i / 4][i % 4] = i < j ? 0 : until;
    }
    if (lane() >= CHUNK) return;
#pragma unroll
    for (int i = 0; i < CHUNK; i += 4) four(between[j] + i) = own[i / 4];
    chunk.since_start[j] = since, chunk.until_end[j] = until;
  }

  DEVICE void plain_dots(bool of_queries) {
    const half *keys = chunk.tokens[0].key, *right = of_queries ? chunk.queries[0] : keys;
    Square sums;
    float betas[2] = {chunk.tokens[sums.row(0)].beta, chunk.tokens[sums.row(2)].beta};
#pragma unroll
    for (int at = 0; at < DIM; at += 16)
      sums.add(fragment<LEFT>(keys + at, TOKEN_STRIDE), fragment<RIGHT>(right + at, of_queries ? WIDE : TOKEN_STRIDE));
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      float factor = of_queries ? 1 : betas[i / 2 % 2];
      float* target = (of_queries ? query_dots : key_dots)[sums.row(i)] + sums.column(i);
      *(float2*)target = make_float2(sums[i] * factor, sums[i + 1] * factor);
    }
  }

  // Half a warp lets key j decay from token to token, eight channels in each lane.
  DEVICE void dots_with_decays() {
    int j = threadIdx.x / 16, at = threadIdx.x % 16 * 8;
    float key[8], since[8] = {1, 1, 1, 1, 1, 1, 1, 1}, other[8];
    from_fp16(chunk.tokens[j].key + at, key);
#pragma unroll 1
    for (int i = 0; i < CHUNK; i++) {
      Four own[2] = {four(decays[i] + at), four(decays[i] + at + 4)};
#pragma unroll
      for (int c = 0; c < 8; c++) {
        if (i <= j) since[c] *= own[c / 4][c % 4];
        if (i > j) key[c] *= own[c / 4][c % 4];
      }
      if (i < j && at == 8) query_dots[j][i] = 0;
      if (i < 2 * uniform_warp()) continue;
      float sums[2] = {};
#pragma unroll
      for (int which = 0; which < 2; which++) {
        from_fp16((which ? chunk.queries[i] : chunk.tokens[i].key) + at, other);
#pragma unroll
        for (int c = 0; c < 8; c++) sums[which] = fmaf(key[c], other[c], sums[which]);
      }
      bool odd = lane() % 2;  // odd lanes add up the query's dot, and even ones the key's
      float sum = (odd ? sums[1] : sums[0]) + __shfl_xor_sync(ALL_LANES, odd ? sums[0] : sums[1], 1);
      sum = across_lanes<16, 2>(sum, Sum{});
      if (at == 0) key_dots[i][j] = sum * chunk.tokens[i].beta;
      if (at == 8) query_dots[j][i] = sum;
    }
    __syncthreads();
    *(uint4*)(chunk.keys_until_end[j] + at) = to_fp16(key);
    auto decay = [&](const half* source, half* target) {
      from_fp16(source + at, other);
#pragma unroll
      for (int c = 0; c < 8; c++) other[c] *= since[c];
      *(uint4*)(target + at) = to_fp16(other);
    };
    decay(chunk.tokens[j].key, chunk.keys_since_start[j]), decay(chunk.queries[j], chunk.queries[j]);
#pragma unroll
    for (int c = 0; c < 8; c++)
      if (j == CHUNK - 1) chunk.whole_decays[at + c] = since[c];
  }

  // Column j of P, or of T by forward substitution. The head's decay scales both in the same way.
  DEVICE void make_column(bool of_p, int j) {
    float column[2][8], beta = chunk.tokens[j].beta;
    auto entry = [](float* row, int i) { return Four(four(row + i / 4 * 4))[i % 4]; };
    if (of_p) {
#pragma unroll
      for (int i = 0; i < CHUNK; i++) column[i / 8][i % 8] = entry(query_dots[j], i);
    } else {
#pragma unroll
      for (int i = 0; i < CHUNK; i++) {
        float sum = i == j ? beta : 0;
#pragma unroll
        for (int m = 0; m < i; m++) sum = fmaf(-entry(key_dots[i], m), column[m / 8][m % 8], sum);
        column[i / 8][i % 8] = sum;
      }
    }
#pragma unroll
    for (int i = 0; i < CHUNK; i++) column[i / 8][i % 8] *= entry(between[j], i);
    ((uint4*)(of_p ? chunk.p : chunk.t)[j])[lane() / CHUNK] = lane() < CHUNK ? to_fp16(column[0]) : to_fp16(column[1]);
  }
};

using Results = float[CHUNK][DIM + 4];

// A head's S in a block's registers. It is transposed, and a warp has the rows for 16 of the values' channels.
// In a slot it lies in the order that makes these loads coalesced.
template <bool PER_CHANNEL>
struct State {
  Square s[DIM / 16];

  DEVICE void load(float* head, bool blank) {
#pragma unroll
    for (int i = 0; i < 16; i++) {
      Four own = blank ? Four{} : ((Four*)head + threadIdx.x)[THREADS * i];
#pragma unroll
      for (int c = 0; c < 4; c++) s[i / 2].c[i % 2][c] = own[c];
    }
  }

  DEVICE void store(float* head) const {
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const float* own = s[i / 2].c[i % 2];
      ((Four*)head + threadIdx.x)[THREADS * i] = {own[0], own[1], own[2], own[3]};
    }
  }

  // Moves on past a whole chunk, given what `Reading::answer` returned for it.
  DEVICE void advance(const Chunk<PER_CHANNEL>& chunk, const uint4& changes) {
    float decay = chunk.since_start[CHUNK - 1];
#pragma unroll
    for (int i = 0; i < DIM / 16; i++) {
      if constexpr (PER_CHANNEL) {
        s[i].scale_columns(chunk.whole_decays + 16 * i);
      } else {
#pragma unroll
        for (int c = 0; c < 8; c++) s[i][c] *= decay;
      }
      s[i].add(changes, keys_of<true>(chunk, 16 * i));
    }
  }
};

// What S, rounded to fp16, gives for a chunk. Like S, all of it is transposed.
template <bool PER_CHANNEL>
struct Reading {
  uint4 s[DIM / 16];
  Square known, out;  // K S and Q S

  DEVICE Reading(const State<PER_CHANNEL>& state) {
#pragma unroll
    for (int i = 0; i < DIM / 16; i++) s[i] = state.s[i].as_left();
  }

  // This part needs neither T nor P.
  DEVICE void look_up(const Chunk<PER_CHANNEL>& chunk) {
#pragma unroll
    for (int i = 0; i < DIM / 16; i++)
      known.add(s[i], keys_of<false>(chunk, 16 * i)), out.add(s[i], fragment<RIGHT>(chunk.queries[0] + 16 * i, WIDE));
    if (!PER_CHANNEL) known.scale_columns(chunk.since_start), out.scale_columns(chunk.since_start);
  }

  // Writes the chunk's results, and returns U, with the head's decay until the chunk's end.
  DEVICE uint4 answer(const Chunk<PER_CHANNEL>& chunk, Results& results) {
    uint4 v = fragment<LEFT, true>(chunk.tokens[0].value + 16 * warp(), TOKEN_STRIDE), x = known.as_left();
    v = make_uint4(pair_subtract(v.x, x.x), pair_subtract(v.y, x.y), pair_subtract(v.z, x.z), pair_subtract(v.w, x.w));
    Square changes;
    changes.add(v, fragment<RIGHT, true>(chunk.t[0], NARROW));
    out.add(changes.as_left(), fragment<RIGHT, true>(chunk.p[0], NARROW));
#pragma unroll
    for (int i = 0; i < 8; i++) results[out.column(i)][16 * warp() + out.row(i)] = out[i];
    if (!PER_CHANNEL) changes.scale_columns(chunk.until_end);
    return changes.as_left();
  }
};
