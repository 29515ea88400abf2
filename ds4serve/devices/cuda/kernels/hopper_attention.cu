// `prefill_attention` on sm_90, whose tensor cores read a span from shared memory once for four warps. It gives the
// same bits: each mma adds the same 16 products, and their order within one doesn't matter.
#include "panels.cuh"
#include "query_block.cuh"

constexpr int WARPS = 8, STAGES = 2;

// Copies a span's rows up to `last`, and zeros for the others. They lie in runs of RUN, and a thread takes WIDTH
// numbers at a time. With 4, the columns go to their `mma_place`.
template <int WIDTH, int DIM, int RUN>
DEVICE void copy_rows(const half* cache, const long long (&starts)[SPAN / RUN], int last, unsigned target) {
  constexpr int AT_ONCE = 32 * WARPS * WIDTH / DIM;
  static_assert(RUN % AT_ONCE == 0);
  int column = WIDTH * threadIdx.x % DIM, own_row = WIDTH * threadIdx.x / DIM;
  int place = WIDTH == 8 ? column % 64 : mma_place(column % 64);
#pragma unroll
  for (int i = 0; i < SPAN; i += AT_ONCE) {
    unsigned at = target + column / 64 * PANEL + in_panels(i + own_row, place);
    copy_or_clear<2 * WIDTH>(at, cache + starts[i / RUN] + i % RUN * DIM + WIDTH * threadIdx.x, i + own_row <= last);
  }
}

// Spans pass through a ring of STAGES, each as the panels of its keys, and then of its values.
template <int GROUP, int DIM, int PAGE, bool SINKS>
__global__ void __launch_bounds__(32 * WARPS, 1)
    attention_wgmma(View<float> queries, View<half> keys, View<half> values, Finish finish, float scale, View<half> out,
                    Rows rows, int count) {
  constexpr int PANELS = DIM / 64, STAGE = 2 * PANELS * PANEL, RUN = PAGE < SPAN ? PAGE : SPAN;
  constexpr int TOGETHER = PANELS == 2 ? 2 : 1;  // panels of values for whose sums there are registers
  static_assert(PAGE % SPAN == 0 || SPAN % PAGE == 0);
  unsigned ring = panels_start();
  QueryBlock<GROUP, DIM, WARPS, 1> block(count);
  await_previous();

  unsigned held[DIM / 16][4];  // the queries, in the order of the keys' columns
#pragma unroll
  for (int i = 0; i < DIM / 4; i++) {
    int k = i / 4, column = k / 2 * 32 + k % 2 * 4 + i % 4 / 2 * 16 + lane() % 4 / 2 * 8 + lane() % 2 * 2;
    float2 pair = *(float2*)(block.query(queries, i % 2) + column);
    hold(held[k][i % 4] = make_pair(pair.x, pair.y));
  }

  block.each_run(rows, [&](const Run& run) {
    int last = run.end - 1 + run.offset, own_last = block.last_of(run, block.first + uniform_warp() / 4 * 64, 64);
    auto copy_span = [&](int span) {
      if (int first = span * SPAN; first <= last) {
        long long starts[SPAN / RUN];
#pragma unroll
        for (int i = 0; i < SPAN / RUN; i++) {
          const half* start = cached<PAGE, DIM>(keys, rows.page_table[run.slot], min(first + i * RUN, last));
          starts[i] = start + block.kv_head * PAGE * DIM - keys.data;
        }
        copy_rows<4, DIM, RUN>(keys.data, starts, last - first, ring + span % STAGES * STAGE);
        copy_rows<8, DIM, RUN>(values.data, starts, last - first, ring + span % STAGES * STAGE + STAGE / 2);
      }
      commit_copies();
    };

    Softmax softmax[2];
    float totals[1][DIM / 8][4] = {};
    __syncthreads();
#pragma unroll 1
    for (int span = 0; span < STAGES - 1; span++) copy_span(span);
#pragma unroll 1
    for (int span = 0; span * SPAN <= last; span++) {
      await_copies<STAGES - 2>(), publish_copies();
      __syncthreads();
      if (span * SPAN > own_last) {
        copy_span(span + STAGES - 1);
        continue;
      }
      unsigned stage = (ring + span % STAGES * STAGE) / 16;
      float scores[1][8][4], sums[TOGETHER][8][4];
      open_mmas();
#pragma unroll
      for (int k = 0; k < DIM / 16; k++)
        start_mmas(scores[0], held[k][0], held[k][1], held[k][2], held[k][3], stage + k / 4 * (PANEL / 16) + k % 4 * 2,
                   k);
      commit_mmas();
      copy_span(span + STAGES - 1);
      await_mmas<0>(), hold(scores[0]);

      unsigned weights[2][8];
      block.template weigh<0>(run, span * SPAN, scale, scores, weights, softmax);
#pragma unroll
      for (int i = 0; i < 16; i++) hold(weights[i / 8][i % 8]);
#pragma unroll
      for (int first_panel = 0; first_panel < PANELS; first_panel += TOGETHER) {
        open_mmas();
#pragma unroll
        for (int i = 0; i < TOGETHER; i++) {
#pragma unroll
          for (int n = 0; n < 8; n += 2)
            start_mmas<true>(sums[i], weights[0][n], weights[1][n], weights[0][n + 1], weights[1][n + 1],
                             stage + (STAGE / 2 + (first_panel + i) * PANEL) / 16 + 64 * n, n);
          commit_mmas();
        }
#pragma unroll
        for (int i = 0; i < TOGETHER; i++) {
          i + 1 < TOGETHER ? await_mmas<1>() : await_mmas<0>();
          hold(sums[i]);
#pragma unroll
          for (int j = 0; j < 32; j++) {
            float& total = totals[0][8 * (first_panel + i) + j / 4][j % 4];
            total = softmax[j / 2 % 2].blend(total, sums[i][j / 4][j % 4]);
          }
        }
      }
    }
    block.store(run, {SINKS ? finish.sinks : View<float>{}, finish.gates}, softmax, totals, out);
  });
}
