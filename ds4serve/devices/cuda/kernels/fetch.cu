// Reads weights from the pinned file. Whole rows cross the link into shared memory in long, aligned reads, and are
// packed or dequantized from there.
#include "formats.cuh"
#include "jobs.cuh"

constexpr int PIECE_BYTES = 24 * 1024;

template <int TYPE, int COLUMNS>
constexpr __host__ __device__ int row_bytes() {
  if constexpr (TYPE == F32) return 4 * COLUMNS;
  else if constexpr (TYPE == F16 || TYPE == BF16) return 2 * COLUMNS;
  else return COLUMNS / Block<TYPE>::numbers * Block<TYPE>::bytes;
}

// Returns where the bytes now lie. Shared memory needs room for 256 more.
DEVICE const byte* stage(const byte* source, int bytes) {
  int lead = (unsigned long long)source % 128;
  __syncthreads();
  for (int at = 16 * threadIdx.x; at < lead + bytes; at += 16 * blockDim.x)
    copy_async(dynamic_shared() + at, source - lead + at);
  commit_copies();
  await_copies<0>();
  __syncthreads();
  return dynamic_shared() + lead;
}

// A tensor, cut into pieces of 2 to 16 rows.
template <int TYPE, int ROWS, int COLUMNS>
struct Tensor {
  using S = Step<TYPE, COLUMNS>;
  static constexpr int stride = row_bytes<TYPE, COLUMNS>(), fitting = PIECE_BYTES / stride;
  static constexpr int piece_rows = fitting >= 16 ? 16 : fitting >= 8 ? 8 : fitting >= 4 ? 4 : 2;
  static constexpr int pieces = divide_up(ROWS, 16) * 16 / piece_rows;
  static constexpr long long file_bytes = (long long)ROWS * stride;
  static constexpr long long packed_bytes = (long long)divide_up(ROWS, 16) * S::tile_bytes;

  static DEVICE void pack(const byte* source, byte* target, int piece) {
    int first = piece * piece_rows, present = min(ROWS - first, piece_rows);
    const byte* rows = stage(source + (long long)min(first, ROWS - 1) * stride, max(present, 0) * stride);
    for (int i = threadIdx.x; i < S::count * 2 * piece_rows; i += blockDim.x) {
      int t = i % 4, row = i / 4 % (piece_rows / 2) * 2, step = i / (2 * piece_rows), group = 4 * step + t;
      S packed = {};
#pragma unroll
      for (int r = 0; r < 2; r++)
        if (row + r < present && 32 * group < COLUMNS) S::F::pack(rows + (row + r) * stride, group, packed.rows[r]);
      packed.store(target + (long long)(first / 16) * S::tile_bytes, step, (first % 16 + row) / 2 * 4 + t);
    }
  }
};

template <int TYPE, int ROWS, int COLUMNS>
__global__ void __launch_bounds__(512) pack_matrix(View<byte> source, View<byte> target) {
  using T = Tensor<TYPE, ROWS, COLUMNS>;
  await_previous();
  for (int piece = blockIdx.x; piece < T::pieces; piece += gridDim.x) T::pack(source.data, target.data, piece);
}

// A slot holds gate, up and down. The next kernel isn't let start early, since its blocks would fill the GPU and idle.
template <int GATE, int UP, int DOWN, int WIDTH, int EXPERT_WIDTH>
__global__ void __launch_bounds__(512, 2)
    fetch_experts(View<int> count, View<Fetch> fetches, View<byte> gate, View<byte> up, View<byte> down) {
  using G = Tensor<GATE, EXPERT_WIDTH, WIDTH>;
  using U = Tensor<UP, EXPERT_WIDTH, WIDTH>;
  using D = Tensor<DOWN, WIDTH, EXPERT_WIDTH>;
  constexpr int pieces = G::pieces + U::pieces + D::pieces;
  await_previous();
  for (int item = blockIdx.x, items = count(0) * pieces; item < items; item += gridDim.x) {
    auto [slot, expert] = fetches(item / pieces);
    int piece = item % pieces;
    if (piece < G::pieces) G::pack(gate.data + expert * G::file_bytes, slot, piece);
    else if ((piece -= G::pieces) < U::pieces) U::pack(up.data + expert * U::file_bytes, slot + G::packed_bytes, piece);
    else D::pack(down.data + expert * D::file_bytes, slot + G::packed_bytes + U::packed_bytes, piece - U::pieces);
  }
}

// A block for each row.
template <int TYPE, int WIDTH, int COPIES>
__global__ void __launch_bounds__(256)
    embed(View<byte> table, View<byte> codebook, View<int> tokens, View<float> out, float scale) {
  constexpr int bytes = row_bytes<TYPE, WIDTH>();
  begin();
  const byte* row = stage(table.data + (long long)tokens(blockIdx.x) * bytes, bytes);
  for (int group = threadIdx.x; group < WIDTH / 32; group += blockDim.x) {
    float v[32];
    dequantize<TYPE>(row, group, codebook.data, v);
    for (int copy = 0; copy < COPIES; copy++)
#pragma unroll
      for (int i = 0; i < 32; i += 4)
        four(out[blockIdx.x] + copy * WIDTH + 32 * group + i) = {
            scale * v[i], scale * v[i + 1], scale * v[i + 2], scale * v[i + 3]};
  }
}
