// One warp rotates, quantizes and packs the keys or the values of a run of tokens in one head.
//
// The rotated vectors stay in registers, as bands of 16 in the layout of mma's result. Error feedback is a serial chain
// along each vector, so for every block of 8 channels a quad transposes its vectors, and each lane rounds a whole one:
//
//   a quad's 2·BANDS vectors  ->  levels  ->  lane t rounds vector g + 8t  ->  errors  ->  mma onto the later channels
#pragma once
#include "packing.cuh"

constexpr int BANDS = ROUNDING == FEEDBACK && KEY_DIM <= 128 ? 2 : 1;  // with one, half of the lanes round nothing
constexpr int RUN = 16 * BANDS;                                        // tokens

// The paddings avoid bank conflicts.
template <class S>
struct FeedbackMemory {
  float4 diagonal[DIAGONAL<S>];
  char codes[2][16][S::DIM + 16];
  uint4 errors[2][4][10];  // [half][t][g]: a lane's errors in each block of a pair, in fp16
  float2 levels[4][33];    // [j][lane]: channels 2j and 2j + 1 of its vector
};
template <class S>
union alignas(16) WarpMemory {
  char inputs[RUN][S::VECTOR_BYTES + 16];
  FeedbackMemory<S> feedback;
  Packing<S> range;
};

// Start to copy the run from token `first` on. Rows past the last token repeat it.
template <class S>
DEVICE void fetch_inputs(WarpMemory<S>& memory, const Tokens& input, int head, int first, int count) {
  const int chunk = lane_index() % 8;
  UNROLLED(i, RUN / 4) {
    const int row = 4 * i + lane_index() / 8;
    const char* from = vector_of(input, min(first + row, count - 1), head) + 16 * chunk;
    UNROLLED(line, (S::BLOCKS + 7) / 8) {
      if (S::BLOCKS % 8 == 0 || 8 * line + chunk < S::BLOCKS)
        cp_async_16(memory.inputs[row] + 16 * chunk + 128 * line, from + 128 * line);
    }
  }
  cp_async_commit();
}
DEVICE void await_inputs() {
  cp_async_wait<0>();
  sync_warp();
}

template <class S>
DEVICE void prefetch_codec(const Side& side, int head) {
  prefetch_mean<S>(side, head);
  prefetch_matrix<S>(side.forward, head);
  if (ROUNDING == FEEDBACK) prefetch_feedback<S>(side, head);
}

// One band of the inputs, less the mean. Its `unit` is that of the rotated vectors. A NaN or infinity makes it NaN, and
// so the stored scale, so that a broken model is not masked.
template <class S>
DEVICE Fp16Vectors<S::PAIRS> centre_band(const WarpMemory<S>& memory, int band, const Side& side, int head) {
  Vectors<S> x;
  UNROLLED(k, S::PAIRS) {
    u32 pairs[4];
    ldmatrix<false>(pairs, memory.inputs[16 * band + lane_index() % 16] + lane_index() / 16 * 16 + 32 * k);
    UNROLLED(i, 4) set_pair(x[2 * k + i / 2], i % 2, unpack<BF16>(pairs[i]));
  }
  if (side.mean) {
    UNROLLED(n, S::BLOCKS) {
      const float2 mean = mean_at<S>(side, head, n);
      UNROLLED(i, 4) x[n][i] -= i % 2 ? mean.y : mean.x;
    }
  }
  auto fp16 = to_fp16(x);
  UNROLLED(r, 2) fp16.unit[r] = fp16.unit[r] * side.forward.unit + quad_sum(poison_of(x, r));
  return fp16;
}

