// Prefill's mainloop: a consumer warp group attends over a run of tiles, with an online softmax.
#pragma once
#include "prefill_tiles.cuh"

#define EACH_SCORE(n, i) \
  UNROLLED(n, TILE / 8)  \
    UNROLLED(i, 4)

// A warp's consumer end of the key pipeline and the value pipeline.
struct Consumer {
  PrefillMemory& memory;
  PipeState at[2];

  template <class S>
  DEVICE Tile<TILE, S::DIM>& tile(int side) {
    return memory.tile<S>(side, at[side].stage);
  }
  DEVICE void await(int side) { mbarrier_wait(memory.mbarriers[side].full + at[side].stage, at[side].parity); }
  // Wait for the next tile, and make it and all earlier ones visible to wgmma.
  template <class S>
  DEVICE Tile<TILE, S::DIM>& take(int side) {
    await(side);
    if (USE_WGMMA) fence_async();
    return tile<S>(side);
  }
  DEVICE void release(int side) {
    if (!USE_WGMMA || lane_index() == 0) mbarrier_arrive(memory.mbarriers[side].empty + at[side].stage);
    at[side].advance();
  }
};

// The online softmax's state. [r] is for this quad's query r.
struct Softmax {
  Sums sums;
  float reference[2];  // the score whose weight is 1; it stands in for the running maximum
  float row_sum[2];    // this lane's part
};

// The mask and scaling of a quad's two queries. Query r sees tokens [begin, end[r]), counted from the first tile.
struct ScoreParams {
  int begin;
  int end[2];
  int common_end;  // all of the job's queries see up to here, so earlier tiles need no causal mask
  float unit[2];   // converts an mma result to a score
  float bias[2];   // added to each score before a soft cap
};

// The reference is set SLACK bits above the running maximum, so that the sums seldom have to be rescaled.
constexpr float SLACK = 2;

// Apply the soft cap and the mask to the tile that starts at token `first`.
DEVICE void cap_and_mask(Scores& scores, const Scoring& scoring, const ScoreParams& params, int first) {
  if (SOFTCAP) {
    EACH_SCORE(n, i) scores[n][i] = soft_cap(scoring, fmaf(scores[n][i], params.unit[i / 2], params.bias[i / 2]));
  }
  if (first >= params.begin && first + TILE <= params.common_end) return;
  const int own = first + lane_index() % 4 * 2;
  EACH_SCORE(n, i) {
    const int token = 8 * n + i % 2;
    if (token < params.begin - own || token >= params.end[i / 2] - own) scores[n][i] = minus_infinity();
  }
}

DEVICE float best_of(const Scores& scores, int r) {
  float best[2] = {scores[0][2 * r], scores[0][2 * r + 1]};
  UNROLLED(n, TILE / 8) {
    UNROLLED(e, 2) best[e] = fmaxf(best[e], scores[n][2 * r + e]);
  }
  return quad_max(fmaxf(best[0], best[1]));
}

// Turn mma results into log2 weights. Returns whether all of the warp's are negative, so that no rescaling is needed.
// Testing sign bits takes half the instructions of a maximum.
DEVICE bool take_logs(Scores& scores, const Softmax& state, const float (&unit)[2]) {
  u32 signs[2] = {~0u, ~0u};
  EACH_SCORE(n, i) {
    scores[n][i] = fmaf(scores[n][i], unit[i / 2], -state.reference[i / 2]);
    signs[i / 2] &= __float_as_uint(scores[n][i]);
  }
  return !ballot((int)(signs[0] & signs[1]) >= 0);
}

// Raise query r's reference to at least `least`, and rescale its sums. Returns the increase.
DEVICE float raise_reference(Softmax& state, int r, float least) {
  const float raised = fmaxf(state.reference[r], least), rise = raised - state.reference[r];
  const float decay = exp2_fast(-rise);
  state.reference[r] = raised;
  state.row_sum[r] *= decay;
  UNROLLED(n, OWN_DIM / 8) set_pair(state.sums[n], r, {state.sums[n][2 * r] * decay, state.sums[n][2 * r + 1] * decay});
  return rise;
}

