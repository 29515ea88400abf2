// Radix selection by a block of 1,024 threads. The sums are integers, so their order doesn't matter.
#pragma once
#include "reduce.cuh"

struct Cut {
  unsigned key, above;  // `above` is the weight of the items with a larger key
};

// The largest key at which the items' weight, summed from the top, reaches target(total weight).
// each(add) calls add(key, weight) for the thread's share of the items.
template <class Each, class Target>
DEVICE Cut find_cut(Each each, Target target) {
  __shared__ unsigned bins[2048];
  __shared__ Cut found;
  Cut cut = {0, 0};
  unsigned wanted = 0;
#pragma unroll 1
  for (int pass = 0; pass < 3; pass++) {  // 11, 11 and 10 bits
    int shift = pass == 0 ? 21 : pass == 1 ? 10 : 0;
    unsigned known = pass == 0 ? 0 : pass == 1 ? 0xffe00000 : 0xfffffc00;
    int high = 2047 - 2 * threadIdx.x;
    bins[high] = bins[high - 1] = 0;
    __syncthreads();
    each([&](unsigned key, unsigned weight) {
      if ((key & known) == cut.key && weight) atomicAdd(&bins[(key & ~known) >> shift], weight);
    });
    __syncthreads();
    unsigned first = bins[high], second = bins[high - 1], total, above = cut.above + sum_before(first + second, total);
    if (pass == 0) wanted = min(max(target(total), 1u), total);
    if (above < wanted && wanted <= above + first)
      found = {cut.key | high << shift, above};
    else if (above < wanted && wanted <= above + first + second)
      found = {cut.key | high - 1 << shift, above + first};
    __syncthreads();
    cut = found;
  }
  return cut;
}
