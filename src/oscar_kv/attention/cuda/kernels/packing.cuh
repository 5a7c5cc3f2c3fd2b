// Pack the codes of 16 vectors into their pages. slot[r] is the slot in the pool of a quad's vector r, if used[r].
#pragma once
#include "rounding.cuh"

// `rows` has a code in each byte. SHARERS warps share them, of which this is number `own`. The first stores the scales.
template <int SHARERS, class S>
DEVICE void store_codes(const char (*rows)[S::DIM + 16], int bits, const Scales<S>& scales, const Layer& layer,
                        int side, int head, const bool (&used)[2], const int (&slot)[2], int own) {
  const Widths widths = widths_of(layer, head);
  const int g = lane_index() / 4, t = lane_index() % 4;
  const int bytes = S::DIM * bits / 8;
  UNROLLED(r, 2) {
    if (!used[r]) continue;
    char* page = page_of(layer, slot[r], head);
    const char* codes = rows[g + 8 * r];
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
