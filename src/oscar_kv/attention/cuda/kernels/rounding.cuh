// The quantizers of codec/rounding.py, for 16 vectors at a time. Codes go to shared memory, one a byte.
#pragma once
#include "vectors.cuh"

template <class S>
struct Packing {
  float4 vectors[S::BLOCKS][32];  // each lane's `Vectors`; error feedback overwrites them with their errors
  char codes[16][S::DIM + 16];
};

// The lengths of one head's Side::feedback and Side::blocks.
template <class S>
constexpr int TRIANGLE = S::PAIRS * (S::PAIRS + 1) / 2 * 32;
template <class S>
constexpr int DIAGONAL = S::BLOCKS * 16;
struct Feedback {
  const uint4* triangle;
  const float4* diagonal;
  float step;
};
template <class S>
DEVICE Feedback feedback_of(const Side& side, int head) {
  return {side.feedback + head * TRIANGLE<S>, side.blocks + head * DIAGONAL<S>, load(side.steps + head)};
}
template <class S>
DEVICE void prefetch_feedback(const Side& side, int head) {
  const Feedback feedback = feedback_of<S>(side, head);
  prefetch(feedback.triangle, TRIANGLE<S> * sizeof(uint4));
  prefetch(feedback.diagonal, DIAGONAL<S> * sizeof(float4));
}

template <class S>
struct Scales {
  float scale[2][S::GROUPS], centre[2][S::GROUPS];
};

// A level is 0 at the lowest code and 1 at the highest, `top`, so that clamping is a free saturation.
DEVICE float biased_code(float level, float top) { return fmaf(__saturatef(level), top, WHOLE); }
DEVICE float error_of(float level, float top) { return fmaf(biased_code(level, top) - WHOLE, -reciprocal(top), level); }
// In the two lowest bytes.
DEVICE u32 two_codes(float first, float second, float top) {
  return __float_as_uint(biased_code(first, top)) + (__float_as_uint(biased_code(second, top)) << 8);
}
template <class S>
DEVICE void keep_codes(Packing<S>& memory, int block, int r, float first, float second, float top) {
  const int lane = lane_index();
  const u32 both = two_codes(first, second, top);
  *(u16*)&memory.codes[lane / 4 + 8 * r][8 * block + lane % 4 * 2] = (u16)both;
}

// A lane's `Vectors`: in registers, or in shared memory for wide builds.
template <class S>
struct Rotated {
  typedef float Block[4];
  Packing<S>& memory;
  Block held[WIDE ? 1 : S::BLOCKS];

  DEVICE Rotated(Packing<S>& memory) : memory(memory) {
    if (!WIDE)
      UNROLLED(n, S::BLOCKS) spread(held[n], memory.vectors[n][lane_index()]);
  }
  DEVICE Block& operator[](int n) { return WIDE ? *(Block*)&memory.vectors[n][lane_index()] : held[n]; }
};

// Clip each vector at its rank-th largest magnitude, found bit by bit: floats of one sign sort as their bits do.
template <class S>
DEVICE void clip(Rotated<S>& y, int rank) {
  u32 limit[2] = {};
#pragma unroll 1
  for (u32 bit = 1u << 30; bit; bit >>= 1) {
    UNROLLED(r, 2) {
      const float trial = __uint_as_float(limit[r] | bit);
      float count[2] = {};
      UNROLLED(n, S::BLOCKS) {
        UNROLLED(e, 2) count[e] += fabsf(y[n][2 * r + e]) >= trial ? 1.f : 0.f;
      }
      if (quad_sum(count[0] + count[1]) >= rank) limit[r] |= bit;
    }
  }
  UNROLLED(i, 4) {
    const float bound = __uint_as_float(limit[i / 2]);
    UNROLLED(n, S::BLOCKS) y[n][i] = fminf(fmaxf(y[n][i], -bound), bound);
  }
}

// The minmax and absmax quantizers.
template <class S>
DEVICE Scales<S> round_to_range(Packing<S>& memory, const float (&unit)[2], const Side& side, float top) {
  constexpr int GROUP_BLOCKS = S::GROUP_SIZE / 8;
  Rotated<S> y(memory);
  if (CENTRED && side.clip_rank > 1) clip(y, side.clip_rank);
  Scales<S> result;
  UNROLLED(r, 2) {
    UNROLLED(group, S::GROUPS) {
      const int first = group * GROUP_BLOCKS;
      float low = -LOG_ZERO, high = LOG_ZERO;
      UNROLLED(n, GROUP_BLOCKS) {
        low = fminf(low, fminf(y[first + n][2 * r], y[first + n][2 * r + 1]));
        high = fmaxf(high, fmaxf(y[first + n][2 * r], y[first + n][2 * r + 1]));
      }
      low = -quad_max(-low);
      high = quad_max(high);
      if (!CENTRED) {
        high = fmaxf(high, -low);
        low = -high;
      }
      const float scale = (high - low) * reciprocal(top);
      const float per_level = reciprocal(fmaxf(high - low, TINY));
      result.scale[r][group] = scale * unit[r];
      result.centre[r][group] = (high + low) / 2 * unit[r];
      UNROLLED(n, GROUP_BLOCKS) {
        const float (&block)[4] = y[first + n];
        keep_codes(memory, first + n, r, (block[2 * r] - low) * per_level, (block[2 * r + 1] - low) * per_level, top);
      }
    }
  }
  return result;
}

