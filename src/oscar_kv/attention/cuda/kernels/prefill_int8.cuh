// Prefill's mainloop over the history on INT8 tensor cores. Codes are exact as bytes, and their scales stay floats:
//
//   QK   int8 queries, with one scale each, times int8 key codes. The key's scale multiplies the result.
//   PV   uint8 weights times uint8 value codes. A weight includes its value's scale, and is rounded so that a query's
//        largest in each tile is 255. So the many small weights of a long history keep their precision.
//
// Each tile's integer sums are exact, and are added to float sums.
#pragma once
#include "prefill_int8_tiles.cuh"
#include "prefill_mainloop.cuh"

constexpr float LOG_TOP_WEIGHT = 7.9943f;  // just under log2(255)

#if USE_WGMMA
// The two consumers take turns at their exponentials, so that one's products run during the other's.
static_assert(CONSUMERS == 2);
DEVICE void await_turn() { barrier<256>(4 + threadIdx.x / 128); }
DEVICE void end_turn() { barrier_arrive<256>(5 - threadIdx.x / 128); }
#endif

// A tile's weights. [r] is for this quad's query r.
struct ByteWeights {
  u32 a[TILE / 32][4];  // as mma fragments
  float log_unit[2];    // log2 of what a weight of 1 stands for
  float row_sum[2];     // this lane's part of the softmax's denominator, in that unit
  u32 total[2];         // the sum of this lane's bytes
};

// Each score plus log2 of its value's scale, which is minus infinity for a token outside the history.
DEVICE void take_logs(Scores& logs, const Dots& dots, const TokenScales& scales, const Scoring& scoring,
                      const ScoreParams& params) {
  UNROLLED(run, TILE / 16) {
    float key[4], log_value[4];
    spread(key, own_four(scales.key, run));
    spread(log_value, own_four(scales.log_value, run));
    UNROLLED(token, 4) {
      UNROLLED(r, 2) {
        const float score = to_float(entry_of(dots, run, token, r)) * key[token];
        entry_of(logs, run, token, r) =
            SOFTCAP ? soft_cap(scoring, fmaf(score, params.unit[r], params.bias[r])) + log_value[token]
                    : fmaf(score, params.unit[r], log_value[token]);
      }
    }
  }
}

DEVICE float log_unit_of(const Scores& logs, int r) { return add_upward(best_of(logs, r), -LOG_TOP_WEIGHT); }

DEVICE void exponentiate(ByteWeights& weights, const Scores& logs, const TokenScales& scales) {
  UNROLLED(r, 2) weights.row_sum[r] = weights.total[r] = 0;
#if USE_WGMMA
  await_turn();
  UNROLLED(r, 2) pin(weights.log_unit[r]);
#endif
  UNROLLED(run, TILE / 16) {
    float per_value[4];
    spread(per_value, own_four(scales.per_value, run));
    UNROLLED(r, 2) {
      float four[4];
      UNROLLED(token, 4) {
        four[token] = exp2_fast(entry_of(logs, run, token, r) - weights.log_unit[r]);
        weights.row_sum[r] = fmaf(four[token], per_value[token], weights.row_sum[r]);
      }
      const u32 bytes = weights.a[run / 2][run % 2 * 2 + r] = pack_u8(four[0], four[1], four[2], four[3]);
      weights.total[r] = add_bytes(bytes, weights.total[r]);
    }
  }
#if USE_WGMMA
  pin_all(weights.a);
  end_turn();
#endif
}

// Adds tiles to a softmax's state. Until `finish`, its sums are of the value tiles' bytes, in SUM_UNIT.
struct ByteSums {
  Softmax& state;
  float total[2];  // this lane's part of the weights' sum, in SUM_UNIT
  float gain[2];   // of the latest tile

