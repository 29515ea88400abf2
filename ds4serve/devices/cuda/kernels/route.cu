// The router.
#include "choose.cuh"

// Block (chunk, rows, 8 * PER_WARP outputs). The shared expert's gate, if there is one, is the output after the
// experts'.
template <int WIDTH, int EXPERTS, int OUTPUTS, int PER_WARP, int ROWS>
__global__ void __launch_bounds__(256, PER_WARP < 8 ? 2 : 1)
    route_dots(View<float> x, View<float> weights, View<float> shared_gate, View<float> sums, int rows) {
  auto column = [](int i) { return 512 * blockIdx.x + 128 * i + 4 * lane(); };
  auto inside = [&](int i) { return WIDTH % 512 == 0 || column(i) < WIDTH; };
  let_next_start();
  ChunkDots<PER_WARP, ROWS> dots(8 * PER_WARP * blockIdx.z, OUTPUTS, [&](int output, int i) {
    float* row = OUTPUTS == EXPERTS || output < EXPERTS ? weights[output] : shared_gate.data;
    return inside(i) ? four_once(row + column(i)) : Four{};
  });
  await_previous();
  auto load = [&](int row, Four(&held)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) held[i] = inside(i) ? four(x[row] + column(i)) : Four{};
  };
  dots.run(rows, load, [&](int row) { return sums[row] + OUTPUTS * blockIdx.x; });
}

template <class C>
__global__ void route_choose(C c) {
  let_next_start();
  auto early = c.load_early(blockIdx.x);
  await_previous();
  c.run(blockIdx.x, early);
}