template <bool IS_BF16>
DEVICE void exponentiate(Weights& weights, Softmax& state, const Scores& logs) {
  UNROLLED(n, TILE / 8) {
    UNROLLED(r, 2) {
      const float first = exp2_fast(logs[n][2 * r]), second = exp2_fast(logs[n][2 * r + 1]);
      state.row_sum[r] += first + second;
      weights[n / 2][n % 2 * 2 + r] = pack<IS_BF16>(first, second);
    }
  }
}

#if WIDE
// Wide tiles are slow to produce, so consumers hold one at a time. Both halves compute the same scores.
template <bool EXACT>
DEVICE void mainloop(Softmax& state, Consumer& consumer, QueryTile& queries, const Scoring& scoring,
                     const ScoreParams& params, int tiles) {
  constexpr bool BF16_KEYS = EXACT && BF16, BF16_VALUES = EXACT ? BF16 : !MLA;  // as the producers write them
  const float unit[2] = {SOFTCAP ? 1 : params.unit[0], SOFTCAP ? 1 : params.unit[1]};
#pragma unroll 1
  for (int tile = 0; tile < tiles; tile++) {
    Scores scores;
    Weights weights;
    if (MLA) consumer.await(VALUES);
    issue_qk<BF16_KEYS, LATENT_DIM, false>(scores, queries, consumer.take<Key>(KEYS));
    if (MLA) issue_qk<BF16_KEYS, 0, true>(scores, queries, consumer.tile<Value>(VALUES));
    await_result<0>(scores);
    consumer.release(KEYS);
    cap_and_mask(scores, scoring, params, tile * TILE);
    const float best[2] = {best_of(scores, 0) * unit[0], best_of(scores, 1) * unit[1]};
    if (ballot(best[0] > state.reference[0] || best[1] > state.reference[1]))
      UNROLLED(r, 2) raise_reference(state, r, best[r] + SLACK);
    take_logs(scores, state, unit);
    exponentiate<BF16_VALUES>(weights, state, scores);
    issue_pv<BF16_VALUES>(state.sums, weights, MLA ? consumer.tile<Value>(VALUES) : consumer.take<Value>(VALUES));
    await_result<0>(state.sums);
    consumer.release(VALUES);
  }
}
#else
// Each iteration issues QK for one tile and PV for the one before, so that the tensor cores get both at once. While
// this warp group does its softmax, they work for the other.
template <bool EXACT>
DEVICE void mainloop(Softmax& state, Consumer& consumer, QueryTile& queries, const Scoring& scoring,
                     const ScoreParams& params, int tiles) {
  constexpr bool BF16_KEYS = EXACT && BF16, BF16_VALUES = !EXACT || BF16;  // as the producers write them
  const float unit[2] = {SOFTCAP ? 1 : params.unit[0], SOFTCAP ? 1 : params.unit[1]};
  Scores scores;
  Weights weights;

  issue_qk<BF16_KEYS, 0, false>(scores, queries, consumer.take<Key>(KEYS));
  await_result<0>(scores);
  consumer.release(KEYS);
  cap_and_mask(scores, scoring, params, 0);
  UNROLLED(r, 2) raise_reference(state, r, best_of(scores, r) * unit[r] + SLACK);
  take_logs(scores, state, unit);
  exponentiate<BF16_VALUES>(weights, state, scores);
#pragma unroll 1
  for (int tile = 1; tile < tiles; tile++) {
    consumer.await(VALUES);
    issue_qk<BF16_KEYS, 0, false>(scores, queries, consumer.take<Key>(KEYS));
    issue_pv<BF16_VALUES>(state.sums, weights, consumer.tile<Value>(VALUES));
    await_result<1>(scores);
    consumer.release(KEYS);
    cap_and_mask(scores, scoring, params, tile * TILE);
    const bool below_reference = take_logs(scores, state, unit);
    await_result<0>(state.sums);
    consumer.release(VALUES);
    if (!below_reference) {
      float rise[2];
      UNROLLED(r, 2) rise[r] = raise_reference(state, r, state.reference[r] + best_of(scores, r) + SLACK);
      EACH_SCORE(n, i) scores[n][i] -= rise[i / 2];
    }
    exponentiate<BF16_VALUES>(weights, state, scores);
  }
  issue_pv<BF16_VALUES>(state.sums, weights, consumer.take<Value>(VALUES));
  await_result<0>(state.sums);
  consumer.release(VALUES);
}
#endif
