// What the matmuls share. On the tensor cores, weights are the 16 rows of an mma and tokens its 8 columns.
//
// Columns are cut into spans of whole steps. Each span is summed from zero, and the spans are added in order. So the
// GEMV, which gives each span a warp (split-K), and the GEMMs, which walk through them, are bit-identical.
// An expert is one span: a layer's experts have enough tiles to fill a GPU.
#pragma once
#include "jobs.cuh"
#include "steps.cuh"

enum Store { SET, ADD, OPERAND };

// GROUPS matrices of ROWS x COLUMNS, each with its own part of x. FAN is 0 for a dense matrix. For experts, a token is
// a pair, and FAN consecutive pairs share a row of x.
template <int TYPE, int ROWS, int COLUMNS, int GROUPS, int SPAN, int FAN, int STORE, bool BIASED = false>
struct Shape {
  using S = Step<TYPE, COLUMNS>;
  static constexpr int type = TYPE, groups = GROUPS, span = SPAN, spans = divide_up(S::count, SPAN);
  static constexpr int tiles = divide_up(ROWS, 16);
  static constexpr bool routed = FAN > 0;

  View<byte> weights;  // of experts: the offset in a slot
  View<uint4> codebook;
  View<half> x;
  View<byte> out;
  View<float> bias;
  Batch batch;
  int tokens, first_column;
  float scale;

  template <int TOKENS>
  DEVICE int job_count() const {
    return routed ? batch.sizes(0) : divide_up(tokens, TOKENS);
  }

  template <int TOKENS>
  DEVICE Job job(int i) const {
    return routed ? batch.jobs(i) : Job{nullptr, i * TOKENS, min(TOKENS, tokens - i * TOKENS)};
  }

  // Blocks that run together share their reads in L2: an expert's tokens or, of a dense matmul, some tiles and a band
  // of jobs.
  struct Place {
    int job, group, block;
  };
  template <int BLOCKS>
  DEVICE Place place(int jobs, int item) const {
    constexpr int BAND = 8;
    if (routed) return {item / BLOCKS, 0, item % BLOCKS};
    int group = item / (jobs * BLOCKS), first = item % (jobs * BLOCKS) / (BAND * BLOCKS) * BAND;
    int band = min(BAND, jobs - first), in_band = item - (group * jobs + first) * BLOCKS;
    return {first + in_band % band, group, in_band / band};
  }

  // A tile past the last is read as the last, and never stored.
  DEVICE const byte* tile(const Job& job, int group, int index) const {
    const byte* first = routed ? job.slot + (long long)weights.data : weights.data;
    return first + (long long)(group * tiles + min(index, tiles - 1)) * S::tile_bytes;
  }

  DEVICE int token(const Job& job, int i) const { return routed ? batch.pairs.data[job.first + i] : job.first + i; }

  // So is a token past the last.
  DEVICE const half* input(const Job& job, int group, int i) const {
    return x[token(job, min(i, job.count - 1)) / (routed ? FAN : 1)] + group * COLUMNS;
  }

  // One mma's results for tokens first to first + 7 of the job.
  DEVICE void store(const Job& job, int group, int tile, int first, const float (&sums)[4]) const {
    int row = 16 * tile + lane() / 4 * 2, column = first_column + group * ROWS + row;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      int index = first + lane() % 4 * 2 + i;
      if (index >= job.count || row >= ROWS) continue;
      byte* target = out[token(job, index)];
      bool has_odd = ROWS % 2 == 0 || row + 1 < ROWS;
      float even = scale * (BIASED ? sums[i] + bias.data[column] : sums[i]);
      float odd = scale * (BIASED ? sums[i + 2] + bias.data[column + has_odd] : sums[i + 2]);
      if constexpr (STORE == OPERAND) {
        unsigned pair = make_pair(even, odd);
        if (has_odd && column % 2 == 0)
          *(unsigned*)operand_at((half*)target, column) = pair;
        else if (*operand_at((half*)target, column) = pair; has_odd)
          *operand_at((half*)target, column + 1) = pair >> 16;
      } else {
        float* at = (float*)target + column;
        if constexpr (STORE == ADD) even += at[0], odd += has_odd ? at[1] : 0;
        if (has_odd && (unsigned long long)at % 8 == 0)
          *(float2*)at = make_float2(even, odd);
        else if (at[0] = even; has_odd)
          at[1] = odd;
      }
    }
  }

  // The same for all OCTETS of a GEMM's job, and adjacent tiles. Where it can, it loads for many tokens before it
  // stores for any, since the compiler would not move a load past a store.
  template <int OCTETS, int TILES, int ROOM>
  DEVICE void store_job(const Job& job, int group, int first_tile, const float (&sums)[TILES][ROOM][4]) const {
    int row = 16 * first_tile + lane() / 4 * 2, column = first_column + group * ROWS + row;
    if (!routed && (BIASED || ROWS % 2 || first_column % 2 || ((long long)out.data | out.stride) % 8)) {
#pragma unroll
      for (int i = 0; i < TILES * OCTETS; i++)
        store(job, group, first_tile + i % TILES, i / TILES * 8, sums[i % TILES][i / TILES]);
      return;
    }
    constexpr int AT_ONCE = OCTETS % 4 ? 4 : OCTETS % 8 ? 8 : 16 / TILES;  // of the lane's tokens
    int own = lane() % 4 * 2, own_count = job.count - own, pairs[divide_up(OCTETS, 4)];
#pragma unroll
    for (int i = 0; i < OCTETS; i += 4) pairs[i / 4] = token(job, min(8 * i + lane(), job.count - 1));
    auto index = [](int i) { return i / 2 * 8 + i % 2; };
    auto exists = [&](int i, int t) { return index(i) < own_count && (ROWS % 256 == 0 || row + 16 * t < ROWS); };
#pragma unroll
    for (int first = 0; first < 2 * OCTETS; first += AT_ONCE) {
      byte* targets[AT_ONCE];
      float2 results[AT_ONCE][TILES];
#pragma unroll
      for (int k = 0; k < AT_ONCE * TILES; k++) {
        int at = k / TILES, i = first + at, t = k % TILES;
        if (t == 0) {
          unsigned token =
              routed ? __shfl_sync(0xffffffff, pairs[i / 8], own + index(i) % 32) : job.first + own + index(i);
          targets[at] = out.data + (unsigned long long)token * unsigned(out.stride);
        }
        float2& result = results[at][t] = make_float2(sums[t][i / 2][i % 2], sums[t][i / 2][i % 2 + 2]);
        if (!routed) result.x *= scale, result.y *= scale;
        if (STORE == ADD && exists(i, t)) {
          float2 old = *(float2*)((float*)targets[at] + column + 16 * t);
          result.x += old.x, result.y += old.y;
        }
      }
#pragma unroll
      for (int k = 0; k < AT_ONCE * TILES; k++) {
        int at = k / TILES, t = k % TILES;
        if (!exists(first + at, t)) continue;
        if constexpr (STORE == OPERAND)
          *(unsigned*)operand_at((half*)targets[at], column + 16 * t) = make_pair(results[at][t].x, results[at][t].y);
        else
          *(float2*)((float*)targets[at] + column + 16 * t) = results[at][t];
      }
    }
  }
};
