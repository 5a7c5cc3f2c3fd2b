// Prefill's inner loop: a warpgroup attends over a run of tiles, with a running softmax.
#pragma once
#include "tiles.cuh"

DEVICE int reader_index() { return warp_index() / 4; }

// A warp's end of both sides' tiles.
struct Inlet {
  PrefillMemory& memory;
  Cursor at[2];

  template <bool FENCE = true>
  DEVICE Tile<TILE>& await(int side) {
    await_signal(memory.signals[side].full + at[side].stage, at[side].parity);
    if (GROUP_PRODUCTS && FENCE) fence_async();
    return memory.tiles[side][at[side].stage];
  }
  DEVICE void free(int side) {
    if (!GROUP_PRODUCTS) sync_warp();
    if (lane_index() == 0) arrive(memory.signals[side].free + at[side].stage);
    at[side].advance();
  }
};

// [r] is for this quad's query r.
struct Softmax {
  Sums sums;
  float reference[2];  // the score whose weight is 1
  float total[2];      // this lane's part
};

// How a query sees a run of tiles. Tokens are counted from the start of the first.
struct Sight {
  int begin;
  int end[2];
  int common_end;  // up to here all of the job's queries see alike
  float unit[2];   // turns a product into a score
  float bias[2];   // added to each score before a soft cap
};

// Scores become weights in place. `decay` is what the sums so far must be multiplied by.
DEVICE void weigh(Scores& scores, float (&decay)[2], Softmax& state, const Scoring& scoring, const Sight& sight,
                  int first) {
  const float unit[2] = {SOFTCAP ? 1 : sight.unit[0], SOFTCAP ? 1 : sight.unit[1]};
  if (SOFTCAP) {
    UNROLLED(n, TILE / 8) {
      UNROLLED(i, 4) scores[n][i] = capped(scoring, fmaf(scores[n][i], sight.unit[i / 2], sight.bias[i / 2]));
    }
  }
  if (first < sight.begin || first + TILE > sight.common_end) {
    const int own = first + lane_index() % 4 * 2;
    UNROLLED(n, TILE / 8) {
      UNROLLED(i, 4) {
        const int token = 8 * n + i % 2;
        if (token < sight.begin - own || token >= sight.end[i / 2] - own) scores[n][i] = minus_infinity();
      }
    }
  }
  UNROLLED(r, 2) {
    float best[2] = {scores[0][2 * r], scores[0][2 * r + 1]};
    UNROLLED(n, TILE / 8) {
      UNROLLED(e, 2) best[e] = fmaxf(best[e], scores[n][2 * r + e]);
    }
    const float reference = fmaxf(state.reference[r], quad_max(fmaxf(best[0], best[1])) * unit[r]);
    decay[r] = exp2_fast(state.reference[r] - reference);
    state.reference[r] = reference;
    state.total[r] *= decay[r];
  }
  UNROLLED(n, TILE / 8) {
    UNROLLED(i, 4) {
      scores[n][i] = exp2_fast(fmaf(scores[n][i], unit[i / 2], -state.reference[i / 2]));
      state.total[i / 2] += scores[n][i];
    }
  }
}

// While the tensor cores score one tile and sum the one before, the warps weigh the scores that are done. Two
// warpgroups take turns to start their products, so that one weighs while the other's run.
template <bool COPIED>
DEVICE void sweep(Softmax& state, Inlet& inlet, Tile<64>& queries, const Scoring& scoring, const Sight& sight,
                  int tiles) {
  constexpr bool TURNS = GROUP_PRODUCTS && READERS == 2 && PINGPONG;
  constexpr bool BRAIN_KEYS = COPIED && BF16, BRAIN = !COPIED || BF16;  // as fill.cuh leaves them
  const int reader = reader_index();
  Scores scores;
  Weights weights;
  float decay[2] = {};

  constexpr bool FENCE = COPIED || READER_FENCE;
  auto prepare_sums = [&] {
    UNROLLED(n, TILE / 8) {
      UNROLLED(r, 2) weights[n / 2][n % 2 * 2 + r] = pack<BRAIN>(scores[n][2 * r], scores[n][2 * r + 1]);
    }
    if (SKIPPING && !ballot(decay[0] != 1 || decay[1] != 1)) return;  // a long history seldom has a new best score
    UNROLLED(n, BLOCKS) {
      UNROLLED(i, 4) state.sums[n][i] *= decay[i / 2];
    }
  };

  start_scores<BRAIN_KEYS>(scores, queries, inlet.await<FENCE>(KEYS));
  await_result<0>(scores);
  inlet.free(KEYS);
  weigh(scores, decay, state, scoring, sight, 0);
  prepare_sums();
#pragma unroll 1
  for (int tile = 1; tile < tiles; tile++) {
    inlet.await<false>(VALUES);
    Tile<TILE>& keys = inlet.await<FENCE>(KEYS);
    if (TURNS) barrier<256>(3 + reader);
    start_scores<BRAIN_KEYS>(scores, queries, keys);
    start_sums<BRAIN>(state.sums, weights, inlet.memory.tiles[VALUES][inlet.at[VALUES].stage]);
    if (TURNS) pass_barrier<256>(4 - reader);
    await_result<1>(scores);
    inlet.free(KEYS);
    weigh(scores, decay, state, scoring, sight, tile * TILE);
#if GROUP_PRODUCTS && OVERLAP
    pin_all(scores);
    inlet.await<false>(VALUES);
#endif
    await_result<0>(state.sums);
    inlet.free(VALUES);
    prepare_sums();
  }
  start_sums<BRAIN>(state.sums, weights, inlet.await<FENCE>(VALUES));
  await_result<0>(state.sums);
  inlet.free(VALUES);
}
