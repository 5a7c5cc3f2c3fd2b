// Decode's mainloop: one warp attends over a page of codes, with an online softmax. The codes are the mma's A operand:
//
//   scores [tokens, queries] = key codes [tokens, channels] · queries [channels, queries]
//   sums [channels, queries] += value codes [channels, tokens] · weights [tokens, queries]
#pragma once
#include "split_kv.cuh"
#include "decode_pipeline.cuh"

// A page is read in steps of RUN tokens, of which this lane has 16m + 8r + g. More SLICES hide latency, but spend
// registers. TILES counts mma tiles of 8 queries (split_kv.cuh).
#define EACH_TOKEN(m, r) \
  UNROLLED(m, SLICES)    \
    UNROLLED(r, 2)
constexpr int RUN = 16 * SLICES;
typedef float Scores[SLICES][TILES][4];  // [m][tile][2r + c]

// One token's bf16 scales, loaded as 32-bit words where their number is even.
template <bool ODD>
struct ScaleWords {
  alignas(TOKEN_SCALES % 8 == 0 ? 16 : TOKEN_SCALES % 4 == 0 ? 8 : 4) u32 words[TOKEN_SCALES / 2];
  DEVICE float at(int index) const {
    return index % 2 ? unpack<true>(words[index / 2]).y : unpack<true>(words[index / 2]).x;
  }
};
template <>
struct ScaleWords<true> {
  u16 halves[TOKEN_SCALES];
  DEVICE float at(int index) const { return unpack<true>(halves[index]).x; }
};
struct TokenScales : ScaleWords<TOKEN_SCALES % 2> {
  DEVICE float scale(int side, int group) const { return at(scale_index(side, group)); }
  DEVICE float centre(int side, int group) const { return at(scale_index(side, group) + 1); }
};
typedef TokenScales RunScales[SLICES][2];

// The queries in the stored basis, as mma B fragments.
struct Queries {
  u32 b[TILES][NarrowKeys::PRODUCTS][2];
  float sum[TILES][Key::GROUPS][2];  // of each group's channels, times 2^-24 like an mma with codes
  float unit[TILES][2];              // converts an mma result to a score
  float bias[TILES][2];              // q·(the keys' mean), which adds to every score
};

// One warp's online softmax. `sums` is the PV accumulator, in the stored basis.
struct Softmax {
  float sums[TILES][NarrowValues::PRODUCTS][4];
  float shift[TILES][Value::GROUPS][4];  // a group's offset: [c] from the middle code, [2 + c] from centres
  float reference[TILES][2];             // a lazy running maximum, less HEADROOM: the score whose weight is 1
  float row_sum[TILES][2];
};

// Load one plane (smem_page.cuh): words[2m + r] gets tokens 16m + 8r to 16m + 8r + 7.
template <bool TRANSPOSED, class Codes>
DEVICE void load_plane(u32 (&words)[2 * SLICES], const char* plane) {
  if (Codes::FOLDED) {
    const int g = lane_index() / 4, t = lane_index() % 4;
    UNROLLED(i, 2 * SLICES) {
      const u32 word = ((const u32*)plane)[16 * i + 2 * g + t % 2] >> t / 2 * Codes::BITS;
      words[i] = TRANSPOSED ? transpose(word) : word;
    }
    return;
  }
  UNROLLED(i, SLICES / 2) {
    u32 some[4];
    ldmatrix<TRANSPOSED>(some, plane + (32 * i + lane_index()) * Codes::STRIDE);
    UNROLLED(j, 4) words[4 * i + j] = some[j];
  }
}

// QK: an mma on the raw codes for each group of channels, then that group's scale.
template <class Keys>
DEVICE void score_keys(Keys, Scores& scores, const char* keys, const RunScales& scales, const Queries& q) {
  u32 words[Keys::PLANES][2 * SLICES];
  UNROLLED(plane, Keys::PLANES) load_plane<false, Keys>(words[plane], keys + plane * 16);
  UNROLLED(group, Key::GROUPS) {
    Scores dots;
    EACH_TOKEN(m, r) {
      EACH_QUERY(tile, c) dots[m][tile][2 * r + c] = -Keys::MIDDLE * q.sum[tile][group][c];
    }
    UNROLLED(p, Keys::PRODUCTS) {
      if (Keys::group(p) != group) continue;
      UNROLLED(m, SLICES) {
        const u32 upper = words[Keys::plane(p)][2 * m], lower = words[Keys::plane(p)][2 * m + 1];
        UNROLLED(tile, TILES) {
          mma<false>(dots[m][tile], Keys::codes(upper, p), Keys::codes(lower, p), Keys::codes(upper >> 8, p),
                     Keys::codes(lower >> 8, p), q.b[tile][p][0], q.b[tile][p][1]);
        }
      }
    }
    EACH_TOKEN(m, r) {
      EACH_QUERY(tile, c) {
        const float dot = dots[m][tile][2 * r + c], scale = scales[m][r].scale(KEYS, group);
        float& score = scores[m][tile][2 * r + c];
        score = group ? fmaf(dot, scale, score) : dot * scale;
        if (CENTRED) score = fmaf(scales[m][r].centre(KEYS, group), q.sum[tile][group][c], score);
      }
    }
  }
}

