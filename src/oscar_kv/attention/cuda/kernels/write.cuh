// Rotate, round and pack the keys, or the values, of sixteen tokens in one head.
// token[r] is a lane's row g + 8r in the input, and slot[r] is where that goes if it is used.
#pragma once
#include "rounding.cuh"

// SHARERS warps, of which this is number `own`, leave the rotated rows in `memory`. They are in units of `unit`, and
// small enough that their squares can be summed.
template <int SHARERS>
DEVICE void rotate_rows(Packing& memory, float (&unit)[2], const Side& side, const Tokens& input, int head,
                        const int (&token)[2], const bool (&used)[2], int own) {
  Rows x;
  UNROLLED(r, 2) load_row(x, r, row_of(input, token[r], head), used[r]);
  if (side.mean) UNROLLED(n, BLOCKS) {
    const float2 mean = mean_at(side, head, n);
    UNROLLED(r, 2) x[n][2 * r] -= mean.x, x[n][2 * r + 1] -= mean.y;
  }
  const Narrow rows = narrow(x);
  UNROLLED(r, 2) {
    float poison = 0;  // NaN if the row is not finite; it reaches the scales, so that a broken model is not masked
    UNROLLED(n, BLOCKS) UNROLLED(e, 2) poison = fmaf(x[n][2 * r + e], 0, poison);
    unit[r] = rows.unit[r] * side.forward.unit + quad_sum(poison);
  }
  if (side.forward.fragments) {
#pragma unroll 2
    for (int pair = own; pair < PAIRS; pair += SHARERS) {
      float y[2][4];
      multiply(y[0], y[1], rows, load_columns(side.forward, head, pair));
      UNROLLED(half, 2) memory.rows[2 * pair + half][lane_index()] = {y[half][0], y[half][1], y[half][2], y[half][3]};
    }
  } else if (own == 0) {
    UNROLLED(n, BLOCKS) {
      const float2 upper = unpack<false>(rows.a[n / 2][n % 2 * 2]), lower = unpack<false>(rows.a[n / 2][n % 2 * 2 + 1]);
      memory.rows[n][lane_index()] = {upper.x, upper.y, lower.x, lower.y};
    }
  }
}

// One warp rounds the rotated rows and stores them.
DEVICE void write_codes(Packing& memory, const float (&unit)[2], const Layer& layer, int which, int head,
                        const Feedback& feedback, const bool (&used)[2], const int (&slot)[2]) {
  const Side& side = layer.sides[which];
  const Widths widths = widths_of(layer, head);
  const int lane = lane_index(), bits = widths.of(which), bytes = DIM * bits / 8;
  const float top = (1 << bits) - 1;
  const Scales scales = ROUNDING == FEEDBACK ? round_with_feedback(memory, unit, feedback, top) : round_to_range(memory, unit, side, top);
  sync_warp();

  UNROLLED(r, 2) if (used[r]) {
    char* page = page_of(layer, slot[r], head);
    const char* row = memory.codes[lane / 4 + 8 * r];
    for (int at = lane % 4 * 4; at < bytes; at += 16) {
      u32 word = 0;
      UNROLLED(field, 8) if (field * bits < 8) word |= *(const u32*)(row + field * bytes + at) << field * bits;
      *(u32*)(codes_in(page, widths, slot[r], which) + at) = word;
    }
    if (lane % 4 == 0) UNROLLED(group, GROUPS) {
      const u32 both = pack<true>(scales.scale[r][group], scales.centre[r][group]);
      if (CENTRED) ((u32*)scales_in(page, widths, slot[r], which))[group] = both;
      else scales_in(page, widths, slot[r], which)[group] = (u16)both;
    }
  }
}
