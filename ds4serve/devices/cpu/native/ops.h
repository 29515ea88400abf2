// Generated from devices/ops/, which says what the fields mean, by `make structs`. Don't edit it.
#pragma once

#include "weights.h"

struct RmsNorm {
  View weight;
  double epsilon;
};

struct Convolution {
  View taps;
  View ring;
  Int dilation;
};

struct Rows {
  View tokens;
  View positions;
  View slots;
  View firsts;
  View page_table;
  View saves;
  Int one_each;
  Int longest;
  Int count;
};

struct AddNgrams {
  View streams;
  View factors;
  View keys;
  View values;
  RmsNorm query_norm;
  RmsNorm key_norm;
  RmsNorm value_norm;
  Convolution convolution;
  Rows rows;
  void run(Executor&) const;
};

struct KvCache {
  View keys;
  View values;
  Int heads;
  Int head_dim;
  Int page_tokens;
};

struct Attention {
  View queries;
  KvCache cache;
  double scale;
  View out;
  Rows rows;
  View gates;
  View chosen;
  View sinks;
  void run(Executor&) const;
};

struct SamplerState {
  View last_tokens;
  View seen;
  View bias;
  View masks;
};

struct Drafts {
  View tokens;
  View masks;
};

struct Commit {
  View params;
  View sampled;
  SamplerState state;
  Drafts drafts;
  void run(Executor&) const;
};

enum class Rounding : Int { NONE = 0, FP8 = 1, FP4 = 2 };

struct Compressor {
  Int ratio;
  Int overlap;
  View position_bias;
  RmsNorm norm;
  View frequencies;
  Rounding rounding;
  View carried;
  View cache;
  Int split;
  View member_bias;
  Int width;
};

struct Compress {
  Compressor compressor;
  View x;
  Rows rows;
  void run(Executor&) const;
};

struct Delay {
  View x;
  View ring;
  View out;
  Rows rows;
  void run(Executor&) const;
};

struct DeltaLayer {
  View taps;
  View rates;
  View bias;
  RmsNorm norm;
  Int sigmoid_gate;
  View state;
  View recent;
  double floor;
  Convolution convolution;
};

struct DeltaRule {
  DeltaLayer layer;
  View qkv;
  View gates;
  View betas;
  View decays;
  View out;
  Rows rows;
  void run(Executor&) const;
};

struct Embed {
  const Embedding* table;
  View tokens;
  View out;
  double scale;
  Int per_row;
  void run(Executor&) const;
};

struct Routing {
  View experts;
  View weights;
  View shared_weight;
};

struct Mlp {
  const Matrix* gate_up;
  const Matrix* down;
  double limit;
};

struct BiasedSwiglu {
  View gate;
  View up;
  View down;
  double sharpness;
};

struct Experts {
  const ExpertCache* cache;
  Int layer;
  Routing routing;
  View x;
  View out;
  double limit;
  Mlp shared;
  double scale;
  Int add;
  BiasedSwiglu biased;
  Int reads_ahead;
  void run(Executor&) const;
};

struct Gather {
  View x;
  View picks;
  View out;
  void run(Executor&) const;
};

struct HashNgrams {
  View multipliers;
  View ranges;
  Int end_token;
  View ring;
  View out;
  Rows rows;
  void run(Executor&) const;
};

struct Mixer {
  View weights;
  View base;
  View scale;
  Int rounds;
  double epsilon;
};

struct HyperConnect {
  View streams;
  View block;
  View mix;
  Mixer mixer;
  RmsNorm norm;
  View out;
  View exact;
  void run(Executor&) const;
};

struct Index {
  Compressor keys;
  View queries;
  View weights;
  View chosen;
  Rows rows;
  RmsNorm query_norm;
  Int heads;
  void run(Executor&) const;
};

struct LatentLayer {
  RmsNorm norm;
  View frequencies;
  View sinks;
  Rounding rounding;
  View window;
  Compressor compressor;
};

struct LatentAttention {
  LatentLayer layer;
  View queries;
  View kv;
  View chosen;
  View out;
  Rows rows;
  Int block;
  void run(Executor&) const;
};

struct Matmul {
  const Matrix* matrix;
  View x;
  View out;
  double scale;
  Int add;
  View bias;
  void run(Executor&) const;
};

struct Norm {
  View x;
  RmsNorm norm;
  View out;
  View exact;
  void run(Executor&) const;
};

struct RopeStore {
  View qkv;
  View frequencies;
  KvCache cache;
  Rows rows;
  Int split;
  RmsNorm query_norm;
  RmsNorm key_norm;
  void run(Executor&) const;
};

enum class Scoring : Int { SOFTMAX = 0, SQRT_SOFTPLUS = 1, SIGMOID = 2 };

struct Router {
  View weights;
  Scoring scoring;
  double scale;
  View bias;
  View by_token;
  View shared_gate;
  View logit_bias;
};

struct Route {
  Router router;
  View x;
  Routing routing;
  Rows rows;
  void run(Executor&) const;
};

struct Sample {
  View logits;
  View params;
  SamplerState state;
  View out;
  Drafts drafts;
  void run(Executor&) const;
};

struct Silu {
  View x;
  double scale;
  View out;
  View ups;
  double limit;
  void run(Executor&) const;
};

struct StreamMix {
  View streams;
  RmsNorm norm;
  View factors;
  View gates;
  View out;
  View exact;
  void run(Executor&) const;
};

struct StreamNorm {
  View streams;
  View block;
  View injects;
  RmsNorm norm;
  View factors;
  View out;
  void run(Executor&) const;
};

struct SumParts {
  View x;
  View out;
  double scale;
  void run(Executor&) const;
};

struct WindowAttention {
  View qkv;
  View frequencies;
  View window;
  double scale;
  View out;
  Rows rows;
  View sinks;
  Int head_dim;
  void run(Executor&) const;
};

struct WindowStore {
  LatentLayer layer;
  View kv;
  Rows rows;
  void run(Executor&) const;
};

#define EACH_OP(X) \
  X(AddNgrams) \
  X(Attention) \
  X(Commit) \
  X(Compress) \
  X(Delay) \
  X(DeltaRule) \
  X(Embed) \
  X(Experts) \
  X(Gather) \
  X(HashNgrams) \
  X(HyperConnect) \
  X(Index) \
  X(LatentAttention) \
  X(Matmul) \
  X(Norm) \
  X(RopeStore) \
  X(Route) \
  X(Sample) \
  X(Silu) \
  X(StreamMix) \
  X(StreamNorm) \
  X(SumParts) \
  X(WindowAttention) \
  X(WindowStore)