// Raise one query's reference to fit this run, rescale its sums and redo its weights. Returns this lane's sum of them.
DEVICE float raise_reference(Scores& weights, Softmax& state, const Scores& scores, float unit, int tile, int c) {
  float best = scores[0][tile][c];
  EACH_TOKEN(m, r) best = fmaxf(best, scores[m][tile][2 * r + c]);
  UNROLLED(i, 3) best = fmaxf(best, shuffle_xor(best, 4 << i));
  const float raised = fmaxf(state.reference[tile][c], __fmul_rn(best, unit) - HEADROOM);
  const float decay = exp2_fast(state.reference[tile][c] - raised);
  state.reference[tile][c] = raised;
  state.row_sum[tile][c] *= decay;
  UNROLLED(e, 2) {
    if (e == 0 || CENTRED)
      UNROLLED(group, Value::GROUPS) state.shift[tile][group][2 * e + c] *= decay;
    UNROLLED(p, NarrowValues::PRODUCTS) state.sums[tile][p][2 * e + c] *= decay;
  }
  float added = 0;
  EACH_TOKEN(m, r) {  // not an fma: it must round as `raised` did, or a huge score would overflow
    weights[m][tile][2 * r + c] = exp2_fast(__fmul_rn(scores[m][tile][2 * r + c], unit) - raised);
    added += weights[m][tile][2 * r + c];
  }
  return added;
}

// Turn scores into softmax weights. The running maximum is updated only when a weight passes MAX_WEIGHT, which is rare
// after the first tokens. That spares the integer unit, which does comparisons and is this loop's bottleneck.
DEVICE void exponentiate(Scores& weights, Softmax& state, const Scores& scores, const float (&unit)[TILES][2]) {
  float added[TILES][2], all = 0;
  EACH_QUERY(tile, c) {
    EACH_TOKEN(m, r) {
      weights[m][tile][2 * r + c] =
          exp2_fast(fmaf(scores[m][tile][2 * r + c], unit[tile][c], -state.reference[tile][c]));
    }
    UNROLLED(m, SLICES) {
      const float both = weights[m][tile][c] + weights[m][tile][c + 2];
      added[tile][c] = m ? added[tile][c] + both : both;
    }
    all = tile || c ? all + added[tile][c] : added[tile][c];
  }
  if (ballot(all > MAX_WEIGHT)) {
    EACH_QUERY(tile, c) added[tile][c] = raise_reference(weights, state, scores, unit[tile][c], tile, c);
  }
  EACH_QUERY(tile, c) state.row_sum[tile][c] += added[tile][c];
}

// PV: the values' scales go into the weights, so the mma again takes raw codes.
template <class Values>
DEVICE void add_values(Values, Softmax& state, const char* values, const RunScales& scales, const Scores& weights) {
  u32 words[Values::PLANES][2 * SLICES];
  UNROLLED(plane, Values::PLANES) load_plane<true, Values>(words[plane], values + plane * 16);
  UNROLLED(m, SLICES) {
    UNROLLED(group, Value::GROUPS) {
      u32 b[TILES][2];
      UNROLLED(tile, TILES) {
        UNROLLED(r, 2) {
          const float* own = weights[m][tile] + 2 * r;
          const float scale = scales[m][r].scale(VALUES, group);
          if (CENTRED)
            UNROLLED(c, 2) state.shift[tile][group][2 + c] += own[c] * scales[m][r].centre(VALUES, group);
          b[tile][r] = transpose(pack<true>(own[0] * scale, own[1] * scale));
        }
      }
      // Subtract the middle code with the same bf16 weights that the codes get, so that their rounding errors cancel.
      const u32 middle = Values::minus_middle();
      UNROLLED(tile, TILES) mma<true>(state.shift[tile][group], middle, 0, middle, 0, b[tile][0], b[tile][1]);
      UNROLLED(p, Values::PRODUCTS) {
        if (Values::group(p) != group) continue;
        const u32 early = words[Values::plane(p)][2 * m], late = words[Values::plane(p)][2 * m + 1];
        UNROLLED(tile, TILES) {
          mma<true>(state.sums[tile][p], Values::codes(early, p), Values::codes(early >> 8, p), Values::codes(late, p),
                    Values::codes(late >> 8, p), b[tile][0], b[tile][1]);
        }
      }
    }
  }
}

// Attend over tokens [begin, end) of a page in shared memory. The others are masked.
DEVICE void attend_page(Softmax& state, const Scoring& scoring, const PageLayout& layout, const char* page,
                        const Queries& q, int begin, int end) {
  float unit[TILES][2];
  EACH_QUERY(tile, c) unit[tile][c] = SOFTCAP ? 1 : q.unit[tile][c];
  UNROLLED(run, PAGE / RUN) {
    auto token = [&](int m, int r) { return RUN * run + 16 * m + 8 * r + lane_index() / 4; };
    RunScales scales;
    EACH_TOKEN(m, r) scales[m][r] = ((const TokenScales*)(page + layout.scales()))[token(m, r)];
    Scores scores, weights;
    with_keys(layout.widths, [&](auto keys) { score_keys(keys, scores, page + RUN * run * keys.STRIDE, scales, q); });
    if (SOFTCAP) {
      EACH_TOKEN(m, r) {
        EACH_QUERY(tile, c) {
          float& score = scores[m][tile][2 * r + c];
          score = soft_cap(scoring, fmaf(score, q.unit[tile][c], q.bias[tile][c]));
        }
      }
    }
    if (begin > 0 || end < PAGE) {
      EACH_TOKEN(m, r) {
        if (token(m, r) >= begin && token(m, r) < end) continue;
        scales[m][r] = {};  // a masked slot may hold anything, NaN included
        EACH_QUERY(tile, c) scores[m][tile][2 * r + c] = minus_infinity();
      }
    }
    exponentiate(weights, state, scores, unit);
    with_values(layout.widths, [&](auto values) {
      add_values(values, state, page + layout.values() + RUN * run * values.STRIDE, scales, weights);
    });
  }
}