// `use(band, n, y)` gets each rotated block. It is in the band's `unit`, so that the sum of squares cannot overflow.
template <class S, class Use>
DEVICE void rotate_bands(const Fp16Vectors<S::PAIRS> (&x)[BANDS], const Matrix& matrix, int head, Use use) {
  if (matrix.fragments) {
    const uint4* own = fragments_of<S>(matrix, head) + lane_index();
    UNROLLED(pair, S::PAIRS) {
      Columns<S> columns;
      UNROLLED(k, S::PAIRS) columns.b[k] = load(own + 32 * (pair * S::PAIRS + k));
      UNROLLED(band, BANDS) {
        float y[2][4];
        multiply(y[0], y[1], x[band], columns);
        UNROLLED(half, 2) use(band, 2 * pair + half, y[half]);
      }
    }
  } else {
    UNROLLED(i, BANDS * S::BLOCKS) {
      const int band = i / S::BLOCKS, n = i % S::BLOCKS;
      float y[4];
      UNROLLED(r, 2) set_pair(y, r, unpack<false>(x[band].a[n / 2][n % 2 * 2 + r]));
      use(band, n, y);
    }
  }
}

// Quantize one half of a pair, which is at the front of y, with error feedback among its 8 channels. `size` is the span
// of the levels of this lane's own vector.
template <class S>
DEVICE void round_block(FeedbackMemory<S>& memory, const Vectors<S> (&y)[BANDS], int pair, int half, float size,
                        float top) {
  const int lane = lane_index(), g = lane / 4, t = lane % 4, block = 2 * pair + half;
  UNROLLED(i, 2 * BANDS) memory.levels[t][4 * g + i] = {y[i / 2][half][i % 2 * 2], y[i / 2][half][i % 2 * 2 + 1]};
  sync_warp();
  float2 level[4];
  UNROLLED(j, 4) {
    const float2 moved = memory.levels[j][lane];
    level[j] = {fmaf(moved.x, reciprocal(size), 0.5f), fmaf(moved.y, reciprocal(size), 0.5f)};
  }
  u32 own[4], codes[4];
  UNROLLED(j, 4) {
    const float4* weights = memory.diagonal + (4 * block + j) * 4;  // as in `feed_within_block`
    const float first = error_of(level[j].x, top);
    level[j].y = fmaf(weights[j].z, first, level[j].y);
    const float second = error_of(level[j].y, top);
    UNROLLED(later, 4) {
      if (later <= j) continue;
      const float4 to = weights[later];
      level[later].x = fmaf(to.y, second, fmaf(to.x, first, level[later].x));
      level[later].y = fmaf(to.w, second, fmaf(to.z, first, level[later].y));
    }
    own[j] = pack<false>(first * size, second * size);
    codes[j] = two_codes(level[j].x, level[j].y, top);
  }
  memory.errors[half][t][g] = {own[0], own[1], own[2], own[3]};
  ((uint2*)memory.codes[t / 2][t % 2 * 8 + g])[block] = {permute(codes[0], codes[1], 0x5410),
                                                         permute(codes[2], codes[3], 0x5410)};
  sync_warp();
}

// A band's errors in the latest pair, as an mma fragment.
template <class S>
DEVICE void load_errors(u32 (&errors)[4], const FeedbackMemory<S>& memory, int band) {
  const int lane = lane_index();
  ldmatrix<false>(errors, &memory.errors[lane / 16][2 * band + lane / 8 % 2][lane % 8]);
}

