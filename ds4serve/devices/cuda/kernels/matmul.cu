// The GEMVs and the GEMM that run on every card. None asks L2 for weights in advance, which only slows them down.
#include "shape.cuh"

// In order, so that every GEMV of a matrix gives the same bits.
template <int SPANS, int PARTS>
DEVICE void add_spans(float (&total)[4], const Four (&partials)[SPANS][PARTS][32], int part) {
#pragma unroll
  for (int s = 0; s < SPANS; s++) {
    Four partial = partials[s][part][lane()];
#pragma unroll
    for (int k = 0; k < 4; k++) total[k] += partial[k];
  }
}

// A dense matrix for few tokens, where memory is the limit. A warp takes one span of TILES tiles for 8 * OCTETS tokens,
// and a block has CREWS of such warps for each span. Two tiles halve the reads of the tokens, which outweigh the
// weights from 16 tokens on. The first weights are in registers before the previous kernel ends.
template <class P, int OCTETS, int TILES, int CREWS>
DEVICE void gemv_block(const P& p, int number) {
  using S = typename P::S;
  constexpr int TOKENS = 8 * OCTETS, BLOCKS = divide_up(P::tiles, TILES * CREWS);
  constexpr int ROOM = OCTETS == 1 ? 84 : OCTETS == 2 ? 48 : 24, FITTING = ROOM / TILES / S::registers;
  constexpr int AHEAD = FITTING < 1 ? 1 : P::span <= FITTING ? P::span : FITTING / 2 * 2 + (FITTING == 1);
  auto partials = (Four(*)[P::spans][TILES * OCTETS][32])(dynamic_shared() + CODEBOOK_BYTES<P::type>);
  int span = uniform_warp() % P::spans, crew = uniform_warp() / P::spans;
  int first_step = span * P::span, steps = S::count % P::span ? min(P::span, S::count - first_step) : P::span;
  auto [index, group, block] = p.template place<BLOCKS>(OCTETS < 4 ? 1 : p.template job_count<TOKENS>(), number);
  int first_tile = (block * CREWS + crew) * TILES;
  Job job = p.template job<TOKENS>(index);

  let_next_start();
  S held[AHEAD][TILES];
  auto weights = [&](int t) { return p.tile(job, group, first_tile + t); };
  auto load = [&](int from) {
#pragma unroll
    for (int i = 0; i < AHEAD * TILES; i++)
      if (from + i / TILES < steps) held[i / TILES][i % TILES].load(weights(i % TILES), first_step + from + i / TILES);
  };
  load(0);
  load_codebook<P::type>(p.codebook);
  await_previous();

  const uint4* x[OCTETS];
#pragma unroll
  for (int o = 0; o < OCTETS; o++)
    x[o] = (const uint4*)(p.input(job, group, 8 * o + lane() / 4) + first_step * STEP) + lane() % 4;
  float sums[TILES * OCTETS][4] = {};
#pragma unroll 1
  for (int from = 0; from < steps; from += AHEAD) {
    if (from) load(from);
#pragma unroll
    for (int s = 0; s < AHEAD; s++) {
      if (from + s >= steps) break;
#pragma unroll
      for (int c = 0; c < 4; c++) {
        // Never taken. Without it the compiler loads the tokens of all chunks first, and some spill.
        if (OCTETS >= 4 && c > 0 && job.count == -c) break;
        uint4 tokens[OCTETS];
#pragma unroll
        for (int o = 0; o < OCTETS; o++) tokens[o] = x[o][16 * s + 4 * c];
#pragma unroll
        for (int t = 0; t < TILES; t++) {
          uint4 even_row = held[s][t].chunk(0, c), odd_row = held[s][t].chunk(1, c);
#pragma unroll
          for (int o = 0; o < OCTETS; o++) multiply(sums[t * OCTETS + o], even_row, odd_row, tokens[o]);
        }
      }
    }
#pragma unroll
    for (int o = 0; o < OCTETS; o++) x[o] += 16 * AHEAD;
  }

#pragma unroll
  for (int i = 0; i < TILES * OCTETS; i++)
    partials[crew][span][i][lane()] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
  __syncthreads();
  for (int i = span; i < TILES * OCTETS; i += P::spans) {
    float total[4] = {};
    add_spans(total, partials[crew], i);
    p.store(job, group, first_tile + i / OCTETS, i % OCTETS * 8, total);
  }
}

