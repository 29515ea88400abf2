// Hyper-connections. A chunk is 128 columns of all four streams; its 32 sums are the mixer's, and the squares last.
#include "dots.cuh"
#include "norm.cuh"

constexpr int SQUARES = 31;

// Writes the last block's output back into the streams, and starts the mixer's matmul.
template <int WIDTH, int OUTPUTS, int ROWS>
__global__ void __launch_bounds__(256, 2) hyper_write(View<float> streams, View<float> block, View<float> mix,
                                                      View<float> weights, View<float> sums, int rows) {
  int column = 128 * blockIdx.x + 4 * lane();
  bool inside = WIDTH % 128 == 0 || column < WIDTH;
  let_next_start();
  ChunkDots<divide_up(OUTPUTS, 8), ROWS> dots(0, OUTPUTS, [&](int output, int stream) {
    return inside ? four_once(weights[output] + stream * WIDTH + column) : Four{};
  });
  await_previous();
  auto sums_of = [&](int row) { return sums[row] + 32 * blockIdx.x; };
  auto load = [&](int row, Four(&x)[4]) {
    // The warp waits for these loads at once, so it asks L2 for those of its next turn.
    if (int later = __shfl_sync(ALL_LANES, row, 0) + 8 * gridDim.y; ROWS > 1 && later < rows) {
      int first = 128 * blockIdx.x, bytes = 4 * min(128, WIDTH - first);
#pragma unroll
      for (int j = 0; j < 4; j++) prefetch(streams[later] + j * WIDTH + first, bytes);
      if (block) prefetch(block[later] + first, bytes);
    }
    Four old[4];
#pragma unroll
    for (int j = 0; j < 4; j++) x[j] = old[j] = inside ? four(streams[row] + j * WIDTH + column) : Four{};
    if (block && inside) {
      Four y = four(block[row] + column), post = four(mix[row]), c[4];
#pragma unroll
      for (int i = 0; i < 4; i++) c[i] = four(mix[row] + 4 + 4 * i);
#pragma unroll
      for (int j = 0; j < 4; j++) {
#pragma unroll
        for (int k = 0; k < 4; k++) {
          x[j][k] = post[j] * y[k];
#pragma unroll
          for (int i = 0; i < 4; i++) x[j][k] = fmaf(c[i][j], old[i][k], x[j][k]);
        }
        four(streams[row] + j * WIDTH + column) = x[j];
      }
    }
    float squares = across_lanes(x[0].squares() + x[1].squares() + x[2].squares() + x[3].squares(), Sum{});
    if (lane() == 0) sums_of(row)[SQUARES] = squares;
  };
  dots.run(rows, load, sums_of);
}

// Lane 4i + j of each 16 holds C_ij. The rounds only scale rows and columns, so every lane runs them on those eight
// factors, with no shuffle in the chain.
DEVICE float sinkhorn(float c, int rounds, float epsilon) {
  c = expf(c - across_lanes<4>(c, Max{}));
  c = c / across_lanes<4>(c, Sum{}) + epsilon;
  float all[4][4], rows[4] = {1, 1, 1, 1}, columns[4] = {1, 1, 1, 1};
  float floors[2][4] = {{epsilon, epsilon, epsilon, epsilon},
                        {epsilon, epsilon, epsilon, epsilon}};  // epsilon / factor
#pragma unroll
  for (int k = 0; k < 16; k++) all[k / 4][k % 4] = __shfl_sync(ALL_LANES, c, k);
  auto normalize = [&](float (&own)[4], const float (&other)[4], bool by_row) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float sum = floors[by_row][i];
#pragma unroll
      for (int j = 0; j < 4; j++) sum = fmaf(by_row ? all[i][j] : all[j][i], other[j], sum);
      own[i] = quick_inverse(sum), floors[by_row][i] = epsilon * sum;
    }
  };
  normalize(columns, rows, false);
#pragma unroll 2
  for (int round = 1; round < rounds; round++) normalize(rows, columns, true), normalize(columns, rows, false);
  auto pick = [](const float (&v)[4], int i) { return i & 2 ? (i & 1 ? v[3] : v[2]) : (i & 1 ? v[1] : v[0]); };
  return c * pick(rows, lane() / 4) * pick(columns, lane());
}

// Block (row, 0) makes the next block's input. Block (row, 1) runs Sinkhorn's long chain beside it, in one warp.
template <int WIDTH, int OUTPUTS, int THREADS>
__global__ void __launch_bounds__(THREADS)
    hyper_read(View<float> streams, View<float> sums, View<float> base, View<float> scale, int rounds,
               float mixer_epsilon, View<float> weight, float epsilon, View<float> mix, View<half> out,
               View<float> exact) {
  int row = blockIdx.x, output = lane() < OUTPUTS ? lane() : 0;
  HeldRow<WIDTH, THREADS> weights, x[4], mixed;
  let_next_start();
  if (blockIdx.y == 0) weights.load(weight.data);
  float own_base = base.data[output], own_scale = scale.data[min(output / 4, 2)];
  await_previous();
  constexpr int CHUNKS = divide_up(WIDTH, 128);
  __shared__ __align__(16) float own_sums[32 * CHUNKS];  // one warp has too few registers to load them all at once
  for (int at = 4 * threadIdx.x; at < 32 * CHUNKS; at += 4 * THREADS) copy_async(own_sums + at, sums[row] + at);
  commit_copies();
  if (blockIdx.y == 0)
#pragma unroll
    for (int i = 0; i < 4; i++) x[i].load(streams[row] + i * WIDTH);
  await_copies<0>();
  __syncthreads();
  if (blockIdx.y == 1 && warp() > 0) return;

  __shared__ Four pre;
  if (warp() == 0) {
    float sum = add_chunks<CHUNKS, 32>(own_sums + (lane() == SQUARES ? SQUARES : output));
    float m = sum * inverse_rms(__shfl_sync(ALL_LANES, sum, SQUARES), 4 * WIDTH, epsilon) * own_scale + own_base;
    if (blockIdx.y == 1) {
      if (lane() / 4 == 1) mix[row][lane() - 4] = 2 * sigmoid(m);
      float c = sinkhorn(__shfl_sync(ALL_LANES, m, 8 + lane() % 16), rounds, mixer_epsilon);
      if (lane() < 16) mix[row][4 + lane()] = c;
      return;
    }
    if (lane() < 4) pre[lane()] = sigmoid(m) + mixer_epsilon;
  }
  __syncthreads();
  mixed.each([&](Four& v, int, int part) {
#pragma unroll
    for (int k = 0; k < 16; k++) v[k % 4] = fmaf(pre[k / 4], x[k / 4].parts[part][k % 4], v[k % 4]);
  });
  mixed.normalize(weights, epsilon);
  mixed.store(out, exact, row);
}
