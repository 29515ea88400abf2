// The experts' GEMM on sm_90. Its jobs are short and of all lengths, so some warps copy tokens ahead from one job into
// the next, and the mmas are only as wide as a job needs. It gives the bits of `gemm`, its twin on other cards.
#include "panels.cuh"
#include "shape.cuh"

// Calls run(Constant<N>) with the least of FEWEST, FEWEST + 16 and so on up to 128 that is at least `count`.
template <int FEWEST, class Run>
DEVICE void with_columns(int count, Run run) {
  if constexpr (FEWEST < 128)
    if (count > FEWEST) return with_columns<FEWEST + 16>(count, run);
  run(Constant<FEWEST>{});
}

// The tokens' steps take turns in a ring in shared memory, each as [half of the step][token][128 bytes]. A stage has a
// barrier for each of the two crews that read it, which opens when it is full, and one that opens when it is free.
struct Ring {
  static constexpr int stages = 4, half_bytes = 128 * 128;
  static constexpr int full = 4, full_threads = 128 + 32;  // the first such barrier; a crew and the copying warp
  static constexpr int free = 12, free_threads = 256 + 32;
  unsigned start, turn = 0;

  DEVICE unsigned stage() const { return start + turn % stages * 2 * half_bytes; }
  DEVICE void hand_over() const {
    arrive<full_threads>(full + turn % stages), arrive<full_threads>(full + stages + turn % stages);
    arrive_and_wait<free_threads>(free + turn % stages);
  }
  DEVICE void await_stage(int crew) const { arrive_and_wait<full_threads>(full + stages * crew + turn % stages); }
  DEVICE void free_stage() { arrive<free_threads>(free + turn++ % stages); }
};

// Each of four warps fills one stage, and asks L2 for the weights that go with it.
template <int TILES, class P>
DEVICE void copy_tokens(const P& p, const Job& job, int first_tile, Ring& ring, int own_stage) {
  using S = typename P::S;
  // Where tokens start in x, in pieces of 16 bytes. Eight lanes copy a token together, and pass its start by shuffle.
  unsigned rows[4];
#pragma unroll
  for (int i = 0; i < 4; i++)
    rows[i] = (const uint4*)p.input(job, 0, 32 * i + lane() % 8 * 4 + lane() / 8) - (const uint4*)p.x.data;
#pragma unroll 1
  for (int step = 0; step < S::count; step++, ring.turn++) {
    if (ring.turn % Ring::stages != own_stage) continue;
    unsigned own = ring.stage() + in_panels(lane() / 8, lane() % 8 * 8), piece = 16 * step + lane() % 8;
#pragma unroll
    for (int token = 0; token < 128; token += 4) {
      if (token % 16 == 0 && token >= job.count) break;
      const uint4* x = (const uint4*)p.x.data + (__shfl_sync(0xffffffff, rows[token / 32], token % 32 / 4, 8) + piece);
      unsigned target = (own ^ token % 8 * 16) + token * 128;
      copy_async((void*)shared_at(target), x), copy_async((void*)shared_at(target + Ring::half_bytes), x + 8);
    }
    commit_copies();
#pragma unroll 1
    for (int t = 0; t < 8 * TILES; t++) {
      const byte* tile = p.tile(job, 0, first_tile + t);
      prefetch(tile + step * S::bytes, S::bytes);
      if (S::F::head && step == 0) prefetch(tile + S::count * S::bytes, S::tile_bytes - S::count * S::bytes);
    }
    await_copies<0>(), publish_copies(), ring.hand_over();
  }
}

// A warp unpacks a quarter of a step of its TILES tiles while the mmas of the quarter before run.
template <int TILES, int TOKENS, class P>
DEVICE void multiply_tiles(const P& p, const Job& job, int first_tile, Ring& ring, int crew) {
  using S = typename P::S;
  const byte* weights[TILES];
#pragma unroll
  for (int t = 0; t < TILES; t++) weights[t] = uniform(p.tile(job, 0, first_tile + t));
  S held[TILES], next[TILES];
  uint4 rows[TILES][2];
  auto load = [&](unsigned step) {
#pragma unroll
    for (int t = 0; t < TILES; t++) next[t].template load<false>(weights[t], min(step, S::count - 1));
  };
  auto unpack = [&](int c) {
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) rows[i / 2][i % 2] = for_wgmma<P::type == F16>(held[i / 2].chunk(i % 2, c));
  };
  auto start_step = [&] {
#pragma unroll
    for (int t = 0; t < TILES; t++) held[t] = next[t];
    unpack(0);
  };
  float sums[TILES][16][4] = {};
  auto hold_sums = [&] {
#pragma unroll
    for (int i = 0; i < TILES * TOKENS / 2; i++) hold(sums[i % TILES][i / TILES / 4][i / TILES % 4]);
  };
  load(0), start_step(), hold_sums();
#pragma unroll 1
  for (unsigned step = 0; step < S::count; step++) {
    load(step + 1), ring.await_stage(crew);
#pragma unroll
    for (int c = 0; c < 4; c++) {
      open_mmas();
      unsigned tokens = (ring.stage() + c / 2 * Ring::half_bytes) / 16 + c % 2 * 4;
#pragma unroll
      for (int t = 0; t < TILES; t++) {
        const uint4 &low = rows[t][0], &high = rows[t][1];
        start_wide_mmas<TOKENS>(sums[t], low.x, high.x, low.y, high.y, tokens);
        start_wide_mmas<TOKENS>(sums[t], low.z, high.z, low.w, high.w, tokens + 2);
      }
      commit_mmas(), await_mmas<1>();
      if (c < 3) unpack(c + 1);
    }
    start_step();  // also after the last: behind a branch, the compiler would reuse registers that mmas still read
    await_mmas<0>(), ring.free_stage(), hold_sums();
  }
  p.template store_job<TOKENS / 8>(job, 0, first_tile, sums);
}

// An item is 8 * TILES tiles for a job of up to 128 interleaved tokens, and a block takes `in_a_row` items at a time.
// Two crews of four warps multiply, each at its own pace, and a third crew copies the tokens ahead of them.
template <class P, int TILES>
__global__ void __launch_bounds__(384, 1) expert_wgmma(P p, int in_a_row) {
  constexpr int BLOCKS = divide_up(P::tiles, 8 * TILES);
  await_previous();
  int items = p.template job_count<128>() * BLOCKS, own = uniform_warp();
  if (blockIdx.x * in_a_row >= items) return;
  load_codebook<P::type>(p.codebook);
  Ring ring = {panels_start(CODEBOOK_BYTES<P::type>)};
  auto each_item = [&](auto visit) {
#pragma unroll 1
    for (int first = blockIdx.x * in_a_row; first < items; first += gridDim.x * in_a_row)
#pragma unroll 1
      for (int item = first; item < min(first + in_a_row, items); item++)
        visit(p.template job<128>(item / BLOCKS), item % BLOCKS * 8 * TILES);
  };
  if (own >= 8) {
    set_registers<40>();
    each_item([&](Job job, int tile) { copy_tokens<TILES>(p, job, tile, ring, own - 8); });
  } else {
    set_registers<232>();
    each_item([&](Job job, int tile) {
      with_columns<32>(job.count, [&](auto tokens) {
        multiply_tiles<TILES, tokens.value>(p, job, tile + own * TILES, ring, own / 4);
      });
    });
  }
}