template <class P, int OCTETS, int TILES, int CREWS>
struct Gemv {
  static constexpr int warps = P::spans * CREWS;
  static constexpr bool is_light = OCTETS == 1 && P::span * P::S::registers <= 32;  // 80 registers are enough
  P p;
  DEVICE void run(int block) const { gemv_block<P, OCTETS, TILES, CREWS>(p, block); }
};

// The same for up to 8 tokens and a matrix of a few times what the GPU's registers hold. Blocks that took turns would
// all multiply, and then all wait for memory. So a block stays for ROUNDS, and refills each register as soon as it is
// free.
template <class P, int CREWS, int ROUNDS>
struct RollingGemv {
  static constexpr int warps = P::spans * CREWS;
  static constexpr bool is_light = false;
#if __CUDA_ARCH__ == 890
  static constexpr int token_steps = 1;  // two would spill there
#else
  static constexpr int token_steps = 2;  // that are loaded ahead
#endif
  P p;

  DEVICE void run(int block) const {
    using S = typename P::S;
    constexpr int ALL = P::groups * P::tiles;
    static_assert(S::count % P::span == 0 && CODEBOOK_BYTES<P::type> == 0);
    auto partials = (Four(*)[CREWS][P::spans][1][32])dynamic_shared();
    int span = uniform_warp() % P::spans, crew = uniform_warp() / P::spans, first_step = span * P::span;
    auto tile_of = [&](int round) { return (block * ROUNDS + round) * CREWS + crew; };  // through all groups
    auto weights = [&](int round) { return p.weights.data + (long long)min(tile_of(round), ALL - 1) * S::tile_bytes; };
    Job job = p.template job<8>(0);
    let_next_start();
    S held[P::span];
#pragma unroll
    for (int s = 0; s < P::span; s++) held[s].load(weights(0), first_step + s);
    await_previous();

#pragma unroll 1
    for (int round = 0; round < ROUNDS; round++) {
      int group = min(tile_of(round), ALL - 1) / P::tiles;
      const uint4* x = (const uint4*)(p.input(job, group, lane() / 4) + first_step * STEP) + lane() % 4;
      const byte* next = weights(round + 1);
      float sums[4] = {};
      uint4 tokens[token_steps][4];
      auto load_tokens = [&](int s) {
#pragma unroll
        for (int c = 0; c < 4 && s < P::span; c++) tokens[s % token_steps][c] = x[16 * s + 4 * c];
      };
#pragma unroll
      for (int s = 0; s < token_steps; s++) load_tokens(s);
#pragma unroll
      for (int s = 0; s < P::span; s++) {
#pragma unroll
        for (int c = 0; c < 4; c++)
          multiply(sums, held[s].chunk(0, c), held[s].chunk(1, c), tokens[s % token_steps][c]);
        load_tokens(s + token_steps);
        if (round + 1 < ROUNDS) held[s].load(next, first_step + s);
        __syncwarp();  // keeps the compiler from putting those loads off
      }
      partials[round][crew][span][0][lane()] = {sums[0], sums[1], sums[2], sums[3]};
    }
    __syncthreads();
    for (int round = span; round < ROUNDS && tile_of(round) < ALL; round += P::spans) {
      float total[4] = {};
      add_spans(total, partials[round][crew], 0);
      p.store(job, tile_of(round) / P::tiles, tile_of(round) % P::tiles, 0, total);
    }
  }
};

template <class G>
__global__ void __launch_bounds__(32 * G::warps, 16 / G::warps) gemv(G g) {
  g.run(blockIdx.x);
}

