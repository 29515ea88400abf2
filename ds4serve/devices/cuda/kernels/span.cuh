// Attention goes by spans of 64 cached rows. Each span has its own softmax, and spans are merged in order, so the bits
// don't depend on which warp or block took which span.
#pragma once
#include "reduce.cuh"

constexpr int SPAN = 64;

// 32 * CHUNKS columns of a span, straight from the cache into a warp's registers. Lane (g, t) holds columns
// 32c + 8t to 32c + 8t + 7 of rows 8n + g. Queries and results have the same columns in the same lanes.
template <int CHUNKS>
struct SpanRows {
  uint4 parts[8][CHUNKS];

  // address(row) is null for a masked row, which loads as zeros.
  template <class Address>
  DEVICE void load(Address address) {
    const half* rows[8];
#pragma unroll
    for (int n = 0; n < 8; n++) rows[n] = address(8 * n + lane() / 4);
#pragma unroll
    for (int n = 0; n < 8; n++)
#pragma unroll
      for (int c = 0; c < CHUNKS; c++)
        parts[n][c] = rows[n] ? *(const uint4*)(rows[n] + 32 * c + lane() % 4 * 8) : make_uint4(0, 0, 0, 0);
  }

  // Queries g and g + 8 times rows 8n + 2t and 8n + 2t + 1.
  DEVICE void score(const uint4 (&queries)[2][CHUNKS], int n, float (&scores)[4]) const {
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
      const uint4 &first = queries[0][c], &second = queries[1][c];
      mma(scores, first.x, second.x, first.y, second.y, parts[n][c].x, parts[n][c].y);
      mma(scores, first.z, second.z, first.w, second.w, parts[n][c].z, parts[n][c].w);
    }
  }

  // Once scored, rows are transposed to serve as values.
  DEVICE void make_values() {
#pragma unroll
    for (int i = 0; i < 8 * CHUNKS; i++) {
      uint4& v = parts[i / CHUNKS][i % CHUNKS];
      v = make_uint4(transpose(v.x), transpose(v.y), transpose(v.z), transpose(v.w));
    }
  }

  // The lane's columns of chunk c for its two queries. weights[query][n] is the pair for rows 8n + 2t and 8n + 2t + 1.
  DEVICE void weigh(const unsigned (&weights)[2][8], int c, float (&out)[2][8]) const {
    float sums[4][4] = {};
#pragma unroll
    for (int n = 0; n < 8; n += 2) {
      auto add = [&](float (&sum)[4], unsigned first, unsigned second) {
        mma(sum, weights[0][n], weights[1][n], weights[0][n + 1], weights[1][n + 1], first, second);
      };
      const uint4 &first = parts[n][c], &second = parts[n + 1][c];
      add(sums[0], first.x, second.x), add(sums[1], first.y, second.y);
      add(sums[2], first.z, second.z), add(sums[3], first.w, second.w);
    }
#pragma unroll
    for (int i = 0; i < 16; i++) out[i / 8][i % 8] = sums[i % 8 / 2][i / 8 * 2 + i % 2];
  }
};

// e^(score - largest), where a masked score is minus infinity.
DEVICE float weight_of(float score, float largest) { return score == -INFINITE ? 0 : __expf(score - largest); }

struct Softmax {
  float largest = -INFINITE, sum = 0, old_share, new_share;

  // An empty span changes nothing.
  DEVICE void merge(float span_largest, float span_sum) {
    float both = fmaxf(largest, span_largest);
    old_share = weight_of(largest, both), new_share = weight_of(span_largest, both);
    largest = both, sum = blend(sum, span_sum);
  }

  DEVICE float blend(float so_far, float of_span) const { return fmaf(of_span, new_share, so_far * old_share); }
};