  DEVICE void begin_tile(const ByteWeights& weights) {
    if (ballot(weights.log_unit[0] > state.reference[0] || weights.log_unit[1] > state.reference[1]))
      UNROLLED(r, 2) total[r] *= exp2_fast(-raise_reference(state, r, weights.log_unit[r] + 8 * SLACK));
    UNROLLED(r, 2) {
      const float unit = exp2_fast(weights.log_unit[r] - state.reference[r]);
      state.row_sum[r] = fmaf(weights.row_sum[r], unit, state.row_sum[r]);
      gain[r] = unit * BOOST;
      total[r] = fmaf(__uint_as_float(weights.total[r]), gain[r], total[r]);
    }
  }
  DEVICE void add(const PartSums& sums, int part) {
    UNROLLED(i, PART_DIM / 2) {
      float& sum = state.sums[part * PART_DIM / 8 + i / 4][i % 4];
      sum = fmaf(__uint_as_float(sums[i / 4][i % 4]), gain[i % 4 / 2], sum);
#if USE_WGMMA
      pin(sum);  // or this could sink below the next product, which overwrites `sums`
#endif
    }
  }
  // Shift each channel's code down from its field of the byte, and centre it. Then set the reference by the
  // denominator, as so far it has included the values' scales.
  DEVICE void finish(int bits) {
    constexpr float LOG_ROW_SUM = 8, ROW_SUM = 256;
    UNROLLED(r, 2) {
      const float row_sum = quad_sum(state.row_sum[r]), shrink = ROW_SUM * reciprocal(row_sum);
      const float middle = quad_sum(total[r]) * (((1 << bits) - 1) * (SUM_UNIT / 2));
      UNROLLED(n, Value::BLOCKS) {
        const int shift = 64 * n / VALUE_DIM & -bits;
        const float unit = __uint_as_float(__float_as_uint(SUM_UNIT) - (shift << 23));
        UNROLLED(e, 2) state.sums[n][2 * r + e] = fmaf(state.sums[n][2 * r + e], unit, -middle) * shrink;
      }
      state.row_sum[r] *= shrink;
      state.reference[r] += log2_fast(row_sum) - LOG_ROW_SUM;
    }
  }
};

// PV takes half of the channels at a time, as registers do not hold all of their integer sums beside the next scores.
DEVICE void int8_mainloop(Softmax& state, Consumer& consumer, QueryTile& tile, const Scoring& scoring,
                          const ScoreParams& params, int tiles, int value_bits) {
  const ByteQueries queries(tile);
  ByteSums sums = {state};
  Dots dots;
  Scores logs;
  ByteWeights weights;
  PartSums part_sums;
  auto start_qk = [&] { issue_qk(dots, queries, (KeyBytes&)consumer.tile<Key>(KEYS)); };
  auto start_pv = [&](int part) { issue_pv(part_sums, weights.a, (ValueBytes&)consumer.tile<Value>(VALUES), part); };
  auto end_qk = [&]() -> const TokenScales& {
    const TokenScales& scales = consumer.memory.scales_at(consumer.at[KEYS]);
    consumer.release(KEYS);
    take_logs(logs, dots, scales, scoring, params);
    return scales;
  };
  auto weigh_alone = [&] {
    consumer.await(KEYS);
    start_qk();
    await_result<0>(dots);
    const TokenScales& scales = end_qk();
    UNROLLED(r, 2) weights.log_unit[r] = log_unit_of(logs, r);
    exponentiate(weights, logs, scales);
  };
  auto sum_alone = [&] {
    consumer.await(VALUES);
    UNROLLED(part, 2) {
      start_pv(part);
      if (part == 0) sums.begin_tile(weights);
      await_result<0>(part_sums);
      if (part == 1) consumer.release(VALUES);
      sums.add(part_sums, part);
    }
  };
#if !USE_WGMMA
#pragma unroll 1
  for (int tile = 0; tile < tiles; tile++) {
    weigh_alone();
    sum_alone();
  }
#else
  weigh_alone();
  if (tiles > 1) consumer.await(KEYS);
#pragma unroll 1
  for (int tile = 1; tile < tiles; tile++) {
    start_qk();
    sums.begin_tile(weights);
    consumer.await(VALUES);
    start_pv(0);
    await_result<1>(dots);
    const TokenScales& scales = end_qk();
    await_result<0>(part_sums);
    sums.add(part_sums, 0);
    start_pv(1);
    UNROLLED(r, 2) weights.log_unit[r] = log_unit_of(logs, r);
    if (tile + 1 < tiles) consumer.await(KEYS);  // here it also keeps the next wait from being hoisted
    await_result<0>(part_sums);
    consumer.release(VALUES);
    sums.add(part_sums, 1);
    exponentiate(weights, logs, scales);
  }
  sum_alone();
#endif
  sums.finish(value_bits);
}
