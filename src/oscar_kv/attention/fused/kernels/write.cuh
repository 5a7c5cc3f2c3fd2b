// One warp rotates, rounds and packs the keys, or the values, of sixteen tokens in one head.
#pragma once
#include "rounding.cuh"

// token[r] is this lane's row g + 8r in `input`, and slot[r] is where it goes if it is used.
// `codes` is CODES_BYTES of the warp's own shared memory.
DEVICE void write_codes(const Layer& layer, const Tokens& input, int which, int head, const int (&token)[2],
                        const bool (&used)[2], const int (&slot)[2], char* codes) {
  const Side& side = layer.sides[which];
  const int lane = lane_index(), bits = which ? VALUE_BITS : KEY_BITS, bytes = DIM * bits / 8;
  const float top = (1 << bits) - 1;

  Rows y;
  UNROLLED(r, 2) load_row(y, r, row_of(input, token[r], head), used[r]);
  UNROLLED(n, BLOCKS) {
    const float2 mean = mean_at(side, head, n);
    UNROLLED(r, 2) y[n][2 * r] -= mean.x, y[n][2 * r + 1] -= mean.y;
  }
  float unit[2];
  transform(y, unit, side.forward, head);
  const Scales scales = ROUNDING == FEEDBACK ? round_with_feedback(y, codes, side, head, top) : round_to_range(y, codes, side, top);
  sync_warp();

  UNROLLED(r, 2) if (used[r]) {
    char* page = page_of(layer, slot[r], head);
    const char* row = codes + (lane / 4 + 8 * r) * CODES_STRIDE;
    for (int at = lane % 4 * 4; at < bytes; at += 16) {
      u32 word = 0;
      UNROLLED(field, 4) if (field * bits < 8) word |= *(const u32*)(row + field * bytes + at) << field * bits;
      *(u32*)(codes_in(page, slot[r], which) + at) = word;
    }
    if (lane % 4 == 0) UNROLLED(group, GROUPS) {
      const u32 both = pack<true>(scales.scale[r][group] * unit[r], scales.centre[r][group] * unit[r]);
      if (CENTRED) ((u32*)scales_in(page, slot[r], which))[group] = both;
      else scales_in(page, slot[r], which)[group] = (u16)both;
    }
  }
  sync_warp();
}
