// How Hopper's tensor cores want fp16 matrices in shared memory: as panels of 64 columns, each [line][128 bytes], with
// the pieces of 16 bytes in a line swizzled. See `start_mmas`.
#pragma once
#include "views.cuh"

constexpr int PANEL = 64 * 128;  // the bytes of one with 64 lines

// Dynamic shared memory after its first `taken` bytes, as aligned as a panel must be.
DEVICE unsigned panels_start(int taken = 0) { return shared_address(dynamic_shared()) + taken + 1023 & ~1023; }

// Bytes from the first panel to a number.
DEVICE unsigned in_panels(int line, int column) {
  return column / 64 * PANEL + line * 128 + (2 * column % 128 ^ line % 8 * 16);
}

// Weights for `start_mmas`. Mmas that read the target of a load run one at a time, so weights that need no unpacking
// (LOADED) are multiplied by 1.
template <bool LOADED>
DEVICE uint4 for_wgmma(uint4 pairs) {
  auto ready = [](unsigned& pair) { hold(pair = LOADED ? pair_multiply(pair, 0x3c003c00) : pair); };
  ready(pairs.x), ready(pairs.y), ready(pairs.z), ready(pairs.w);
  return pairs;
}
