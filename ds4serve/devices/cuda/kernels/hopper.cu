// The dense GEMM for many tokens on sm_90, whose tensor cores work on their own while a warp unpacks the next
// weights. It gives the bits of `gemm`, its twin on other cards.
#include "panels.cuh"
#include "shape.cuh"

// Block (row, part). See `interleaved_at`.
template <int PIECES>
__global__ void __launch_bounds__(128) interleave(View<unsigned> x, View<uint4> out) {
  begin();
  uint4 pieces[4];
  int first = 512 * blockIdx.y + threadIdx.x;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    int piece = min(first + 128 * i, PIECES - 1);
    const unsigned* at = x[blockIdx.x] + piece / 4 * 16 + piece % 4;
    pieces[i] = make_uint4(at[0], at[4], at[8], at[12]);
  }
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (first + 128 * i < PIECES) out[blockIdx.x][first + 128 * i] = pieces[i];
}

// Each of 8 warps takes a tile for 128 interleaved tokens, in two batches of 64. Their steps pass through a ring in
// shared memory, as [half of the step][token][128 bytes]. Mmas may still read the stage before the current one.
template <class P>
__global__ void __launch_bounds__(256, 1) gemm_wgmma(P p) {
  using S = typename P::S;
  constexpr int TOKENS = 128, STAGES = 4, HALF = TOKENS * 128, BLOCKS = divide_up(P::tiles, 8);
  unsigned ring = panels_start(CODEBOOK_BYTES<P::type>);

  await_previous();
  auto [index, group, block] = p.template place<BLOCKS>(p.template job_count<TOKENS>(), blockIdx.x);
  Job job = p.template job<TOKENS>(index);
  int tile = block * 8 + uniform_warp(), token = threadIdx.x / 16, piece = threadIdx.x % 16;

  const byte* weights = uniform(p.tile(job, group, tile));
  if (S::F::head) prefetch(weights + S::count * S::bytes, S::tile_bytes - S::count * S::bytes);
  auto load_step = [&](S& next, unsigned step) {
    if (step < S::count) next.template load<false>(weights, step);  // the branch keeps the compiler from loading later
  };
  S even, odd;
  load_step(even, 0);
  const half* x[8];
#pragma unroll
  for (int i = 0; i < 8; i++) x[i] = p.input(job, group, 16 * i + token) + 8 * piece;
  auto copy_step = [&](unsigned step) {
    unsigned own = ring + (step % STAGES * 2 + piece / 8) * HALF + token * 128 + (piece ^ token) % 8 * 16;
    int wanted = step < S::count ? job.count - token : 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      if (16 * i < wanted) copy_async((void*)shared_at(own + i * 16 * 128), x[i]);
      x[i] += STEP;
    }
    commit_copies();
  };
  for (int step = 0; step < STAGES - 2; step++) copy_step(step);
  load_codebook<P::type>(p.codebook);

  float sums[2][8][4] = {}, totals[1][16][4] = {};
  auto each_sum = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 64; i++) visit(sums[i / 32][i / 4 % 8][i % 4], totals[0][i / 4][i % 4]);
  };
  auto add_step = [&](const S& held, S& next, unsigned step) {
    await_copies<STAGES - 3>(), publish_copies();
    load_step(next, step + 1);
#pragma unroll
    for (int c = 0; c < 4; c++) {
      uint4 low = for_wgmma<P::type == F16>(held.chunk(0, c)), high = for_wgmma<P::type == F16>(held.chunk(1, c));
      if (c == 0) __syncthreads();
      open_mmas();
#pragma unroll
      for (int batch = 0; batch < 2; batch++) {
        unsigned tokens = ring / 16 + (step % STAGES * 2 + c / 2) * (HALF / 16) + batch * 64 * 8 + c % 2 * 4;
        start_mmas(sums[batch], low.x, high.x, low.y, high.y, tokens);
        start_mmas(sums[batch], low.z, high.z, low.w, high.w, tokens + 2);
      }
      commit_mmas();
      if (c == 0) copy_step(step + STAGES - 2);
      await_mmas<1>();
    }
  };
  // Moving a step from `even` to `odd` may make a warp wait for its load.
  constexpr bool PAIRED = P::span % 2 == 0 && S::count % 2 == 0;
#pragma unroll 1
  for (unsigned first_step = 0; first_step < S::count; first_step += P::span) {
    each_sum([](float& sum, float&) { hold(sum = 0); });
#pragma unroll 1
    for (unsigned step = first_step; step < min(first_step + P::span, S::count); step += 1 + PAIRED) {
      if constexpr (PAIRED)
        add_step(even, odd, step);
      else
        odd = even;
      add_step(odd, even, step + PAIRED);
    }
    await_mmas<0>();
    each_sum([](float& sum, float& total) { hold(sum), total += sum; });
  }
  p.template store_job<16>(job, group, tile, totals);
}
