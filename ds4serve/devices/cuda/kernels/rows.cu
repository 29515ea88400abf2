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

template <int BYTES>
DEVICE void copy_row(byte* target, const byte* source) {
  for (int i = threadIdx.x; i < BYTES / 16; i += blockDim.x) ((uint4*)target)[i] = ((const uint4*)source)[i];
}

// A ring keeps a sequence's last LENGTH rows, each at its position modulo LENGTH.
template <int LENGTH, int BYTES>
__global__ void remember(View<byte> x, View<byte> rings, Rows rows) {
  begin();
  int row = blockIdx.x, position = rows.positions(row), later = row + LENGTH;
  bool replaced =
      later < gridDim.x && rows.slots(later) == rows.slots(row) && rows.positions(later) == position + LENGTH;
  if (position >= 0 && !replaced) copy_row<BYTES>(rings[rows.slots(row)] + position % LENGTH * BYTES, x[row]);
}

// Before `remember`: block (save, age) copies one row of a snapshot, from this step or from the sequence's old ring.
template <int LENGTH, int BYTES>
__global__ void snapshot(View<byte> x, View<byte> rings, View<int> saves, Rows rows) {
  begin();
  int row = saves[blockIdx.x][0], age = blockIdx.y;
  int position = row < 0 ? -1 : rows.positions(row) - age, at = position % LENGTH * BYTES;
  if (position < 0) return;
  const byte* source = position >= rows.firsts(row) ? x[row - age] : rings[rows.slots(row)] + at;
  copy_row<BYTES>(rings[saves[blockIdx.x][1]] + at, source);
}