// Each iteration quantizes the first 16 channels of y, adds their errors to the rest, and moves those to the front.
// So the loop needs no unrolling, with which the warp would stall on instruction fetches.
template <class S>
DEVICE void round_with_feedback(Scales<S> (&scales)[BANDS], FeedbackMemory<S>& memory, Vectors<S> (&y)[BANDS],
                                const Fp16Vectors<S::PAIRS> (&x)[BANDS], const Feedback& feedback, float top) {
  float sizes[S::GROUPS];  // of the vector that this lane rounds
  UNROLLED(band, BANDS) {
    auto block = [&](int n) { return float4{y[band][n][0], y[band][n][1], y[band][n][2], y[band][n][3]}; };
    const Steps<S> steps = choose_steps(scales[band], block, x[band].unit, feedback.step);
    UNROLLED(i, 4 * S::BLOCKS) y[band][i / 4][i % 4] *= steps.shrink[i % 4 / 2];
    UNROLLED(i, 2 * S::GROUPS) {
      if ((band == 0 && i % 2 == 0) || lane_index() % 4 == 2 * band + i % 2) sizes[i / 2] = steps.size[i % 2][i / 2];
    }
  }
  cp_async_wait<0>();  // for `diagonal`
#pragma unroll 1
  for (int pair = 0; pair < S::PAIRS; pair++) {
    const uint4* column = columns_to(feedback, pair) + 32 * pair;
    const u32 across = load(column).z;
    uint4 columns[S::PAIRS];  // from this pair to each later one
    UNROLLED(k, S::PAIRS - 1) {
      column += 32u * (pair + k + 1);
      if (pair < S::PAIRS - 1 - k) columns[k] = load(column);
    }
    float size;
    UNROLLED(group, S::GROUPS) {
      if (group == 0 || pair >= group * S::GROUP_SIZE / 16) size = sizes[group] * top;
    }
    u32 errors[BANDS][4];
    round_block(memory, y, pair, 0, size, top);
    UNROLLED(band, BANDS) {
      load_errors(errors[band], memory, band);
      mma<false>(y[band][1], errors[band][0], errors[band][1], 0, 0, across, 0);
    }
    round_block(memory, y, pair, 1, size, top);
    UNROLLED(band, BANDS) load_errors(errors[band], memory, band);
    UNROLLED(k, S::PAIRS - 1) {
      if (pair >= S::PAIRS - 1 - k) break;
      UNROLLED(band, BANDS) {
        UNROLLED(i, 8) y[band][2 * k + i / 4][i % 4] = y[band][2 * k + 2 + i / 4][i % 4];
        accumulate(y[band][2 * k], y[band][2 * k + 1], errors[band], columns[k]);
      }
    }
  }
}

// Write the run that `fetch_inputs` has asked for, whose first `count` tokens exist. Lane i has token i's `slot`.
template <class S>
DEVICE void write_run(WarpMemory<S>& memory, const Layer& layer, int side, int head, int slot, int count) {
  const Side& codec = layer.sides[side];
  const float top = top_code(layer, side, head);
  await_inputs();
  Fp16Vectors<S::PAIRS> x[BANDS];
  UNROLLED(band, BANDS) x[band] = centre_band(memory, band, codec, head);
  sync_warp();
  Scales<S> scales[BANDS] = {};
  if constexpr (ROUNDING == FEEDBACK) {
    const Feedback feedback = feedback_of<S>(codec, head);
    UNROLLED(i, DIAGONAL<S> / 32)
      cp_async_16(memory.feedback.diagonal + lane_index() + 32 * i, feedback.diagonal + lane_index() + 32 * i);
    cp_async_commit();
    Vectors<S> y[BANDS];
    rotate_bands<S>(x, codec.forward, head, [&](int band, int n, const float (&block)[4]) {
      UNROLLED(i, 4) y[band][n][i] = block[i];
    });
    round_with_feedback(scales, memory.feedback, y, x, feedback, top);
  } else {
    rotate_bands<S>(x, codec.forward, head, [&](int, int n, const float (&y)[4]) {
      memory.range.vectors[n][lane_index()] = {y[0], y[1], y[2], y[3]};
    });
    scales[0] = round_to_range(memory.range, x[0].unit, codec, top);
    sync_warp();
  }
  bool used[BANDS][2];
  int slots[BANDS][2];
  UNROLLED(i, 2 * BANDS) {
    used[i / 2][i % 2] = 8 * i + lane_index() / 4 < count;
    slots[i / 2][i % 2] = shuffle(slot, 8 * i + lane_index() / 4);
  }
  with_width<S, KEY_BITS == VALUE_BITS ? KEY_BITS : 0>(widths_of(layer, head).of(side), [&](auto width) {
    UNROLLED(band, BANDS) {
      const auto* codes = ROUNDING == FEEDBACK ? memory.feedback.codes[band] : memory.range.codes;
      store_codes<1>(codes, width.BITS, scales[band], layer, side, head, used[band], slots[band], 0);
    }
  });
}
