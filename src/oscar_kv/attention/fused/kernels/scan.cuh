// The inner loop: one warp attends over pages of codes.
//
// Codes go to the tensor cores as they are. Masked out of the low byte of a half-word, field f of a byte is already
// the float code·2^(f·bits)·2^-24 in fp16, or ·2^-133 in bf16, so one AND unpacks two codes. The queries (keys) or
// the sums (values) undo the factor, and scales apply to scores and weights, never to codes. Keys use fp16 for its
// precision, values bf16 for its range. Tokens are the rows of a product and query heads its columns.
#pragma once
#include "step.cuh"

constexpr int TILES = (QUERIES + 7) / 8;  // of 8 query heads
constexpr float HEADROOM = 60;            // weights are about 2^60, which lifts products with codes into fp32's range
constexpr float SLACK = 8;                // a score may pass the reference by this much before the sums are rescaled

// In shared memory, a side's codes lie in planes of 16 bytes a token, which ldmatrix reads without bank conflicts.
template <int BITS_> struct Planes {
  static constexpr int BITS = BITS_, BYTES = DIM * BITS / 8, FIELDS = 8 / BITS, COUNT = (BYTES + 15) / 16;
  static constexpr int STRIDE = PAGE * 16 + (COUNT == 1 ? 0 : COUNT == 2 ? 64 : COUNT <= 4 ? 32 : 16), SIZE = COUNT * STRIDE;
  static constexpr float MIDDLE = ((1 << BITS) - 1) / 2.f;

  static DEVICE int channel(int plane, int field) { return field * BYTES + 16 * plane; }
  static DEVICE int group(int plane, int field) { return channel(plane, field) / GROUP_SIZE; }
  static DEVICE u32 codes(u32 word, int field) { return word & (((1u << BITS) - 1) * 0x10001u << field * BITS); }
  static DEVICE float shrink(int field) { return 1.f / (1 << field * BITS); }

  static DEVICE void fetch(char* to, const char* from) {
    constexpr u32 PIECE = BYTES % 16 ? 4 : 16, PIECES = BYTES / PIECE;
    const u32 lane = lane_index();
    auto place = [](u32 piece) { return (int)(piece % PIECES * PIECE / 16 * STRIDE + piece / PIECES * 16 + piece % PIECES * PIECE % 16); };
    from += lane * PIECE;
    UNROLLED(i, 2 * PIECES) {
      // Where a row's pieces divide the warp, one address serves all turns.
      char* target = 32 % PIECES ? to + place(i * 32 + lane) : to + place(lane) + place(i * 32);
      if (PIECE == 16) copy_16(target, from + i * 32 * 16);
      else copy_4(target, from + i * 32 * 4);
    }
  }
};
typedef Planes<KEY_BITS> Keys;
typedef Planes<VALUE_BITS> Values;
constexpr int STAGE_SCALES = Keys::SIZE + Values::SIZE, STAGE_BYTES = STAGE_SCALES + PAGE * SCALES * 4;

DEVICE void fetch_page(char* stage, const char* page) {
  Keys::fetch(stage, page);
  Values::fetch(stage + Keys::SIZE, page + PAGE * KEY_BYTES);
  UNROLLED(i, (SCALES + 1) / 2) {
    const int at = (i * 32 + lane_index()) * 16;
    if (at < PAGE * SCALES * 4) copy_16(stage + STAGE_SCALES + at, page + SCALES_AT + at);
  }
}

struct alignas(SCALES >= 4 ? 16 : SCALES * 4) TokenScales {
  u32 words[SCALES];
  DEVICE float at(int index) const { return index % 2 ? unpack<true>(words[index / 2]).y : unpack<true>(words[index / 2]).x; }
  DEVICE float scale(int side, int group) const { return at(side * SCALES + group * (1 + CENTRED)); }
  DEVICE float centre(int side, int group) const { return at(side * SCALES + group * 2 + 1); }
};

// The queries in the stored basis. [tile][c] is head 8·tile + 2t + c, as in a product's result.
struct Queries {
  u32 b[TILES][Keys::COUNT][Keys::FIELDS][2];
  float sum[TILES][GROUPS][2];  // of each group's channels, times 2^-24 like a product with codes
  float unit[TILES][2], bias[TILES][2];
};

struct Softmax {
  float sums[TILES][Values::COUNT][Values::FIELDS][4];
  float shift[TILES][GROUPS][4];  // added to every channel of a group: [c] for the middle code, [2 + c] for centres
  float reference[TILES][2], total[TILES][2];
};

// [m][tile][2r + c] is token 16m + 8r + g of the 32.
typedef float Scores[2][TILES][4];

