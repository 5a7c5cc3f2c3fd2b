// codec/rounding.py for sixteen rows at a time. Codes go to shared memory, one a byte.
#pragma once
#include "rows.cuh"

constexpr int GROUP_BLOCKS = GROUP_SIZE / 8;
constexpr float WHOLE = 12582912.f;  // 1.5·2^23: adding it rounds to an integer, which lands in the lowest bits

struct Packing {
  float4 rows[BLOCKS][32];  // each lane's `Rows`; feedback replaces them by their errors as it goes
  char codes[16][DIM + 16];
};

// One head's share of Side::feedback and Side::blocks, in global or shared memory, and its step.
constexpr int TRIANGLE = PAIRS * (PAIRS + 1) / 2 * 32, DIAGONAL = BLOCKS * 16;
struct Feedback {
  const uint4* triangle;
  const float4* diagonal;
  float step;
};
DEVICE Feedback feedback_of(const Side& side, int head) {
  return {side.feedback + head * TRIANGLE, side.blocks + head * DIAGONAL, load(side.steps + head)};
}

struct Scales {
  float scale[2][GROUPS], centre[2][GROUPS];
};

DEVICE void spread(float (&to)[4], const float4& from) { to[0] = from.x, to[1] = from.y, to[2] = from.z, to[3] = from.w; }
DEVICE float biased_code(float level, float top) { return fminf(fmaxf(level, 0.f), top) + WHOLE; }
DEVICE float nearest_code(float level, float top) { return biased_code(level, top) - WHOLE; }
DEVICE void keep_codes(Packing& memory, int block, int r, float first, float second, float top) {
  const int lane = lane_index();
  *(u16*)&memory.codes[lane / 4 + 8 * r][8 * block + lane % 4 * 2] =
      (u16)(__float_as_uint(biased_code(first, top)) + (__float_as_uint(biased_code(second, top)) << 8));
}

// Clip each row at its rank-th largest magnitude, found bit by bit: floats of one sign sort as their bits do.
DEVICE void clip(Rows& y, int rank) {
  u32 limit[2] = {};
#pragma unroll 1
  for (u32 bit = 1u << 30; bit; bit >>= 1) UNROLLED(r, 2) {
    const float trial = __uint_as_float(limit[r] | bit);
    float count[2] = {};
    UNROLLED(n, BLOCKS) UNROLLED(e, 2) count[e] += fabsf(y[n][2 * r + e]) >= trial ? 1.f : 0.f;
    if (quad_sum(count[0] + count[1]) >= rank) limit[r] |= bit;
  }
  UNROLLED(n, BLOCKS) UNROLLED(i, 4) y[n][i] = fminf(fmaxf(y[n][i], -__uint_as_float(limit[i / 2])), __uint_as_float(limit[i / 2]));
}

// minmax and absmax.
DEVICE Scales round_to_range(Packing& memory, const float (&unit)[2], const Side& side, float top) {
  Rows y;
  UNROLLED(n, BLOCKS) spread(y[n], memory.rows[n][lane_index()]);
  if (CENTRED && side.clip_rank > 1) clip(y, side.clip_rank);
  Scales result;
  UNROLLED(r, 2) UNROLLED(group, GROUPS) {
    float low = -NOTHING, high = NOTHING;
    UNROLLED(n, GROUP_BLOCKS) UNROLLED(e, 2) {
      const float value = y[group * GROUP_BLOCKS + n][2 * r + e];
      low = fminf(low, value), high = fmaxf(high, value);
    }
    low = -quad_max(-low), high = quad_max(high);
    if (!CENTRED) high = fmaxf(high, -low), low = -high;
    const float scale = (high - low) * reciprocal(top), per_level = reciprocal(fmaxf(scale, TINY));
    result.scale[r][group] = scale * unit[r], result.centre[r][group] = (high + low) / 2 * unit[r];
    UNROLLED(n, GROUP_BLOCKS) {
      const int block = group * GROUP_BLOCKS + n;
      keep_codes(memory, block, r, (y[block][2 * r] - low) * per_level, (y[block][2 * r + 1] - low) * per_level, top);
    }
  }
  return result;
}

