// The inner loop: one warp attends over pages of codes.
//
// Codes go to the tensor cores as they are. Masked out of the low byte of a half-word, field f of a byte is already
// the float code·2^(f·bits)·2^-24 in fp16, or ·2^-133 in bf16, so one AND unpacks two codes. The queries (keys) or
// the sums (values) undo the factor, and scales apply to scores and weights, never to codes. Keys use fp16 for its
// precision, values bf16 for its range. Tokens are the rows of a product and query heads its columns.
#pragma once
#include "ring.cuh"
#include "step.cuh"

constexpr int TILES = (QUERIES + 7) / 8;  // of 8 query heads
constexpr float HEADROOM = 60;            // weights are about 2^60, which lifts products with codes into fp32's range
constexpr float HEAVY = 0x1p74f;          // weights that pass this have the sums rescaled

struct alignas(SCALES >= 4 ? 16 : SCALES * 4) TokenScales {
  u32 words[SCALES];
  DEVICE float at(int index) const { return index % 2 ? unpack<true>(words[index / 2]).y : unpack<true>(words[index / 2]).x; }
  DEVICE float scale(int side, int group) const { return at(side * SCALES + group * (1 + CENTRED)); }
  DEVICE float centre(int side, int group) const { return at(side * SCALES + group * 2 + 1); }
};

// The queries in the stored basis. [tile][c] is head 8·tile + 2t + c, as in a product's result.
struct Queries {
  u32 b[TILES][NarrowKeys::PRODUCTS][2];
  float sum[TILES][GROUPS][2];  // of each group's channels, times 2^-24 like a product with codes
  float unit[TILES][2], bias[TILES][2];
};

struct Softmax {
  float sums[TILES][NarrowValues::PRODUCTS][4];
  float shift[TILES][GROUPS][4];  // added to every channel of a group: [c] for the middle code, [2 + c] for centres
  float reference[TILES][2], total[TILES][2];
};

// [m][tile][2r + c] is token 16m + 8r + g of a run. The build defines SLICES: more hide latency, and take registers.
constexpr int RUN = 16 * SLICES;
typedef float Scores[SLICES][TILES][4];

// words[2m + r] has a plane of tokens 16m + 8r to 16m + 8r + 7.
template <bool TRANSPOSED, int ROW> DEVICE void load_plane(u32 (&words)[2 * SLICES], const char* plane) {
  UNROLLED(i, SLICES / 2) {
    u32 some[4];
    load_matrices<TRANSPOSED>(some, plane + (32 * i + lane_index()) * ROW);
    UNROLLED(j, 4) words[4 * i + j] = some[j];
  }
}

template <class Keys>
DEVICE void score_keys(Scores& scores, const char* keys, const TokenScales (&scales)[SLICES][2], const Queries& q) {
  u32 words[Keys::COUNT][2 * SLICES];
  UNROLLED(plane, Keys::COUNT) load_plane<false, Keys::ROW>(words[plane], keys + plane * 16);
  UNROLLED(group, GROUPS) {
    Scores dots;
    UNROLLED(m, SLICES) UNROLLED(tile, TILES) UNROLLED(i, 4) dots[m][tile][i] = -Keys::MIDDLE * q.sum[tile][group][i % 2];
    UNROLLED(plane, Keys::COUNT) UNROLLED(field, Keys::FIELDS) if (Keys::group(plane, field) == group) UNROLLED(m, SLICES) {
      const u32 upper = words[plane][2 * m], lower = words[plane][2 * m + 1];
      UNROLLED(tile, TILES)
        mma<false>(dots[m][tile], Keys::codes(upper, field), Keys::codes(lower, field), Keys::codes(upper >> 8, field),
                   Keys::codes(lower >> 8, field), q.b[tile][Keys::product(plane, field)][0], q.b[tile][Keys::product(plane, field)][1]);
    }
    UNROLLED(m, SLICES) UNROLLED(tile, TILES) UNROLLED(i, 4) {
      const TokenScales& token = scales[m][i / 2];
      float& score = scores[m][tile][i];
      score = group ? fmaf(dots[m][tile][i], token.scale(0, group), score) : dots[m][tile][i] * token.scale(0, group);
      if (CENTRED) score = fmaf(token.centre(0, group), q.sum[tile][group][i % 2], score);
    }
  }
}

