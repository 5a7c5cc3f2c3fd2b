// Combines partial attention outputs by their LSE (log-sum-exp, base 2), for four channels of one query.
#pragma once
#include "layout.cuh"

struct alignas(16) Combiner {
  float4 sum = {0, 0, 0, 0};
  float row_max = LOG_ZERO;  // `sum` and `row_sum` are in units of 2^row_max
  float row_sum = 0;

  DEVICE void start_with_sink(const Scoring& scoring, int query_head) {
    if (!scoring.sink_logits) return;
    row_max = fmaxf(load(scoring.sink_logits + query_head) * LOG2E, LOG_ZERO);
    row_sum = 1;
  }
  DEVICE void raise(float to) {
    const float decay = exp2_fast(row_max - to);
    sum = {sum.x * decay, sum.y * decay, sum.z * decay, sum.w * decay};
    row_sum *= decay;
    row_max = to;
  }
  // Add a part of weight 2^lse, where lse <= row_max.
  DEVICE void add(const float4& part, float lse, float part_sum) {
    const float weight = exp2_fast(lse - row_max);
    sum = {sum.x + weight * part.x, sum.y + weight * part.y, sum.z + weight * part.z, sum.w + weight * part.w};
    row_sum += weight * part_sum;
  }
  // Add N normalized parts with any LSE.
  template <int N>
  DEVICE void add_all(const float4 (&parts)[N], const float (&lses)[N]) {
    float highest = row_max;
    UNROLLED(i, N) highest = fmaxf(highest, lses[i]);
    raise(highest);
    UNROLLED(i, N) add(parts[i], lses[i], 1);
  }
  DEVICE float4 mean() const {
    const float unit = reciprocal(fmaxf(row_sum, TINY));
    return {sum.x * unit, sum.y * unit, sum.z * unit, sum.w * unit};
  }
  DEVICE uint2 output() const {
    const float4 x = mean();
    return {pack<BF16>(x.x, x.y), pack<BF16>(x.z, x.w)};
  }
};
