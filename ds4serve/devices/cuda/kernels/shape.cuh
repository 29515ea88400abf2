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
};