// Error feedback among the 8 channels of a block. Lane t rounds its two, then tells the rest of its quad.
// weights[j] takes the errors of channels 2j and 2j + 1 to this lane's first channel (x, y) and second (z, w).
DEVICE void feed_within_block(float (&level)[4], const float4 (&weights)[4], float top) {
  UNROLLED(j, 4) {
    UNROLLED(r, 2) {
      float &first = level[2 * r], &second = level[2 * r + 1];
      const float own_error = error_of(first, top);
      const float moved = fmaf(weights[j].z, own_error, second);
      if (j == 3) {
        second = moved;
      } else {
        const int owner = lane_index() / 4 * 4 + j;
        const float second_error = shuffle(error_of(moved, top), owner);
        const float first_error = shuffle(own_error, owner);
        first = fmaf(weights[j].y, second_error, fmaf(weights[j].x, first_error, first));
        second = fmaf(weights[j].w, second_error, fmaf(weights[j].z, first_error, second));
      }
    }
  }
}

// Error feedback works in units of a vector's largest quantization step.
template <class S>
struct Steps {
  float shrink[2];           // takes the rotated vectors to those units
  float size[2][S::GROUPS];  // each group's step in them
};
// `block(n)` gives this lane's part of the rotated vectors' block n.
template <class S, class Block>
DEVICE Steps<S> choose_steps(Scales<S>& scales, Block block, const float (&unit)[2], float step) {
  float squares[2][S::GROUPS] = {};
  UNROLLED(n, S::BLOCKS) {
    const float4 y = block(n);
    squares[0][8 * n / S::GROUP_SIZE] += y.x * y.x + y.y * y.y;
    squares[1][8 * n / S::GROUP_SIZE] += y.z * y.z + y.w * y.w;
  }
  Steps<S> steps;
  UNROLLED(r, 2) {
    float wanted[S::GROUPS], largest = 0;
    UNROLLED(group, S::GROUPS) {
      wanted[group] = step * sqrtf(quad_sum(squares[r][group]) * (1.f / S::GROUP_SIZE));
      largest = fmaxf(largest, wanted[group]);
    }
    auto stored = [&](float size) { return unpack<true>(pack<true>(size * unit[r], 0)).x; };
    const float per_largest = reciprocal(fmaxf(stored(largest), TINY));
    steps.shrink[r] = fminf(unit[r] * per_largest, -LOG_ZERO);
    UNROLLED(group, S::GROUPS) {
      scales.scale[r][group] = stored(fmaxf(wanted[group], 1e-6f * largest));
      steps.size[r][group] = S::GROUPS == 1 ? 1.f : fmaxf(scales.scale[r][group] * per_largest, 1e-7f);
    }
  }
  return steps;
}

// Error feedback quantizes 16 channels at a time, after an mma has added the errors of all earlier channels.
template <class S>
struct Pair {
  int index;
  float size[2], moved[2][4];
  float4 weights[2][4];

  DEVICE Pair(int index, const Packing<S>& memory, const Steps<S>& steps, const Feedback& feedback, float top)
      : index(index) {
    UNROLLED(group, S::GROUPS) {
      if (group == 0 || index >= group * S::GROUP_SIZE / 16)
        UNROLLED(r, 2) size[r] = steps.size[r][group] * top;
    }
    UNROLLED(half, 2) {
      spread(moved[half], memory.vectors[2 * index + half][lane_index()]);
      UNROLLED(i, 4) moved[half][i] *= steps.shrink[i / 2];
      UNROLLED(j, 4) weights[half][j] = feedback.diagonal[((2 * index + half) * 4 + j) * 4 + lane_index() % 4];
    }
  }
  DEVICE void take_errors(const Packing<S>& memory, int earlier, const uint4& column) {
    const uint4 errors = *(const uint4*)&memory.vectors[2 * earlier][lane_index()];
    accumulate(moved[0], moved[1], {errors.x, errors.y, errors.z, errors.w}, column);
  }
  // Quantize both blocks. `across` is the fragment that feeds the first block's errors to the second.
  DEVICE void round(Packing<S>& memory, u32 across, float top) {
    u32 errors[2][2];
    UNROLLED(half, 2) {
      if (half) mma<false>(moved[1], errors[0][0], errors[0][1], 0, 0, across, 0);
      float level[4];
      UNROLLED(i, 4) level[i] = fmaf(moved[half][i], reciprocal(size[i / 2]), 0.5f);
      feed_within_block(level, weights[half], top);
      UNROLLED(r, 2) {
        const float first = error_of(level[2 * r], top);
        const float second = error_of(level[2 * r + 1], top);
        keep_codes(memory, 2 * index + half, r, level[2 * r], level[2 * r + 1], top);
        errors[half][r] = pack<false>(first * size[r], second * size[r]);
      }
    }
    *(uint4*)&memory.vectors[2 * index][lane_index()] = {errors[0][0], errors[0][1], errors[1][0], errors[1][1]};
  }
};
// This lane's fragments of the feedback matrix's columns for one pair: [32k] takes pair k's errors to it.
DEVICE const uint4* columns_to(const Feedback& feedback, int pair) {
  return feedback.triangle + pair * (pair + 1) * 16 + lane_index();
}