// Error feedback among the 8 channels of a block. Lane t rounds its two, then tells the rest of its quad.
// weights[j] takes the errors of channels 2j and 2j + 1 to this lane's first channel (x, y) and second (z, w).
DEVICE void feed_within_block(float (&level)[4], const float4 (&weights)[4], float top) {
  UNROLLED(j, 4) UNROLLED(r, 2) {
    float &first = level[2 * r], &second = level[2 * r + 1];
    float e0 = first - nearest_code(first, top);
    const float moved = fmaf(weights[j].z, e0, second);
    if (j == 3) {
      second = moved;
    } else {
      const int owner = lane_index() / 4 * 4 + j;
      const float e1 = shuffle(moved - nearest_code(moved, top), owner);
      e0 = shuffle(e0, owner);
      first = fmaf(weights[j].y, e1, fmaf(weights[j].x, e0, first));
      second = fmaf(weights[j].w, e1, fmaf(weights[j].z, e0, second));
    }
  }
}

// Errors reach later blocks through the tensor cores, in units of the row's largest step. The loop stays rolled: in
// a decode step one warp runs it once, and would otherwise wait for its instructions to be fetched.
DEVICE Scales round_with_feedback(Packing& memory, const float (&unit)[2], const Feedback& feedback, float top) {
  const int lane = lane_index();
  float step[2][GROUPS] = {}, shrink[2];
  Scales result = {};
  UNROLLED(n, BLOCKS) {
    const float4 y = memory.rows[n][lane];
    step[0][n / GROUP_BLOCKS] += y.x * y.x + y.y * y.y, step[1][n / GROUP_BLOCKS] += y.z * y.z + y.w * y.w;
  }
  UNROLLED(r, 2) {
    float largest = 0;
    UNROLLED(group, GROUPS) {
      step[r][group] = feedback.step * sqrtf(quad_sum(step[r][group]) * (1.f / GROUP_SIZE));
      largest = fmaxf(largest, step[r][group]);
    }
    auto stored = [&](float size) { return unpack<true>(pack<true>(size * unit[r], 0)).x; };
    const float per_largest = reciprocal(fmaxf(stored(largest), TINY));
    shrink[r] = fminf(unit[r] * per_largest, -NOTHING);
    UNROLLED(group, GROUPS) {
      result.scale[r][group] = stored(fmaxf(step[r][group], 1e-6f * largest));
      step[r][group] = GROUPS == 1 ? 1.f : fmaxf(result.scale[r][group] * per_largest, 1e-7f);
    }
  }

  const uint4* columns = feedback.triangle + lane;
#pragma unroll 1
  for (int pair = 0; pair < PAIRS; columns += ++pair * 32) {
    float size[2], moved[2][4];
    float4 weights[2][4];
    UNROLLED(group, GROUPS) if (!group || pair >= group * GROUP_BLOCKS / 2) size[0] = step[0][group], size[1] = step[1][group];
    UNROLLED(half, 2) {
      spread(moved[half], memory.rows[2 * pair + half][lane]);
      UNROLLED(i, 4) moved[half][i] *= shrink[i / 2];
      UNROLLED(j, 4) weights[half][j] = feedback.diagonal[((2 * pair + half) * 4 + j) * 4 + lane % 4];
    }
    const u32 across = columns[pair * 32].z;  // from the pair's first block to its second
#pragma unroll 2
    for (int k = 0; k < pair; k++) {
      const uint4 earlier = *(const uint4*)&memory.rows[2 * k][lane];
      accumulate(moved[0], moved[1], {earlier.x, earlier.y, earlier.z, earlier.w}, columns[k * 32]);
    }
    u32 errors[2][2];
    UNROLLED(half, 2) {
      if (half) mma<false>(moved[1], errors[0][0], errors[0][1], 0, 0, across, 0);
      float level[4];
      UNROLLED(i, 4) level[i] = fmaf(moved[half][i], GROUPS == 1 ? 1.f : reciprocal(size[i / 2]), top / 2);
      feed_within_block(level, weights[half], top);
      UNROLLED(r, 2) {
        const float first = nearest_code(level[2 * r], top), second = nearest_code(level[2 * r + 1], top);
        keep_codes(memory, 2 * pair + half, r, level[2 * r], level[2 * r + 1], top);
        errors[half][r] = pack<false>((level[2 * r] - first) * size[r], (level[2 * r + 1] - second) * size[r]);
      }
    }
    *(uint4*)&memory.rows[2 * pair][lane] = {errors[0][0], errors[0][1], errors[1][0], errors[1][1]};
  }
  return result;
}
