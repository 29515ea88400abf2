// What every op runs on.
#pragma once

#include "codebook.h"
#include "pool.h"
#include "scratch.h"

struct Machine {
  Pool pool;
  Scratch shared;  // taken by an op for all its tasks
  Codebook codebook;
};