// Two runs of a matrix side by side, where their types differ. Neither has a codebook, which a whole block would load.
template <class G, class H, int WARPS>
__global__ void __launch_bounds__(32 * WARPS, (G::is_light && H::is_light ? 24 : 16) / WARPS)
    gemv_pair(G g, H h, int first_blocks) {
  if (blockIdx.x < first_blocks) {
    if (warp() < G::warps) g.run(blockIdx.x);
  } else if (warp() < H::warps) {
    h.run(blockIdx.x - first_blocks);
  }
}

// Experts for up to 8 tokens each, where unpacking 2-bit types takes longer than reading. Blocks share the tiles of all
// jobs evenly, and a warp streams through TILES tiles alone, loading the next steps while it unpacks these. Two tiles
// halve the reads of the tokens. A block has an SM to itself, since smaller ones load its four schedulers
// unevenly when there are few tiles.
template <class P, int TILES, int WARPS>
__global__ void __launch_bounds__(32 * WARPS, 1) expert_gemv(P p) {
  using S = typename P::S;
  constexpr int PER_JOB = divide_up(P::tiles, TILES);
  constexpr int AHEAD = S::registers > 12 || S::count % 2 ? 1 : 2;  // steps whose weights load together
  let_next_start();
  load_codebook<P::type>(p.codebook);
  await_previous();
  // A block that must wait for a fetch to leave its SM gets no work.
  int blocks = max(int(gridDim.x) - p.batch.sizes(2), int(gridDim.x) / 2 + 1);
  int items = p.template job_count<8>() * PER_JOB, each = items / blocks, extra = items % blocks;
  int first = blockIdx.x * each + min(blockIdx.x, extra), end = min(first + each + (blockIdx.x < extra), items);
  for (int item = first + uniform_warp(); item < end; item += WARPS) {
    Job job = p.template job<8>(item / PER_JOB);
    int first_tile = item % PER_JOB * TILES;
    const byte* weights[TILES];
#pragma unroll
    for (int t = 0; t < TILES; t++) weights[t] = uniform(p.tile(job, 0, first_tile + t));
    S held[2][TILES][AHEAD];
    auto load_weights = [&](int turn, unsigned step) {
#pragma unroll
      for (int t = 0; t < TILES; t++) {
        held[turn][t][0].load(weights[t], step);
        if constexpr (AHEAD == 2) held[turn][t][1].load_after(held[turn][t][0], weights[t], step + 1);
      }
    };
    // Lanes without a token load nothing, which leaves L1's bandwidth to the codebook.
    const uint4* x = (const uint4*)p.input(job, 0, lane() / 4) + lane() % 4;
    uint4 tokens[2][4] = {};
    auto load_tokens = [&](int turn, unsigned step) {
#pragma unroll
      for (int c = 0; c < 4; c++)
        if (lane() / 4 < job.count) tokens[turn][c] = x[16 * step + 4 * c];
    };
    load_weights(0, 0), load_tokens(0, 0);

    float sums[TILES][4] = {};
#pragma unroll 1
    for (unsigned step = 0; step < S::count; step += 2 * AHEAD) {
#pragma unroll
      for (int i = 0; i < 2 * AHEAD; i++) {
        constexpr bool WHOLE = S::count % (2 * AHEAD) == 0;
        if (!WHOLE && step + i >= S::count) break;
        auto later = [&](int by) {
          return WHOLE && i + by < 2 * AHEAD ? step + i + by : min(step + i + by, S::count - by);
        };
        load_tokens(i % 2 ^ 1, later(1));
        if (i % AHEAD == 0) load_weights(i / AHEAD ^ 1, later(AHEAD));
        __syncwarp();  // keeps the compiler from putting those loads off
#pragma unroll
        for (int k = 0; k < 4 * TILES; k++) {
          const S& own = held[i / AHEAD][k % TILES][i % AHEAD];
          multiply(sums[k % TILES], own.chunk(0, k / TILES), own.chunk(1, k / TILES), tokens[i % 2][k / TILES]);
        }
      }
    }
#pragma unroll
    for (int t = 0; t < TILES; t++) p.store(job, 0, first_tile + t, 0, sums[t]);
  }
}