DEVICE void score_keys(Scores& scores, const char* keys, const TokenScales (&scales)[2][2], const Queries& q) {
  u32 words[Keys::COUNT][4];
  UNROLLED(plane, Keys::COUNT) load_matrices<false>(words[plane], keys + plane * Keys::STRIDE + lane_index() * 16);
  UNROLLED(group, GROUPS) {
    Scores dots;
    UNROLLED(m, 2) UNROLLED(tile, TILES) UNROLLED(i, 4) dots[m][tile][i] = -Keys::MIDDLE * q.sum[tile][group][i % 2];
    UNROLLED(plane, Keys::COUNT) UNROLLED(field, Keys::FIELDS) if (Keys::group(plane, field) == group) UNROLLED(m, 2) {
      const u32 upper = words[plane][2 * m], lower = words[plane][2 * m + 1];
      UNROLLED(tile, TILES)
        mma<false>(dots[m][tile], Keys::codes(upper, field), Keys::codes(lower, field), Keys::codes(upper >> 8, field),
                   Keys::codes(lower >> 8, field), q.b[tile][plane][field][0], q.b[tile][plane][field][1]);
    }
    UNROLLED(m, 2) UNROLLED(tile, TILES) UNROLLED(i, 4) {
      const TokenScales& token = scales[m][i / 2];
      float& score = scores[m][tile][i];
      score = group ? fmaf(dots[m][tile][i], token.scale(0, group), score) : dots[m][tile][i] * token.scale(0, group);
      if (CENTRED) score = fmaf(token.centre(0, group), q.sum[tile][group][i % 2], score);
    }
  }
}

DEVICE void raise_reference(Softmax& state, const Scores& scores) {
  float best[TILES][2];
  bool passed = false;
  UNROLLED(tile, TILES) UNROLLED(c, 2) {
    best[tile][c] = fmaxf(fmaxf(scores[0][tile][c], scores[0][tile][c + 2]), fmaxf(scores[1][tile][c], scores[1][tile][c + 2]));
    passed |= best[tile][c] - state.reference[tile][c] > HEADROOM + SLACK;
  }
  if (!ballot(passed)) return;  // the usual case after the first tokens
  UNROLLED(tile, TILES) UNROLLED(c, 2) {
    UNROLLED(i, 3) best[tile][c] = fmaxf(best[tile][c], shuffle_xor(best[tile][c], 4 << i));
    const float raised = fmaxf(state.reference[tile][c], best[tile][c] - HEADROOM);
    const float decay = exp2_fast(state.reference[tile][c] - raised);
    state.reference[tile][c] = raised, state.total[tile][c] *= decay;
    UNROLLED(group, GROUPS) UNROLLED(e, 1 + CENTRED) state.shift[tile][group][2 * e + c] *= decay;
    UNROLLED(plane, Values::COUNT) UNROLLED(field, Values::FIELDS) UNROLLED(e, 2) state.sums[tile][plane][field][2 * e + c] *= decay;
  }
}

DEVICE void add_values(Softmax& state, const char* values, const TokenScales (&scales)[2][2], const Scores& weights) {
  u32 words[Values::COUNT][4];
  UNROLLED(plane, Values::COUNT) load_matrices<true>(words[plane], values + plane * Values::STRIDE + lane_index() * 16);
  UNROLLED(m, 2) UNROLLED(group, GROUPS) {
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
        mma<true>(state.sums[tile][plane][field], Values::codes(early, field), Values::codes(early >> 8, field),
                  Values::codes(late, field), Values::codes(late >> 8, field), b[tile][0], b[tile][1]);
    }
  }
}

// The page in `stage`, of which only tokens `begin` to `end` are history.
DEVICE void scan_page(Softmax& state, const Step& a, const char* stage, const Queries& q, int begin, int end) {
  const int g = lane_index() / 4;
  UNROLLED(half, 2) {
    TokenScales scales[2][2];
    UNROLLED(m, 2) UNROLLED(r, 2) scales[m][r] = ((const TokenScales*)(stage + STAGE_SCALES))[32 * half + 16 * m + 8 * r + g];
    Scores scores;
    score_keys(scores, stage + half * 32 * 16, scales, q);
    UNROLLED(m, 2) UNROLLED(tile, TILES) UNROLLED(i, 4) {
      float& score = scores[m][tile][i];
      score = SOFTCAP ? capped(a, fmaf(score, q.unit[tile][i % 2], q.bias[tile][i % 2])) : __fmul_rn(score, q.unit[tile][i % 2]);
    }
    if (begin > 0 || end < PAGE) UNROLLED(m, 2) UNROLLED(r, 2) {
      const int token = 32 * half + 16 * m + 8 * r + g;
      if (token < begin || token >= end) {  // such a slot may hold anything, NaN included
        scales[m][r] = {};
        UNROLLED(tile, TILES) UNROLLED(c, 2) scores[m][tile][2 * r + c] = 2 * NOTHING;
      }
    }
    raise_reference(state, scores);
    UNROLLED(m, 2) UNROLLED(tile, TILES) UNROLLED(i, 4) {
      scores[m][tile][i] = exp2_fast(scores[m][tile][i] - state.reference[tile][i % 2]);
      state.total[tile][i % 2] += scores[m][tile][i];
    }
    add_values(state, stage + Keys::SIZE + half * 32 * 16, scales, scores);
  }
}
