#include "tiles.h"

#include "types.h"
#include "unpack.h"

namespace {

constexpr int VECTORS = PANEL / LANES;

// The processor's own prefetcher doesn't keep memory busy. Of 512 bytes to 16 KiB, this distance read fastest on Zen 3.
template <int BYTES>
void prefetch_after(const byte* at) {
  constexpr int DISTANCE = 2048;
  UNROLLED for (int line = 0; line < BYTES; line += 64) __builtin_prefetch(at + DISTANCE + line);
}

template <int TOKENS>
void store_tile(const Floats (&totals)[TOKENS][VECTORS], float* out) {
  UNROLLED for (int t = 0; t < TOKENS; t++) {
    UNROLLED for (int v = 0; v < VECTORS; v++) store(out + t * STRIP + v * LANES, totals[t][v]);
  }
}

// A panel times TOKENS inputs. Each group's sum is exact, and the groups are added in order.
template <int TYPE, int TOKENS>
  requires(!is_float(TYPE))
[[gnu::flatten, gnu::noinline]] void tile(const byte* panel, Int columns, const OperandRow* inputs,
                                          const Codebook& codebook, float* out) {
  using Block = blocks::Block<TYPE>;
  using Group = Unpacked<TYPE>;
  constexpr int GROUPS = Block::numbers / GROUP, GROUP_BYTES = Block::bytes * PANEL / GROUPS;
  constexpr int PAIRS = GROUP / 2 / Group::HALVES;
  Floats totals[TOKENS][VECTORS] = {};
  for (size_t g = 0; g < size_t(columns) / GROUP; g++) {
    prefetch_after<GROUP_BYTES>(panel + g * GROUP_BYTES);
    const Group group(panel + g / GROUPS * Block::bytes * PANEL, g % GROUPS, codebook);
    UNROLLED for (int half = 0; half < Group::HALVES; half++) {
      Ints sums[TOKENS][VECTORS] = {};
#pragma GCC unroll TILE_UNROLLING
      for (int j = half * PAIRS; j < (half + 1) * PAIRS; j++) {
        Ints weights[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) weights[v] = group.pair(j, v * LANES);
        UNROLLED for (int t = 0; t < TOKENS; t++) {
          Ints x = splat(inputs[t].groups[g].pairs[j]);
          UNROLLED for (int v = 0; v < VECTORS; v++) sums[t][v] = add_pair_products(sums[t][v], weights[v], x);
        }
      }
      UNROLLED for (int v = 0; v < VECTORS; v++) {
        Floats scale = group.scale(half, v * LANES);
        UNROLLED for (int t = 0; t < TOKENS; t++) {
          const OperandGroup& x = inputs[t].groups[g];
          totals[t][v] = multiply_add(to_floats(sums[t][v]), scale * x.scale, totals[t][v]);
          if constexpr (Group::OFFSETS) {
            float sum = Group::HALVES == 2 ? x.sums[half] : x.sum;
            totals[t][v] = multiply_add(-group.offset(half, v * LANES), splat(sum), totals[t][v]);
          }
        }
      }
    }
  }
  store_tile(totals, out);
}

template <int TYPE>
Floats load_floats(const byte* at) {
  if (TYPE == blocks::F16) return load_halves(at);
  if (TYPE == blocks::BF16) return Floats(load_shorts(at) << 16);
  return load(reinterpret_cast<const float*>(at));
}

// The same for float weights, whose products are added one by one.
template <int TYPE, int TOKENS>
  requires(is_float(TYPE))
[[gnu::flatten, gnu::noinline]] void tile(const byte* panel, Int columns, const OperandRow* inputs, const Codebook&,
                                          float* out) {
  constexpr int SIZE = TYPE == blocks::F32 ? 4 : 2, STEP = 2;
  Floats totals[TOKENS][VECTORS] = {};
  for (Int start = 0; start < columns; start += STEP) {
    prefetch_after<STEP * PANEL * SIZE>(panel + start * PANEL * SIZE);
    UNROLLED for (int step = 0; step < STEP; step++) {
      Int column = start + step;
      Floats weights[VECTORS];
      UNROLLED for (int v = 0; v < VECTORS; v++) {
        weights[v] = load_floats<TYPE>(panel + (column * PANEL + v * LANES) * SIZE);
      }
      UNROLLED for (int t = 0; t < TOKENS; t++) {
        Floats x = splat(inputs[t].floats[column]);
        UNROLLED for (int v = 0; v < VECTORS; v++) totals[t][v] = multiply_add(weights[v], x, totals[t][v]);
      }
    }
  }
  store_tile(totals, out);
}

// Whole tiles of TOKENS, then a smaller one for the rest.
template <int TYPE, int TOKENS = TILE_TOKENS>
void multiply_panel(const byte* panel, Int columns, const OperandRow* inputs, Int count, const Codebook& codebook,
                    float* out) {
  for (; count >= TOKENS; count -= TOKENS, inputs += TOKENS, out += TOKENS * STRIP) {
    tile<TYPE, TOKENS>(panel, columns, inputs, codebook, out);
  }
  if constexpr (TOKENS > 1) multiply_panel<TYPE, TOKENS - 1>(panel, columns, inputs, count, codebook, out);
}

}  // namespace

void multiply(const Strip& strip, const OperandRow* inputs, Int count, const Codebook& codebook, Products& out) {
  const Stored& stored = strip.stored;
  with_type(stored.type, [&]<int TYPE>() {
    for (Int row = 0; row < strip.rows; row += PANEL) {
      multiply_panel<TYPE>(strip.panels + row * stored.row_bytes, stored.columns, inputs, count, codebook,
                           out[0] + row);
    }
  });
}
