// The experts of one layer. Tokens are grouped by expert, so each is read once. A miss becomes panels strip by strip,
// in the very task that multiplies with that strip: in its slot if it is kept, else in the thread's scratch. The task
// copies the strip from the page cache if it is there. Otherwise the readers stage the expert while others compute.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>
#include <span>

#include "calls.h"
#include "tiles.h"
#include "vectors.h"

namespace {

enum Part { GATE, UP, DOWN };
enum class Origin { memory, page_cache, disk };

// With so many choices for each expert, a step needs most of the next layer too.
constexpr Int CHOICES_TO_READ_AHEAD = 4;
constexpr size_t JOBS_BETWEEN_ARRIVALS = 8;

ExpertExtents extents_of(const ExpertLayer& layer, Int expert) {
  auto whole = [&](Part part) { return layer.part(part, expert).extent(0, layer.parts[part].rows); };
  return {whole(GATE), whole(UP), whole(DOWN)};
}

Origin origin_of_miss(const ExpertExtents& extents) {
  auto cached = [](const Extent& extent) { return extent.source.direct < 0 && Reader::is_cached(extent); };
  return std::ranges::all_of(extents, cached) ? Origin::page_cache : Origin::disk;
}

// An expert and the rows that chose it.
struct Job {
  Weights parts[3] = {};  // without panels if the expert isn't kept
  Origin origin = Origin::memory;
  float limit = 0;
  const BiasedSwiglu* biased = nullptr;
  Int count = 0, expert = -1;
  std::array<const byte*, 3> staged = {};
  int32_t* rows = nullptr;
  View hidden = {}, results = {};  // one row for each of `rows`
  std::atomic<bool> failed = false;
  std::string failure = {};

  Strip strip(Part part, Int first, Reader& reader, Scratch& scratch) const {
    const auto& [stored, kept] = parts[part];
    Int size = std::min<Int>(STRIP, stored.rows - first);
    byte* panels = kept ? kept + first * stored.row_bytes : scratch.take<byte>(STRIP * stored.row_bytes);
    if (origin == Origin::page_cache) read_panels(reader, stored, first, size, panels, scratch);
    if (origin == Origin::disk) pack_panels(stored, staged[part] + first * stored.row_bytes, size, panels, scratch);
    return {stored, panels, size};
  }

  void fail(const std::string& cause) {
    if (!failed.exchange(true)) failure = cause;
  }

