// codec/rounding.py for sixteen rows at a time. Codes go to shared memory, one a byte.
#pragma once
#include "rows.cuh"

constexpr int CODES_STRIDE = DIM + 16, CODES_BYTES = 16 * CODES_STRIDE;
constexpr int GROUP_BLOCKS = GROUP_SIZE / 8;
constexpr float WHOLE = 12582912.f;  // 1.5·2^23: adding it rounds to an integer, which lands in the lowest bits

struct Scales {
  float scale[2][GROUPS], centre[2][GROUPS];
};

DEVICE float biased_code(float level, float top) { return fminf(fmaxf(level, 0.f), top) + WHOLE; }
DEVICE float nearest_code(float level, float top) { return biased_code(level, top) - WHOLE; }
DEVICE void keep_codes(char* codes, int block, int r, float first, float second, float top) {
  const int lane = lane_index();
  *(u16*)(codes + (lane / 4 + 8 * r) * CODES_STRIDE + 8 * block + lane % 4 * 2) =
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
DEVICE Scales round_to_range(Rows& y, char* codes, const Side& side, float top) {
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
    result.scale[r][group] = (high - low) * reciprocal(top), result.centre[r][group] = (high + low) / 2;
    const float per_level = reciprocal(fmaxf(result.scale[r][group], TINY));
    UNROLLED(n, GROUP_BLOCKS) {
      const int block = group * GROUP_BLOCKS + n;
      keep_codes(codes, block, r, (y[block][2 * r] - low) * per_level, (y[block][2 * r + 1] - low) * per_level, top);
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

// Errors reach later blocks through the tensor cores, in units of the row's largest step.
DEVICE Scales round_with_feedback(Rows& y, char* codes, const Side& side, int head, float top) {
  float step[2][GROUPS], largest[2], energy[2] = {}, overlap[2] = {};
  UNROLLED(r, 2) {
    largest[r] = 1e-10f;
    UNROLLED(group, GROUPS) {
      float squares = 0;
      UNROLLED(n, GROUP_BLOCKS) UNROLLED(e, 2) {
        const float value = y[group * GROUP_BLOCKS + n][2 * r + e];
        squares = fmaf(value, value, squares);
      }
      squares = quad_sum(squares);
      energy[r] += squares;
      step[r][group] = side.step * sqrtf(squares * (1.f / GROUP_SIZE));
      largest[r] = fmaxf(largest[r], step[r][group]);
    }
    const float shrink = reciprocal(largest[r]);
    energy[r] *= shrink * shrink;
    UNROLLED(group, GROUPS) step[r][group] = GROUPS == 1 ? 1.f : fmaxf(step[r][group] * shrink, 1e-6f);
    UNROLLED(n, BLOCKS) UNROLLED(e, 2) y[n][2 * r + e] *= shrink;
  }

  u32 errors[PAIRS][4] = {};
  UNROLLED(pair, PAIRS) {
    const uint4* columns = columns_at(side.feedback, head, pair);
    float moved[2][4];
    UNROLLED(half, 2) UNROLLED(i, 4) moved[half][i] = y[2 * pair + half][i];
    UNROLLED(k, PAIRS) if (k < pair) accumulate(moved[0], moved[1], errors[k], load(columns + k * 32));
    const u32 diagonal = load(columns + pair * 32).z;
    UNROLLED(half, 2) {
      const int block = 2 * pair + half, group = block / GROUP_BLOCKS;
      float4 weights[4];
      UNROLLED(j, 4) weights[j] = load(side.blocks + ((head * BLOCKS + block) * 4 + j) * 4 + lane_index() % 4);
      if (half) mma<false>(moved[1], errors[pair][0], errors[pair][1], 0, 0, diagonal, 0);
      float level[4];
      UNROLLED(i, 4) level[i] = fmaf(moved[half][i], GROUPS == 1 ? 1.f : reciprocal(step[i / 2][group]), top / 2);
      feed_within_block(level, weights, top);
      UNROLLED(r, 2) {
        const float first = nearest_code(level[2 * r], top), second = nearest_code(level[2 * r + 1], top);
        const float size = step[r][group];
        keep_codes(codes, block, r, level[2 * r], level[2 * r + 1], top);
        errors[pair][2 * half + r] = pack<false>((level[2 * r] - first) * size, (level[2 * r + 1] - second) * size);
        overlap[r] += size * (y[block][2 * r] * (first - top / 2) + y[block][2 * r + 1] * (second - top / 2));
      }
    }
  }

  Scales result = {};
  UNROLLED(r, 2) {
    const float gain = energy[r] * reciprocal(fmaxf(fmaxf(quad_sum(overlap[r]), energy[r] / 4), TINY));
    UNROLLED(group, GROUPS) result.scale[r][group] = gain * largest[r] * step[r][group];
  }
  return result;
}