// Turn scores into weights. No maximum is taken unless the weights come out too heavy, which is rare after the first
// tokens: the scan is short of the integer unit, which also does comparisons.
DEVICE void weigh(Scores& weights, Softmax& state, const Scores& scores, const float (&unit)[TILES][2]) {
  float added[TILES][2], heaviest = 0;
  UNROLLED(tile, TILES) UNROLLED(c, 2) {
    UNROLLED(m, SLICES) UNROLLED(r, 2)
      weights[m][tile][2 * r + c] = exp2_fast(fmaf(scores[m][tile][2 * r + c], unit[tile][c], -state.reference[tile][c]));
    added[tile][c] = weights[0][tile][c] + weights[0][tile][c + 2];
    UNROLLED(m, SLICES) if (m) added[tile][c] += weights[m][tile][c] + weights[m][tile][c + 2];
    heaviest = tile || c ? heaviest + added[tile][c] : added[tile][c];
  }
  if (ballot(heaviest > HEAVY)) UNROLLED(tile, TILES) UNROLLED(c, 2) {
    float best = scores[0][tile][c];
    UNROLLED(m, SLICES) UNROLLED(r, 2) best = fmaxf(best, scores[m][tile][2 * r + c]);
    UNROLLED(i, 3) best = fmaxf(best, shuffle_xor(best, 4 << i));
    const float raised = fmaxf(state.reference[tile][c], __fmul_rn(best, unit[tile][c]) - HEADROOM);
    const float decay = exp2_fast(state.reference[tile][c] - raised);
    state.reference[tile][c] = raised, state.total[tile][c] *= decay, added[tile][c] = 0;
    UNROLLED(group, GROUPS) UNROLLED(e, 1 + CENTRED) state.shift[tile][group][2 * e + c] *= decay;
    UNROLLED(product, NarrowValues::PRODUCTS) UNROLLED(e, 2) state.sums[tile][product][2 * e + c] *= decay;
    UNROLLED(m, SLICES) UNROLLED(r, 2)  // rounded as `raised` was, so that no score is too large to stay finite
      added[tile][c] += weights[m][tile][2 * r + c] = exp2_fast(__fmul_rn(scores[m][tile][2 * r + c], unit[tile][c]) - raised);
  }
  UNROLLED(tile, TILES) UNROLLED(c, 2) state.total[tile][c] += added[tile][c];
}

template <class Values>
DEVICE void add_values(Softmax& state, const char* values, const TokenScales (&scales)[SLICES][2], const Scores& weights) {
  u32 words[Values::COUNT][2 * SLICES];
  UNROLLED(plane, Values::COUNT) load_plane<true, Values::ROW>(words[plane], values + plane * 16);
  UNROLLED(m, SLICES) UNROLLED(group, GROUPS) {
    u32 b[TILES][2];
    UNROLLED(tile, TILES) UNROLLED(r, 2) {
      const float scale = scales[m][r].scale(1, group);
      if (CENTRED) UNROLLED(c, 2) state.shift[tile][group][2 + c] += weights[m][tile][2 * r + c] * scales[m][r].centre(1, group);
      b[tile][r] = transpose(pack<true>(weights[m][tile][2 * r] * scale, weights[m][tile][2 * r + 1] * scale));
    }
    // The middle code must meet the same rounded weights as the codes, or their rounding error would not cancel.
    const u32 middle = (__float_as_uint(-Values::MIDDLE) >> 16) * 0x10001u;
    UNROLLED(tile, TILES) mma<true>(state.shift[tile][group], middle, 0, middle, 0, b[tile][0], b[tile][1]);
    UNROLLED(plane, Values::COUNT) UNROLLED(field, Values::FIELDS) if (Values::group(plane, field) == group) {
      const u32 early = words[plane][2 * m], late = words[plane][2 * m + 1];
      UNROLLED(tile, TILES)
        mma<true>(state.sums[tile][Values::product(plane, field)], Values::codes(early, field), Values::codes(early >> 8, field),
                  Values::codes(late, field), Values::codes(late >> 8, field), b[tile][0], b[tile][1]);
    }
  }
}

// The page in `stage`, of which only tokens `begin` to `end` are history.
DEVICE void scan_page(Softmax& state, const Step& a, const Stage& shape, const char* stage, const Queries& q, int begin, int end) {
  const int g = lane_index() / 4;
  float unit[TILES][2];
  UNROLLED(tile, TILES) UNROLLED(c, 2) unit[tile][c] = SOFTCAP ? 1 : q.unit[tile][c];
  UNROLLED(part, PAGE / RUN) {
    TokenScales scales[SLICES][2];
    UNROLLED(m, SLICES) UNROLLED(r, 2) scales[m][r] = ((const TokenScales*)(stage + shape.scales()))[RUN * part + 16 * m + 8 * r + g];
    Scores scores, weights;
    with_width<KEY_BITS>(shape.widths.key, [&](auto width) {
      typedef Planes<decltype(width)::BITS> Keys;
      score_keys<Keys>(scores, stage + RUN * part * Keys::ROW, scales, q);
    });
    if (SOFTCAP) UNROLLED(m, SLICES) UNROLLED(tile, TILES) UNROLLED(i, 4)
      scores[m][tile][i] = capped(a, fmaf(scores[m][tile][i], q.unit[tile][i % 2], q.bias[tile][i % 2]));
    if (begin > 0 || end < PAGE) UNROLLED(m, SLICES) UNROLLED(r, 2) {
      const int token = RUN * part + 16 * m + 8 * r + g;
      if (token < begin || token >= end) {  // such a slot may hold anything, NaN included
        scales[m][r] = {};
        UNROLLED(tile, TILES) UNROLLED(c, 2) scores[m][tile][2 * r + c] = __uint_as_float(0xff800000);  // −∞
      }
    }
    weigh(weights, state, scores, unit);
    with_width<VALUE_BITS>(shape.widths.value, [&](auto width) {
      typedef Planes<decltype(width)::BITS> Values;
      add_values<Values>(state, stage + shape.values() + RUN * part * Values::ROW, scales, weights);
    });
  }
}
