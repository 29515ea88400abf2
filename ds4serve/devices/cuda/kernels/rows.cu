// Small kernels that take a block for each row.
#include "norm.cuh"

template <int WIDTH, int THREADS>
__global__ void __launch_bounds__(THREADS)
    norm(View<float> x, View<float> weight, float epsilon, View<half> out, View<float> exact) {
  HeldRow<WIDTH, THREADS> weights, row;
  let_next_start();
  weights.load(weight.data);
  await_previous();
  row.load(x[blockIdx.x]);
  row.normalize(weights, epsilon);
  row.store(out, exact, blockIdx.x);
}

template <int WORDS>
__global__ void gather(View<unsigned> x, View<int> picks, View<unsigned> out) {
  begin();
  for (int i = threadIdx.x; i < WORDS; i += blockDim.x) out[blockIdx.x][i] = x[picks(blockIdx.x)][i];
}

// A ring keeps a sequence's last LENGTH rows, each at its position modulo LENGTH. Block (2 KiB of columns, entry) first
// gives the saves that entry, from this step or from the old ring, and then brings the rings up to date.
template <int LENGTH, int BYTES>
__global__ void __launch_bounds__(256)
    remember(View<byte> x, View<byte> rings, View<int> saves, Rows rows, int count, int save_count) {
  int entry = blockIdx.y, column = 2048 * blockIdx.x + 16 * lane();
  uint4 held[4];
  auto load = [&](const byte* source) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (column + 512 * i < BYTES) held[i] = *(const uint4*)(source + column + 512 * i);
  };
  auto store = [&](int slot) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (column + 512 * i < BYTES) *(uint4*)(rings[slot] + entry * BYTES + column + 512 * i) = held[i];
  };
  auto is_kept = [&](int row) {
    int position = row < count ? rows.positions(row) : -1, later = row + LENGTH;
    if (position < 0 || position % LENGTH != entry) return false;
    return later >= count || rows.slots(later) != rows.slots(row) || rows.positions(later) != position + LENGTH;
  };
  let_next_start();
  unsigned kept = __ballot_sync(ALL_LANES, is_kept(8 * lane() + warp()));
  for (int save = warp(); save < save_count; save += 8) {
    int row = saves[save][0], slot = saves[save][1], position = row < 0 ? -1 : rows.positions(row);
    if (position < entry) continue;
    int age = (position - entry) % LENGTH;
    bool is_new = position - age >= rows.firsts(row);
    if (!is_new) load(rings[rows.slots(row)] + entry * BYTES);
    await_previous();
    if (is_new) load(x[row - age]);
    store(slot);
  }
  await_previous();
  __syncthreads();
  for (int first = warp(); first < count; kept = __ballot_sync(ALL_LANES, is_kept((first += 256) + 8 * lane())))
    for (; kept; kept &= kept - 1) {
      int row = first + 8 * (__ffs(kept) - 1);
      load(x[row]), store(rows.slots(row));
    }
}
