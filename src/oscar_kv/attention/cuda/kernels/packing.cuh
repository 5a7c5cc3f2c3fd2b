// Rotate, quantize and pack the keys or the values of 16 tokens in one head, by one warp.
// token[r] is the input index of a quad's vector r, and slot[r] is its slot in the pool if used[r].
#pragma once
#include "rounding.cuh"

// Rotate the vectors into `memory`. They are left divided by `unit`, so that the sum of their squares cannot overflow.
template <class S>
DEVICE void rotate_vectors(Packing<S>& memory, float (&unit)[2], const Side& side, const Tokens& input, int head,
                           const int (&token)[2], const bool (&used)[2]) {
  Vectors<S> x;
  UNROLLED(r, 2) load_vector(x, r, vector_of(input, token[r], head), used[r]);
  if (side.mean) {
    UNROLLED(n, S::BLOCKS) {
      const float2 mean = mean_at<S>(side, head, n);
      UNROLLED(i, 4) x[n][i] -= i % 2 ? mean.y : mean.x;
    }
  }
  const auto fp16 = to_fp16(x);
  // A NaN or infinity in the input makes the stored scale NaN, so that a broken model is not masked.
  UNROLLED(r, 2) unit[r] = fp16.unit[r] * side.forward.unit + quad_sum(poison_of(x, r));
  if (side.forward.fragments) {
#pragma unroll 2
    for (int pair = 0; pair < S::PAIRS; pair++) {
      float y[2][4];
      multiply(y[0], y[1], fp16, load_columns<S>(side.forward, head, pair));
      UNROLLED(half, 2)
        memory.vectors[2 * pair + half][lane_index()] = {y[half][0], y[half][1], y[half][2], y[half][3]};
    }
  } else {
    UNROLLED(n, S::BLOCKS) {
      const float2 upper = unpack<false>(fp16.a[n / 2][n % 2 * 2]);
      const float2 lower = unpack<false>(fp16.a[n / 2][n % 2 * 2 + 1]);
      memory.vectors[n][lane_index()] = {upper.x, upper.y, lower.x, lower.y};
    }
  }
}

// Pack and store the codes, shared among SHARERS warps of which this is number `own`. The first also stores the scales.
template <int SHARERS, class S>
DEVICE void store_codes(const Packing<S>& memory, const Scales<S>& scales, const Layer& layer, int side, int head,
                        const bool (&used)[2], const int (&slot)[2], int own) {
  const Widths widths = widths_of(layer, head);
  const int g = lane_index() / 4, t = lane_index() % 4;
  const int bits = widths.of(side);
  const int bytes = S::DIM * bits / 8;
  UNROLLED(r, 2) {
    if (!used[r]) continue;
    char* page = page_of(layer, slot[r], head);
    const char* codes = memory.codes[g + 8 * r];
#pragma unroll(SHARERS > 1 ? 1 : 4)
    for (int at = 16 * own + 4 * t; at < bytes; at += 16 * SHARERS) {
      u32 word = 0;
      UNROLLED(field, 8) {
        if (field * bits < 8) word |= *(const u32*)(codes + field * bytes + at) << field * bits;
      }
      *(u32*)(codes_in(page, widths, slot[r], side) + at) = word;
    }
    if (t || own) continue;
    u16* to = scales_in(page, widths, slot[r], side);
    UNROLLED(group, S::GROUPS) {
      const u32 both = pack<true>(scales.scale[r][group], scales.centre[r][group]);
      if (CENTRED)
        ((u32*)to)[group] = both;
      else
        to[group] = (u16)both;
    }
  }
}

DEVICE float top_code(const Layer& layer, int side, int head) { return (1 << widths_of(layer, head).of(side)) - 1; }

// Quantize the rotated vectors and store them.
template <class S>
DEVICE void write_codes(Packing<S>& memory, const float (&unit)[2], const Layer& layer, int side, int head,
                        const bool (&used)[2], const int (&slot)[2]) {
  const float top = top_code(layer, side, head);
  const Side& codec = layer.sides[side];
  const Scales<S> scales = ROUNDING == FEEDBACK ? round_with_feedback(memory, unit, feedback_of<S>(codec, head), top)
                                                : round_to_range(memory, unit, codec, top);
  sync_warp();
  store_codes<1>(memory, scales, layer, side, head, used, slot, 0);
}
