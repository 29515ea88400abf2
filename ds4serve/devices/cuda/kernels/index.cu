// The indexer. A row with no more than TOP_K cached rows to choose from keeps them all, and is never scored.
#include "norm.cuh"
#include "rope.cuh"
#include "select.cuh"

enum { DIM = 128 };

// Block (8 heads, row), and a warp for each head.
template <int HEADS, int PAIRS, int ROUNDING, bool SPLIT, int RATIO, int TOP_K>
__global__ void index_queries(View<float> queries, View<float> frequencies, HeadNorm norm, View<half> out,
                              View<int> positions) {
  let_next_start();
  int row = blockIdx.y, head = 8 * blockIdx.x + warp(), position = positions(row), column = 4 * lane();
  Rope<PAIRS> rope(position, frequencies);
  await_previous();
  if (head >= HEADS || (position + 1) / RATIO <= TOP_K) return;
  Four query = four(queries[row] + head * DIM + column);
  if (norm.weight) query = normed_head<DIM>(query, four(norm.weight.data + column), norm.epsilon);
  *(uint2*)(out[row] + head * DIM + column) = as_cached<DIM, ROUNDING, SPLIT>(query, column, rope);
}

// Block (part, row). A warp holds all the row's queries in registers, and takes 16 keys at a time.
template <int HEADS, int RATIO, int PER_PAGE, int TOP_K>
__global__ void __launch_bounds__(128, 2)
    index_scores(View<half> queries, View<float> weights, View<half> keys, View<float> scores, Rows rows) {
  constexpr int TILES = divide_up(HEADS, 16);
  let_next_start();
  int row = blockIdx.y, count = (rows.positions(row) + 1) / RATIO, g = lane() / 4, t = lane() % 4;
  int first = 16 * (4 * blockIdx.x + warp()), stride = 64 * gridDim.x;
  const int* page_table = rows.page_table[rows.slots(row)];
  await_previous();
  if (count <= TOP_K || first >= count) return;
  uint4 next[2][4];
  auto load = [&](int from) {
#pragma unroll
    for (int n = 0; n < 2; n++) {
      const half* key = cached<PER_PAGE, DIM>(keys, page_table, min(from + 8 * n + g, count - 1));
#pragma unroll
      for (int c = 0; c < 4; c++) next[n][c] = *(const uint4*)(key + 32 * c + 8 * t);
    }
  };
  load(first);
  uint4 held[2 * TILES][4];
  float weight[2 * TILES];
#pragma unroll
  for (int i = 0; i < 2 * TILES; i++) {
    int head = 8 * i + g;
    weight[i] = head >= HEADS ? 0 : weights ? weights[row][head] : 1;
#pragma unroll
    for (int c = 0; c < 4; c++)
      held[i][c] = *(const uint4*)(queries[row] + min(head, HEADS - 1) * DIM + 32 * c + 8 * t);
  }

  for (; first < count; first += stride) {
    float dots[2][TILES][4] = {};
#pragma unroll
    for (int i = 0; i < 8 * TILES; i++) {
      int c = i / 2 / TILES, tile = i / 2 % TILES, n = i % 2;
      multiply(dots[n][tile], held[2 * tile][c], held[2 * tile + 1][c], next[n][c]);
    }
    load(first + stride);
#pragma unroll
    for (int k = 0; k < 4; k++) {
      float score = 0;
#pragma unroll
      for (int i = 0; i < 2 * TILES; i++)
        score = fmaf(weight[i], fmaxf(dots[k / 2][i / 2][i % 2 * 2 + k % 2], 0), score);
      score = across_lanes<32, 4>(score, Sum{});
      if (int key = first + k / 2 * 8 + 2 * t + k % 2; g == 0 && key < count) scores[row][key] = score;
    }
  }
}

// A block for each row.
template <int RATIO, int TOP_K>
__global__ void __launch_bounds__(1024) index_choose(View<float> scores, View<int> chosen, View<int> positions) {
  let_next_start();
  int row = blockIdx.x, count = (positions(row) + 1) / RATIO;
  await_previous();
  if (count <= TOP_K) {
    for (int i = threadIdx.x; i < TOP_K; i += 1024) chosen[row][i] = i < count ? i : -1;
    return;
  }
  // A thread's scores are adjacent, so that two sums place its choices in order.
  int share = 4 * divide_up(count, 4096), first = threadIdx.x * share, end = min(first + share, count);
  auto each = [&](auto visit) {
#pragma unroll 2
    for (int at = first; at < end; at += 4) {
      Four v = four(scores[row] + at);
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (at + i < end) visit(ordered(v[i]), at + i);
    }
  };
  Cut cut = find_cut([&](auto add) { each([&](unsigned key, int) { add(key, 1); }); },
                     [](unsigned) { return unsigned(TOP_K); });
  unsigned above = 0, tied = 0, total, room = TOP_K - cut.above;
  each([&](unsigned key, int) { above += key > cut.key, tied += key == cut.key; });
  above = sum_before(above, total), tied = sum_before(tied, total);
  int* next = chosen[row] + above + min(tied, room);
  each([&](unsigned key, int index) {
    if (key > cut.key || (key == cut.key && tied++ < room)) *next++ = index;
  });
}
