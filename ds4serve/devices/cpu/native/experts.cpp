// The experts of one layer. Tokens are grouped by expert, so each is read once. A miss is read strip by strip, by the
// very task that multiplies with that strip: into its slot if it is kept, else into the thread's scratch.
#include <algorithm>
#include <numeric>

#include "board.h"
#include "calls.h"
#include "tiles.h"
#include "vectors.h"

namespace {

enum Part { GATE, UP, DOWN };

// An expert and the rows that chose it.
struct Job {
  Weights parts[3];  // without panels if the expert isn't kept
  bool in_memory;
  float limit;
  Int count;
  int32_t* rows = nullptr;
  View hidden = {}, results = {};  // one row for each of `rows`

  Strip strip(Part part, Int first, Scratch& scratch) const {
    const auto& [stored, kept] = parts[part];
    Int size = std::min<Int>(STRIP, stored.rows - first);
    byte* panels = kept ? kept + first * stored.row_bytes : scratch.take<byte>(STRIP * stored.row_bytes);
    if (!in_memory) read_panels(stored, first, size, panels, scratch);
    return {stored, panels, size};
  }

  void make_room(Scratch& shared) {
    Int inner = parts[GATE].stored.rows, width = parts[DOWN].stored.rows;
    rows = shared.take<int32_t>(count);
    hidden = {shared.take<byte>(count * operand_stride(inner)), count, inner, operand_stride(inner)};
    results = {shared.take<byte>(count * width * sizeof(float)), count, width, width * 4};
  }
};

Job routed_job(const ExpertLayer& layer, Int expert, Placement placement, float limit, Int count) {
  Job job{{}, placement.hit, limit, count};
  byte* panels = placement.slot < 0 ? nullptr : layer.slots.row<byte>(placement.slot);
  for (Part part : {GATE, UP, DOWN}) {
    Stored stored = layer.parts[part];
    stored.offset += expert * stored.rows * stored.row_bytes;
    job.parts[part] = {stored, panels};
    if (panels) panels += panel_bytes(stored);
  }
  return job;
}

void swiglu(const float* gates, const float* ups, Int count, float limit, float* out) {
  for (Int i = 0; i < count; i += LANES) {
    Floats gate = load(gates + i), up = load(ups + i);
    gate = gate > limit ? splat(limit) : gate;
    up = up > limit ? splat(limit) : up < -limit ? splat(-limit) : up;
    store(out + i, gate / (1.0f + exponential(-gate)) * up);
  }
}

void gate_and_up(const Job& job, Int first, const View& x, const Codebook& codebook, Scratch& scratch) {
  Strip gate = job.strip(GATE, first, scratch), up = job.strip(UP, first, scratch);
  for (Int start = 0; start < job.count; start += BATCH) {
    Int tokens = std::min<Int>(BATCH, job.count - start);
    OperandRow inputs[BATCH];
    for (Int t = 0; t < tokens; t++) inputs[t] = OperandRow(x, job.rows[start + t]);
    alignas(64) Products gates, ups;
    multiply(gate, inputs, tokens, codebook, gates);
    multiply(up, inputs, tokens, codebook, ups);
    for (Int t = 0; t < tokens; t++) {
      OperandRow hidden(job.hidden, start + t, first);
      swiglu(gates[t], ups[t], gate.rows, job.limit, hidden.floats);
      hidden.quantize(gate.rows);
    }
  }
}

void down(const Job& job, Int first, const Codebook& codebook, Scratch& scratch) {
  Strip strip = job.strip(DOWN, first, scratch);
  for (Int start = 0; start < job.count; start += BATCH) {
    Int tokens = std::min<Int>(BATCH, job.count - start);
    OperandRow inputs[BATCH];
    for (Int t = 0; t < tokens; t++) inputs[t] = OperandRow(job.hidden, start + t);
    alignas(64) Products products;
    multiply(strip, inputs, tokens, codebook, products);
    for (Int t = 0; t < tokens; t++) std::copy_n(products[t], strip.rows, job.results.row(start + t) + first);
  }
}

// Calls task(job, first row, scratch) for each strip of one part of all jobs.
template <class Task>
void for_each_strip(Machine& machine, const Job* jobs, Int count, Part part, Task task) {
  Int* ends = machine.shared.take<Int>(count);
  Int strips = 0;
  for (Int i = 0; i < count; i++) ends[i] = strips += divide_up(jobs[i].parts[part].stored.rows, STRIP);
  machine.pool.for_each(strips, [&](Int index, Scratch& scratch) {
    Int i = std::upper_bound(ends, ends + count, index) - ends;
    task(jobs[i], (index - (i ? ends[i - 1] : 0)) * STRIP, scratch);
  });
}

}  // namespace

void Experts::run(Machine& machine) const {
  Int experts = board.uses.columns, used = routing.experts.columns;
  auto for_each_choice = [&](auto visit) {
    for (Int row = 0; row < x.rows; row++) {
      for (Int i = 0; i < used; i++) {
        if (Int expert = routing.experts.row<int32_t>(row)[i]; expert >= 0) visit(row, i, expert);
      }
    }
  };
  Int* counts = machine.shared.take<Int>(experts);
  std::fill_n(counts, experts, 0);
  for_each_choice([&](Int, Int, Int expert) { counts[expert]++; });
  for (Int e = 0; e < experts; e++) board.uses.row<int32_t>(layer.index)[e] += counts[e];

  Job *jobs = machine.shared.take<Job>(experts + 1), **job_of = machine.shared.take<Job*>(experts);
  Int count = 0;
  for (Int e = 0; e < experts; e++) {
    if (!counts[e]) continue;
    job_of[e] = &(jobs[count++] = routed_job(layer, e, Placer(board, layer).place(e), limit, counts[e]));
    job_of[e]->make_room(machine.shared);
  }
  const float** results = machine.shared.take<const float*>(x.rows * used);
  std::fill_n(results, x.rows * used, nullptr);
  for_each_choice([&](Int row, Int i, Int expert) {
    Job& job = *job_of[expert];
    Int place = job.count - counts[expert]--;
    job.rows[place] = row;
    results[row * used + i] = job.results.row(place);
  });
  if (has_shared) {
    Job& job = jobs[count++] = {{shared[GATE], shared[UP], shared[DOWN]}, true, float(shared_limit), x.rows};
    job.make_room(machine.shared);
    std::iota(job.rows, job.rows + x.rows, 0);
  }

  for_each_strip(machine, jobs, count, GATE, [&](const Job& job, Int first, Scratch& scratch) {
    gate_and_up(job, first, x, machine.codebook, scratch);
  });
  for_each_strip(machine, jobs, count, DOWN,
                 [&](const Job& job, Int first, Scratch& scratch) { down(job, first, machine.codebook, scratch); });
  machine.pool.for_each(x.rows, [&](Int row, Scratch& scratch) {
    float* sum = scratch.take<float>(out.columns);
    std::fill_n(sum, out.columns, 0);
    for (Int i = 0; i < used; i++) {
      const float* result = results[row * used + i];
      if (result) accumulate(result, out.columns, routing.weights.row(row)[i], true, sum);
    }
    if (has_shared) accumulate(jobs[count - 1].results.row(row), out.columns, 1, true, sum);
    accumulate(sum, out.columns, scale, add, out.row(row));
  });
}
