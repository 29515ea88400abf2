// The queries that a block of prefill attention takes. Block (KV head, queries), the longest first. Queries are counted
// row by row through the GROUP of heads that share that KV head, and a warp has TILES times 16 of them.
#pragma once
#include "span.cuh"

// A block's rows of one sequence. A row's position is its number plus `offset`.
struct Run {
  int start, end, slot, offset;
};

template <int GROUP, int DIM, int WARPS, int TILES>
struct QueryBlock {
  static constexpr int of_warp = 16 * TILES, of_block = WARPS * of_warp;
  int kv_head, first, warp_first, end_row;

  DEVICE explicit QueryBlock(int count)
      : kv_head(blockIdx.x),
        first((gridDim.y - 1 - blockIdx.y) * of_block),
        warp_first(first + uniform_warp() * of_warp),
        end_row(min(divide_up(first + of_block, GROUP), count)) {}

  // Of the lane's q-th query.
  DEVICE int row(int q) const { return (warp_first + 8 * q + lane() / 4) / GROUP; }
  DEVICE int column(int q) const { return (kv_head * GROUP + (warp_first + 8 * q + lane() / 4) % GROUP) * DIM; }
  DEVICE float* query(View<float> queries, int q) const { return queries[min(row(q), end_row - 1)] + column(q); }

  // The last position that any of those queries has in the run, or -1.
  static DEVICE int last_of(const Run& run, int first_query, int count) {
    int first_row = first_query / GROUP, end = divide_up(first_query + count, GROUP);
    return first_row < run.end && end > run.start ? min(end, run.end) - 1 + run.offset : -1;
  }

  template <class Visit>
  DEVICE void each_run(const Rows& rows, Visit visit) const {
#pragma unroll 1
    for (int start = first / GROUP, end; start < end_row; start = end) {
      int slot = rows.slots(start), offset = rows.positions(start) - start;
      auto follows = [&](int row) { return rows.slots(row) == slot && rows.positions(row) == row + offset; };
      end = start + 1;
      if (start + offset < 0) continue;
      if (follows(end_row - 1)) end = end_row;
      while (end < end_row && follows(end)) end++;
      visit(Run{start, end, slot, offset});
    }
  }

  // Turns the scores of the span from `position` on into weights, and merges its softmax into those so far.
  template <int WINDOW>
  DEVICE void weigh(const Run& run, int position, float scale, float (&scores)[TILES][8][4],
                    unsigned (&weights)[2 * TILES][8], Softmax (&softmax)[2 * TILES]) const {
    auto with = [&]<bool MASKED>() {
#pragma unroll
      for (int q = 0; q < 2 * TILES; q++) {
        int last = row(q) + run.offset - position;
        float2 of_span = span_softmax<MASKED, WINDOW>(scores[q / 2], q % 2, scale, last, weights[q]);
        softmax[q].merge(of_span.x, of_span.y);
      }
    };
    bool all_see_all = !WINDOW && position + SPAN - 1 <= warp_first / GROUP + run.offset;
    all_see_all ? with.template operator()<false>() : with.template operator()<true>();
  }

  DEVICE void store(const Run& run, const Finish& finish, const Softmax (&softmax)[2 * TILES],
                    const float (&totals)[TILES][DIM / 8][4], View<half> out) const {
#pragma unroll
    for (int q = 0; q < 2 * TILES; q++) {
      if (row(q) < run.start || row(q) >= run.end) continue;
      int own_column = column(q) + lane() % 4 * 2;
      half* target = operand_at(out[row(q)], own_column);
      auto finished = finish.of(softmax[q], own_column / DIM, row(q), own_column);
#pragma unroll
      for (int piece = 0; piece < DIM / 8; piece++) {
        auto result = [&](int i) { return finished(totals[q / 2][piece][q % 2 * 2 + i], 8 * piece + i); };
        *(unsigned*)operand_at(target, 8 * piece) = make_pair(result(0), result(1));
      }
    }
  }
};
