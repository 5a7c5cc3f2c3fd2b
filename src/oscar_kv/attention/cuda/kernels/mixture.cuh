// Four channels of several partial results, on their way under one softmax.
#pragma once
#include "layout.cuh"

struct alignas(16) Mixture {
  float4 sum = {0, 0, 0, 0};
  float most = NOTHING;  // `sum` and `total` are in units of 2^most
  float total = 0;

  DEVICE void start_with_null(const Scoring& scoring, int query_head) {
    if (!scoring.null_logits) return;
    most = fmaxf(load(scoring.null_logits + query_head) * LOG2E, NOTHING);
    total = 1;
  }
  DEVICE void raise(float to) {
    const float decay = exp2_fast(most - to);
    sum = {sum.x * decay, sum.y * decay, sum.z * decay, sum.w * decay};
    total *= decay;
    most = to;
  }
  // `log_weight` is no more than `most`.
  DEVICE void add(const float4& part, float log_weight, float part_total) {
    const float weight = exp2_fast(log_weight - most);
    sum = {sum.x + weight * part.x, sum.y + weight * part.y, sum.z + weight * part.z, sum.w + weight * part.w};
    total += weight * part_total;
  }
  // Normalized parts, of any weight.
  template <int N>
  DEVICE void add_all(const float4 (&parts)[N], const float (&log_weights)[N]) {
    float highest = most;
    UNROLLED(i, N) highest = fmaxf(highest, log_weights[i]);
    raise(highest);
    UNROLLED(i, N) add(parts[i], log_weights[i], 1);
  }
  DEVICE float4 mean() const {
    const float unit = reciprocal(fmaxf(total, TINY));
    return {sum.x * unit, sum.y * unit, sum.z * unit, sum.w * unit};
  }
  DEVICE uint2 output() const {
    const float4 x = mean();
    return {pack<BF16>(x.x, x.y), pack<BF16>(x.z, x.w)};
  }
};