// For many tokens, where the tensor cores are the limit. Each of 8 warps takes TILES tiles for 64 tokens, so a weight
// is unpacked once for 8 mmas. The tokens' steps pass through a ring in shared memory, with a stride that puts the two
// tokens that are read together in different banks.
template <class P, int TILES>
__global__ void __launch_bounds__(256, 1) gemm(P p) {
  using S = typename P::S;
  constexpr int TOKENS = 64, STAGES = 3, STRIDE = 20, BLOCKS = divide_up(P::tiles, 8 * TILES);
  // The next step's weights load during this one. Of wide types, half wait until registers come free.
  constexpr int EARLY = S::F::vectors < 4 ? S::F::vectors : S::F::vectors / 2;
  auto ring = (uint4(*)[TOKENS][STRIDE])(dynamic_shared() + CODEBOOK_BYTES<P::type>);

  await_previous();
  int jobs = p.template job_count<TOKENS>();
  if (blockIdx.x >= jobs * BLOCKS * P::groups) return;
  auto [index, group, block] = p.template place<BLOCKS>(jobs, blockIdx.x);
  Job job = p.template job<TOKENS>(index);
  int first_tile = (block * 8 + warp()) * TILES;

  const half* x[4];
#pragma unroll
  for (int i = 0; i < 4; i++) x[i] = p.input(job, group, 16 * i + threadIdx.x / 16) + threadIdx.x % 16 * 8;
  auto copy_step = [&](int step) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (step < S::count && 16 * i < job.count)
        copy_async(&ring[step % STAGES][16 * i + threadIdx.x / 16][threadIdx.x % 16], x[i] + step * STEP);
    commit_copies();
  };
  for (int step = 0; step < STAGES - 1; step++) copy_step(step);
  const byte* weights[TILES];
  S next[TILES];
#pragma unroll
  for (int t = 0; t < TILES; t++) next[t].template load<false>(weights[t] = p.tile(job, group, first_tile + t), 0);
  load_codebook<P::type>(p.codebook);

  auto run = [&](auto octets) {
    constexpr int OCTETS = decltype(octets)::value;
    float totals[TILES][OCTETS][4] = {};
    for (int first_step = 0; first_step < S::count; first_step += P::span) {
      float sums[TILES][OCTETS][4] = {};
#pragma unroll 1
      for (int step = first_step; step < min(first_step + P::span, S::count); step++) {
        S held[TILES];
        int following = min(step + 1, S::count - 1);
#pragma unroll
        for (int t = 0; t < TILES; t++) {
          held[t] = next[t];
          next[t].template load_vectors<false>(weights[t], following, 0, EARLY),
              next[t].load_scales(weights[t], following);
        }
        await_copies<STAGES - 2>();
        __syncthreads();
        copy_step(step + STAGES - 1);
#pragma unroll
        for (int c = 0; c < 4; c++) {
          uint4 rows[TILES][2];
#pragma unroll
          for (int t = 0; t < TILES; t++) {
            rows[t][0] = held[t].chunk(0, c), rows[t][1] = held[t].chunk(1, c);
            if (c == 1) next[t].template load_vectors<false>(weights[t], following, EARLY, S::F::vectors);
          }
#pragma unroll
          for (int o = 0; o < OCTETS; o++) {
            uint4 tokens = ring[step % STAGES][8 * o + lane() / 4][4 * c + lane() % 4];
#pragma unroll
            for (int t = 0; t < TILES; t++) multiply(sums[t][o], rows[t][0], rows[t][1], tokens);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < TILES * OCTETS * 4; i++) {
        float &total = totals[i / 4 / OCTETS][i / 4 % OCTETS][i % 4], sum = sums[i / 4 / OCTETS][i / 4 % OCTETS][i % 4];
        total = P::routed ? sum : total + sum;
      }
    }
    p.template store_job<OCTETS>(job, group, first_tile, totals);
  };
  // Many experts have few tokens, so their loops are compiled for fewer too.
  if constexpr (P::routed) {
    if (job.count <= 16) return run(Constant<2>{});
    if (job.count <= 32) return run(Constant<4>{});
    if (job.count <= 48) return run(Constant<6>{});
  }
  run(Constant<8>{});
}
