// A MoE layer for a step of one row, in five kernels instead of nine. Such a step is a chain of short kernels, and
// every link costs a trip through memory. The results are bit-identical to those of the separate kernels.
#include "choose.cuh"
#include "experts.cuh"
#include "look_up.cuh"
#include "shape.cuh"
#include "system.cuh"

// `norm`, then `route_dots`. Every block makes the norm for itself, and a warp takes one chunk of one output.
template <int WIDTH, int THREADS, int EXPERTS, int OUTPUTS>
__global__ void __launch_bounds__(THREADS)
    norm_and_dots(View<float> x, View<float> weight, View<half> out, View<float> exact, View<float> router,
                  View<float> shared_gate, View<float> sums, float epsilon) {
  constexpr int CHUNKS = divide_up(WIDTH, 512);
  __shared__ Four normed[WIDTH / 4];
  let_next_start();
  int item = blockIdx.x * (THREADS / 32) + warp(), output = min(item / CHUNKS, OUTPUTS - 1), chunk = item % CHUNKS;
  auto column = [&](int i) { return 512 * chunk + 128 * i + 4 * lane(); };
  float* of_output = output < EXPERTS ? router[output] : shared_gate.data;
  Four own[4];
#pragma unroll
  for (int i = 0; i < 4; i++) own[i] = column(i) < WIDTH ? four_once(of_output + column(i)) : Four{};
  HeldRow<WIDTH, THREADS> weights, row;
  weights.load(weight.data);
  await_previous();

  row.load(x.data);
  row.normalize(weights, epsilon);
  row.each([&](Four& v, int at, int) { normed[at / 4] = v; });
  if (blockIdx.x == 0) row.store(out, exact, 0);
  __syncthreads();
  float dot = 0;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    Four v = column(i) < WIDTH ? normed[column(i) / 4] : Four{};
#pragma unroll
    for (int j = 0; j < 4; j++) dot = fmaf(own[i][j], v[j], dot);
  }
  dot = across_lanes(dot, Sum{});
  if (lane() == 0 && item < OUTPUTS * CHUNKS) sums.data[chunk * OUTPUTS + output] = dot;
}

template <class C, class L>
__global__ void __launch_bounds__(1024) choose_and_look_up(C c, L l) {
  let_next_start();
  auto early = c.load_early(0);
  l.run([&] { return View<int>{c.run(0, early), 0}; });
}

// Block (WARPS tiles, job). A warp multiplies one tile of the job's expert, and keeps twice AHEAD steps of it in
// flight. input(pair, x) brings the row into shared memory, once the first weights are on their way.
template <int WARPS, int AHEAD, class P, class Input>
DEVICE bool multiply_expert(const P& p, Input input) {
  using S = typename P::S;
  uint4* x = (uint4*)(dynamic_shared() + CODEBOOK_BYTES<P::type>);
  Job job = __builtin_bit_cast(Job, load_fresh(&p.batch.jobs(blockIdx.y)));  // volatile, so that it loads at once
  if (blockIdx.y >= load_fresh(p.batch.sizes.data).x) return false;
  int tile = blockIdx.x * WARPS + uniform_warp(), pair = *(volatile int*)&p.batch.pairs(job.first);
  const byte* weights = uniform(p.tile(job, 0, tile));
  S held[2][AHEAD];
  auto load = [&](int turn, int first) {
#pragma unroll
    for (int i = 0; i < AHEAD; i++)
      if (first + i < S::count) held[turn][i].load(weights, first + i);
  };
  load(0, 0), load(1, AHEAD);
  input(pair, (half*)x);
  __syncthreads();

  float sums[4] = {};
  uint4 row[4] = {};  // only an mma's first column is used, and the other lanes leave shared memory to the codebook
  auto load_row = [&](int step, int c) {
    if (lane() < 4 && step < S::count) row[c] = x[16 * step + 4 * c + lane()];
  };
#pragma unroll
  for (int c = 0; c < 4; c++) load_row(0, c);
#pragma unroll 1
  for (int from = 0; from < S::count; from += 2 * AHEAD) {
#pragma unroll
    for (int i = 0; i < 2 * AHEAD; i++) {
      if (S::count % (2 * AHEAD) && from + i >= S::count) break;
      const S& own = held[i / AHEAD][i % AHEAD];
#pragma unroll
      for (int c = 0; c < 4; c++) multiply(sums, own.chunk(0, c), own.chunk(1, c), row[c]), load_row(from + i + 1, c);
      if (2 * AHEAD < S::count && i % AHEAD == AHEAD - 1) load(i / AHEAD, from + i + 1 + AHEAD), __syncwarp();
    }
  }
  float* out = (float*)p.out[pair] + p.first_column + 16 * tile + lane() / 2;
  if (tile < P::tiles && lane() % 4 == 0) *(float2*)out = make_float2(sums[0], sums[2]);
  return true;
}

// The experts' gate and up matrices. It lets the next kernel start only once the jobs and any fetched weights are
// there.
template <class P, int WARPS, int AHEAD>
__global__ void __launch_bounds__(32 * WARPS, 1) gate_and_up(P p) {
  load_codebook<P::type>(p.codebook);
  await_previous();
  let_next_start();
  for (int i = threadIdx.x; i < 16 * P::S::count; i += 32 * WARPS)
    copy_async(dynamic_shared() + CODEBOOK_BYTES<P::type> + 16 * i, p.x.data + 8 * i);
  commit_copies();
  if (!multiply_expert<WARPS, AHEAD>(p, [](int, half*) { await_copies<0>(); })) await_copies<0>();
}

// `swiglu`, then the experts' down matrices. Each block makes the activation for itself. It reads its job and its first
// weights before the previous kernel ends, so that one must be `gate_and_up`.
template <class P, int WARPS, int AHEAD, class A>
__global__ void __launch_bounds__(32 * WARPS, 1) swiglu_and_down(P p, A activation) {
  let_next_start();
  __threadfence();  // the jobs and slots have been written since this SM may last have cached them
  bool has_job = multiply_expert<WARPS, AHEAD>(p, [&](int pair, half* x) {
    load_codebook<P::type>(p.codebook);
    await_previous();
    auto store = [&](int column, const Four& v) { store_operand(x, column, v); };
    float scale = activation.template run<32 * WARPS>(pair, store);
    if (blockIdx.x == 0 && threadIdx.x == 0) activation.scales(pair) = scale;
  });
  if (!has_job) await_previous();
}

// `combine`, then the next block's `norm`.
template <class C, int THREADS>
__global__ void __launch_bounds__(THREADS)
    combine_and_norm(C c, View<float> weight, View<half> out, View<float> exact, float epsilon) {
  HeldRow<C::width, THREADS> weights, row;
  let_next_start();
  weights.load(weight.data);
  await_previous();
  row.each([&](Four& v, int column, int) { v = c.run(blockIdx.x, column); });
  row.normalize(weights, epsilon);
  row.store(out, exact, blockIdx.x);
}
