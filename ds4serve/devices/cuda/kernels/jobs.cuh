// What the look-up of a layer's experts leaves for the kernels that fetch and compute them.
// A pair is one row's choice of one expert, numbered row * used + rank.
#pragma once
#include "views.cuh"

// Some pairs of one expert: entries first to first + count - 1 of `Batch::pairs`.
struct __align__(16) Job {
  const byte* slot;
  int first, count;
};

// The hits of a layer, or its misses.
struct Batch {
  View<int> sizes;  // the number of jobs, of pairs, and of the SMs that a fetch holds meanwhile
  View<Job> jobs;
  View<int> pairs;
};

struct __align__(16) Fetch {
  byte* slot;
  long long expert;
};

// A layer's likeliest miss; see `prefetch.cuh`.
struct Guess {
  int expert;   // or -1
  int arrived;  // the bytes at the start of the spare buffer that hold it
  int stop;     // the layer's look-up sets it, and its fetch clears it
};
