// `latent_attention` for many rows on sm_90. It gives the same bits: a score is still the sum of eight parts, in order.
#include "latent.cuh"
#include "panels.cuh"

// Block (64 heads, row). Queries and two spans lie in shared memory as panels, with their columns in the order of
// `mma_place`. Four warps score half of a span's rows, and weigh half of its columns. With INTERLEAVED, the result is
// stored as `gemm_wgmma` reads it.
template <class L, bool INTERLEAVED>
__global__ void __launch_bounds__(256, 1) latent_wgmma(L p) {
  constexpr int WIDTH = L::width, PANELS = WIDTH / 64, ALL = PANELS * PANEL, STRIDE = SPAN + 8;
  __shared__ __align__(16) float scores[64][STRIDE];
  __shared__ __align__(16) half shares[64][STRIDE];
  __shared__ float2 softmaxes[64];
  __shared__ const half* addresses[8][SPAN];
  constexpr int SMS = 132;  // at most
  static_assert(WIDTH == 512);
  unsigned queries = panels_start(), ring = queries + ALL;
  int row = blockIdx.y, first_head = 64 * blockIdx.x, side = uniform_warp() >= 4, g = lane() / 4, t = lane() % 4;
  int position = p.rows.positions(row), first = p.rows.firsts(row), slot = p.rows.slots(row), spans = p.spans(position);
  await_previous();
  // Four lanes make a query. In turn w, they have the columns that they would have in warp w of `latent_attention`.
  Four raw[PANELS][4];
  int query = 8 * warp() + g % 4 * 2 + g / 4;  // in an order that spreads their stores over all banks
  auto column_of = [&](int i) { return i / 2 * 32 + 8 * t + i % 2 * 4; };
#pragma unroll
  for (int i = 0; i < 4 * PANELS; i++)
    raw[i / 4][i % 4] = four(p.queries[row] + min(first_head + query, L::heads - 1) * WIDTH + column_of(i));
  if (position < 0) return;
  // A block has an SM to itself, so nothing hides its first loads. It asks L2 for the queries of a later one.
  if (int later = row + SMS; warp() == 0 && later < gridDim.y)
    prefetch(p.queries[later] + first_head * WIDTH, min(64, L::heads - first_head) * WIDTH * 4);
  auto locate = [&](int span, int i) { addresses[span % 8][i] = p.seen(row, position, first, slot, span * SPAN + i); };
  auto copy_span = [&](int span) {
    const half* sources[8];  // of every eighth line
#pragma unroll
    for (int i = 0; i < 8; i++) sources[i] = addresses[span % 8][8 * i + warp()];
    unsigned target = ring + span % 2 * ALL + in_panels(warp(), mma_place(4 * lane()));
#pragma unroll
    for (int i = 0; i < 32; i++) {
      const half* source = (sources[i / 4] ? sources[i / 4] : p.out.data) + 4 * lane();
      copy_or_clear<8>(target + i / 4 * 8 * 128 + i % 4 * 2 * PANEL, source + i % 4 * 128, sources[i / 4]);
    }
    commit_copies();
  };
  if (threadIdx.x < 2 * SPAN) locate(threadIdx.x / SPAN, threadIdx.x % SPAN);
  auto rope = p.rope(position);
  __syncthreads();
  copy_span(0);

  float factor = 1;
  if constexpr (L::norms_queries) {
    float sum = 0;
#pragma unroll
    for (Four* v : raw)
      sum += across_lanes<4>(v[0].squares() + v[1].squares() + v[2].squares() + v[3].squares(), Sum{});
    factor = inverse_rms(sum, WIDTH, p.epsilon);
  }
#pragma unroll
  for (int i = 0; i < 4 * PANELS; i++) {
    Four v = raw[i / 4][i % 4];
    v = {v[0] * factor, v[1] * factor, v[2] * factor, v[3] * factor};
    rope.template rotate<WIDTH>(v.v, column_of(i));
    *(uint2*)shared_at(queries + i / 4 * PANEL + in_panels(query, mma_place(column_of(i % 4)))) = v.fp16();
  }

  int own_head = 16 * (warp() % 4) + g;  // and the eighth after it
  Softmax softmax[2];
  float totals[PANELS / 2][8][4] = {};
#pragma unroll 1
  for (int span = 0; span < spans; span++) {
    await_copies<0>(), publish_copies();
    __syncthreads();
    unsigned keys = (ring + span % 2 * ALL) / 16;
    float sums[4][4] = {};
#pragma unroll
    for (int first_panel = 0; first_panel < PANELS; first_panel += 4) {
      float parts[4][4][4];
      open_mmas();
#pragma unroll
      for (int i = 0; i < 16; i++) {
        unsigned at = (first_panel + i % 4) * (PANEL / 16) + i / 4 * 2;
        start_narrow_mmas(parts[i % 4], queries / 16 + at, keys + at + 32 * 8 * side, i / 4);
      }
      commit_mmas();
      if (first_panel == 0 && span + 1 < spans) copy_span(span + 1);
      // The loads of `locate` outlast the mmas, so it does four spans at a time.
      if (int later = span + 2 + warp() / 2; first_panel > 0 && span % 4 == 0 && later < spans)
        locate(later, threadIdx.x % SPAN);
      await_mmas<0>();
#pragma unroll
      for (int i = 0; i < 64; i++)
        hold(parts[i / 16][i / 4 % 4][i % 4]), sums[i / 4 % 4][i % 4] += parts[i / 16][i / 4 % 4][i % 4];
    }
#pragma unroll
    for (int i = 0; i < 8; i++)
      *(float2*)&scores[own_head + i % 2 * 8][32 * side + i / 2 * 8 + 2 * t] =
          make_float2(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4; i++) {
      int head = 16 * i + threadIdx.x / 16, at = threadIdx.x % 16 * 4;
      weigh_four(four(&scores[head][at]), p.score_scale(), addresses[span % 8] + at, &shares[head][at],
                 softmaxes[head]);
    }
    __syncthreads();

    unsigned weights[2][8];
#pragma unroll
    for (int i = 0; i < 16; i++)
      hold(weights[i / 8][i % 8] = *(unsigned*)&shares[own_head + i / 8 * 8][i % 8 * 8 + 2 * t]);
    float weighed[2][8][4];
    auto start = [&](int panel) {
      open_mmas();
#pragma unroll
      for (int n = 0; n < 8; n += 2)
        start_mmas<true>(weighed[panel % 2], weights[0][n], weights[1][n], weights[0][n + 1], weights[1][n + 1],
                         keys + (PANELS / 2 * side + panel) * (PANEL / 16) + 64 * n, n);
      commit_mmas();
    };
    start(0), start(1);
#pragma unroll
    for (int q = 0; q < 2; q++) softmax[q].merge(softmaxes[own_head + 8 * q].x, softmaxes[own_head + 8 * q].y);
#pragma unroll
    for (int panel = 0; panel < PANELS / 2; panel++) {
      panel + 1 < PANELS / 2 ? await_mmas<1>() : await_mmas<0>();
      hold(weighed[panel % 2]);
#pragma unroll
      for (int i = 0; i < 32; i++) {
        float& total = totals[panel][i / 4][i % 4];
        hold(total = softmax[i / 2 % 2].blend(total, weighed[panel % 2][i / 4][i % 4]));
      }
      if (panel + 2 < PANELS / 2) start(panel + 2);
    }
  }

  // With the columns back in order, a lane has four pairs of every 32, and the same of the next 32.
#pragma unroll
  for (int q = 0; q < 2; q++) {
    int head = first_head + own_head + 8 * q;
    if (head >= L::heads) break;
    float factor = with_sink(softmax[q], p.sink(head));
    half* out = p.out[row] + head * WIDTH;
#pragma unroll
    for (int i = 0; i < PANELS; i++) {
      int column = WIDTH / 2 * side + i / 4 * STEP + i % 2 * 16 + i % 4 / 2 * 4 + t / 2 * 8 + t % 2 * 2;
      auto pair = [&](int k) {
        const float* total = totals[i / 4 * 2 + k / 2][k % 2 * 4 + i % 4] + 2 * q;
        float v[2] = {total[0] * factor, total[1] * factor};
        rope.template rotate<WIDTH, -1>(v, column + 32 * k);
        return make_pair(v[0], v[1]);
      };
      if constexpr (INTERLEAVED)
        *(uint4*)interleaved_at(out, column) = make_uint4(pair(0), pair(1), pair(2), pair(3));
      else
#pragma unroll
        for (int k = 0; k < 4; k++) *(unsigned*)operand_at(out, column + 32 * k) = pair(k);
    }
  }
}