  void make_room(Scratch& shared) {
    Int inner = parts[GATE].stored.rows, width = parts[DOWN].stored.rows;
    rows = shared.take<int32_t>(count);
    hidden = {shared.take<byte>(count * operand_stride(inner)), count, inner, operand_stride(inner)};
    results = {shared.take<byte>(count * width * sizeof(float)), count, width, width * 4};
  }
};

using Jobs = std::deque<Job>;  // a job never moves

Job& add_routed(Jobs& jobs, const ExpertLayer& layer, Int expert, Placement placement, float limit, Int count) {
  Job& job = jobs.emplace_back();
  job.origin = placement.hit ? Origin::memory : origin_of_miss(extents_of(layer, expert));
  job.limit = limit;
  job.count = count;
  job.expert = expert;
  byte* panels = placement.slot < 0 ? nullptr : layer.slots.row<byte>(placement.slot);
  for (Part part : {GATE, UP, DOWN}) {
    job.parts[part] = {layer.part(part, expert), panels};
    if (panels) panels += panel_bytes(layer.parts[part]);
  }
  return job;
}

// The gate or up of a shared expert, which has them in two tensors or in one.
Weights half_of(const Matrix& matrix, Int which) {
  Weights half = matrix.parts[which % matrix.count];
  half.stored.rows = matrix.rows / 2;
  if (matrix.count == 1) half.panels += which * panel_bytes(half.stored);
  return half;
}

// Of `count` hidden numbers from `first` on.
template <bool BIASED>
void swiglu(const Job& job, const float* gates, const float* ups, Int first, Int count, float* out) {
  float limit = job.limit;
  for (Int i = 0; i < count; i += LANES) {
    Floats gate = load(gates + i), up = load(ups + i);
    if (BIASED) {
      gate += load(job.biased->gate.row(job.expert) + first + i);
      up += load(job.biased->up.row(job.expert) + first + i);
    }
    gate = gate > limit ? splat(limit) : gate;
    up = up > limit ? splat(limit) : up < -limit ? splat(-limit) : up;
    Floats sharpened = BIASED ? gate * float(job.biased->sharpness) : gate;
    store(out + i, gate / (1.0f + exponential(-sharpened)) * (BIASED ? up + 1.0f : up));
  }
}

void gate_and_up(const Job& job, Int first, const View& x, Executor& executor, Scratch& scratch) {
  Strip gate = job.strip(GATE, first, executor.reader, scratch), up = job.strip(UP, first, executor.reader, scratch);
  for (Int start = 0; start < job.count; start += BATCH) {
    Int tokens = std::min<Int>(BATCH, job.count - start);
    OperandRow inputs[BATCH];
    for (Int t = 0; t < tokens; t++) inputs[t] = OperandRow(x, job.rows[start + t]);
    alignas(64) Products gates, ups;
    multiply(gate, inputs, tokens, executor.codebook.data(), gates);
    multiply(up, inputs, tokens, executor.codebook.data(), ups);
    for (Int t = 0; t < tokens; t++) {
      OperandRow hidden(job.hidden, start + t, first);
      if (job.biased) swiglu<true>(job, gates[t], ups[t], first, gate.rows, hidden.floats);
      else swiglu<false>(job, gates[t], ups[t], first, gate.rows, hidden.floats);
      hidden.quantize(gate.rows);
    }
  }
}

void down(const Job& job, Int first, Executor& executor, Scratch& scratch) {
  Strip strip = job.strip(DOWN, first, executor.reader, scratch);
  for (Int start = 0; start < job.count; start += BATCH) {
    Int tokens = std::min<Int>(BATCH, job.count - start);
    OperandRow inputs[BATCH];
    for (Int t = 0; t < tokens; t++) inputs[t] = OperandRow(job.hidden, start + t);
    alignas(64) Products products;
    multiply(strip, inputs, tokens, executor.codebook.data(), products);
    if (job.biased) {
      const float* bias = job.biased->down.row(job.expert) + first;
      for (Int t = 0; t < tokens; t++) accumulate(bias, strip.rows, 1, true, products[t]);
    }
    for (Int t = 0; t < tokens; t++) std::copy_n(products[t], strip.rows, job.results.row(start + t) + first);
  }
}

// Calls task(job, first row, scratch) for each strip of one part of all jobs.
template <class Task>
void for_each_strip(Executor& executor, std::span<Job* const> jobs, Part part, Task task) {
  Int* ends = executor.shared.take<Int>(jobs.size());
  Int strips = 0;
  for (size_t i = 0; i < jobs.size(); i++) ends[i] = strips += divide_up(jobs[i]->parts[part].stored.rows, STRIP);
  executor.pool.for_each(strips, [&](Int index, Scratch& scratch) {
    Int i = std::upper_bound(ends, ends + jobs.size(), index) - ends;
    try {
      if (!jobs[i]->failed) task(*jobs[i], (index - (i ? ends[i - 1] : 0)) * STRIP, scratch);
    } catch (const ReadError& error) {
      jobs[i]->fail(error.what());
    }
  });
}

void compute(Executor& executor, std::span<Job* const> jobs, const View& x) {
  if (jobs.empty()) return;
  for_each_strip(executor, jobs, GATE,
                 [&](const Job& job, Int first, Scratch& scratch) { gate_and_up(job, first, x, executor, scratch); });
  for_each_strip(executor, jobs, DOWN,
                 [&](const Job& job, Int first, Scratch& scratch) { down(job, first, executor, scratch); });
}

void wait_for_disk(Executor& executor) {
  auto start = std::chrono::steady_clock::now();
  executor.pool.rest();  // the readers may need the cores
  executor.staging.wait();
  executor.stalled_seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// What has arrived goes first, since that frees buffers for more reads. The jobs at hand fill the gaps.
void run_jobs(Executor& executor, Jobs& jobs, const ExpertLayer& layer, std::vector<ExpertExtents> guesses,
              const View& x) {
  std::vector<Job*> at_hand;
  std::vector<Staging::Order> orders;
  for (Int i = 0; i < Int(jobs.size()); i++) {
    Job& job = jobs[i];
    if (job.origin == Origin::disk) {
      orders.push_back({i, extents_of(layer, job.expert)});
      continue;
    }
    at_hand.push_back(&job);
    if (job.origin == Origin::memory) continue;
    for (const Extent& extent : extents_of(layer, job.expert)) executor.cached_bytes += extent.bytes;
  }
  executor.staging.order(std::move(orders), std::move(guesses));

  std::span<Job* const> left = at_hand;
  while (executor.staging.outstanding()) {
    std::vector<Staging::Arrival> arrivals = executor.staging.collect();
    std::vector<Job*> arrived;
    for (const auto& [number, parts, failure] : arrivals) {
      Job& job = jobs[number];
      job.staged = parts;
      if (!failure.empty()) job.fail(failure);
      if (job.count || job.parts[GATE].panels) arrived.push_back(&job);
    }
    if (!arrivals.empty()) {
      compute(executor, arrived, x);
    } else if (size_t some = std::min(left.size(), JOBS_BETWEEN_ARRIVALS)) {
      compute(executor, left.first(some), x);
      left = left.subspan(some);
    } else {
      wait_for_disk(executor);
    }
  }
  executor.staging.collect();  // the last buffers go to guesses
  compute(executor, left, x);
}

// A layer's experts that would have to come from the disk, the likeliest first.
std::vector<ExpertExtents> likely_misses(const CacheTable& table, const ExpertLayer& layer, size_t most) {
  std::vector<Int> absent;
  for (Int e = 0; e < table.slot_of.columns; e++) {
    if (table.slot_of.row<int32_t>(layer.index)[e] < 0) absent.push_back(e);
  }
  std::ranges::stable_sort(absent, std::greater(), [&](Int e) { return table.scores.row(layer.index)[e]; });
  std::vector<ExpertExtents> misses;
  for (size_t i = 0; i < absent.size() && misses.size() < most; i++) {
    ExpertExtents extents = extents_of(layer, absent[i]);
    if (origin_of_miss(extents) == Origin::disk) misses.push_back(extents);
  }
  return misses;
}

}  // namespace

void Stage::run(Executor& executor) const { executor.staging.reserve(buffers, buffer_bytes); }

void Preload::run(Executor& executor) const {
  Jobs jobs;
  for (Int i = 0; i < placements.rows; i++) {
    add_routed(jobs, layer, placements.row<int32_t>(i)[0], {placements.row<int32_t>(i)[1], false}, 0, 0);
  }
  run_jobs(executor, jobs, layer, {}, {});
  for (const Job& job : jobs) {
    if (job.failed) throw ReadError(job.failure);
  }
}

void Experts::run(Executor& executor) const {
  const CacheTable& table = cache->table;
  const ExpertLayer &own = cache->layers[layer], &next = cache->layers[layer + (layer + 1 < cache->model_layers)];
  Int experts = table.uses.columns, used = routing.experts.columns;
  auto for_each_choice = [&](auto visit) {
    for (Int row = 0; row < x.rows; row++) {
      if (executor.losses.has(row)) continue;
      for (Int i = 0; i < used; i++) {
        if (Int expert = routing.experts.row<int32_t>(row)[i]; expert >= 0) visit(row, i, expert);
      }
    }
  };
  Int* counts = executor.shared.take<Int>(experts);
  std::fill_n(counts, experts, 0);
  for_each_choice([&](Int, Int, Int expert) { counts[expert]++; });
  for (Int e = 0; e < experts; e++) table.uses.row<int32_t>(layer)[e] += counts[e];
  bool goes_on = next.index != layer && reads_ahead;
  bool read_ahead = goes_on && std::reduce(counts, counts + experts) >= CHOICES_TO_READ_AHEAD * experts;

  Jobs jobs;
  Job** job_of = executor.shared.take<Job*>(experts);
  Placer placer(table, own, executor.vacancies);
  for (Int e = 0; e < experts; e++) {
    if (!counts[e]) continue;
    job_of[e] = &add_routed(jobs, own, e, placer.place(e), limit, counts[e]);
    job_of[e]->biased = biased.gate ? &biased : nullptr;
    job_of[e]->make_room(executor.shared);
  }
  const float** results = executor.shared.take<const float*>(x.rows * used);
  std::fill_n(results, x.rows * used, nullptr);
  for_each_choice([&](Int row, Int i, Int expert) {
    Job& job = *job_of[expert];
    Int place = job.count - counts[expert]--;
    job.rows[place] = row;
    results[row * used + i] = job.results.row(place);
  });
  if (shared.down) {
    Job& job = jobs.emplace_back();
    job.parts[GATE] = half_of(*shared.gate_up, 0), job.parts[UP] = half_of(*shared.gate_up, 1);
    job.parts[DOWN] = *shared.down->parts;
    job.limit = shared.limit;
    job.count = x.rows;
    job.make_room(executor.shared);
    std::iota(job.rows, job.rows + x.rows, 0);
  }

  run_jobs(executor, jobs, own,
           read_ahead ? likely_misses(table, next, executor.staging.capacity()) : std::vector<ExpertExtents>(), x);
  for (const Job& job : jobs) {
    if (!job.failed) continue;
    placer.vacate(job.expert);
    for (Int i = 0; i < job.count; i++) executor.losses.add(job.rows[i], job.failure);
  }
  executor.pool.for_each(x.rows, [&](Int row, Scratch& scratch) {
    if (executor.losses.has(row)) return void(std::fill_n(out.row(row), out.columns, NAN));
    float* sum = scratch.take<float>(out.columns);
    std::fill_n(sum, out.columns, 0);
    for (Int i = 0; i < used; i++) {
      const float* result = results[row * used + i];
      if (result) accumulate(result, out.columns, routing.weights.row(row)[i], true, sum);
    }
    float shared_weight = routing.shared_weight ? *routing.shared_weight.row(row) : 1;
    if (shared.down) accumulate(jobs.back().results.row(row), out.columns, shared_weight, true, sum);
    accumulate(sum, out.columns, scale, add, out.row(row));
  });
}
