// How prefill's producers read the history's pages, and dequantize them into 16-bit tiles.
#pragma once
#include "prefill_tiles.cuh"

template <int WORDS>
DEVICE void load_words(u32 (&words)[WORDS], const char* from) {
  if constexpr (WORDS % 4 == 0) {
    UNROLLED(i, WORDS / 4) *(uint4*)&words[4 * i] = load((const uint4*)from + i);
  } else {
    UNROLLED(i, WORDS) words[i] = load((const u32*)from + i);
  }
}

// One token's codes and scales in a thread's registers, and their dequantization: to fp16 for precision on a side that
// is scored, else to bf16 for range. With PARTS > 1 it is one run of the token's bytes, treated as a shorter vector.
template <class S, int BITS, bool IS_BF16, int PARTS = 1>
struct Packed {
  static constexpr int BYTES = S::DIM * BITS / 8 / PARTS;
  static constexpr int GROUP_SIZE = PARTS > 1 && BYTES < S::GROUP_SIZE ? BYTES : S::GROUP_SIZE;
  static constexpr int GROUPS = S::DIM / PARTS / GROUP_SIZE, SCALES = GROUPS * (1 + CENTRED);
  static constexpr int WORDS = BYTES / 4;
  static constexpr float MIDDLE = ((1 << BITS) - 1) / 2.f;
  u32 words[WORDS];
  u32 scales[SCALES];
  // For each group. Up to 2 bits: the low bytes of the four dequantized values, then their high bytes. At 4 bits: the
  // scale and the centre, each as a pair.
  u32 lut[GROUPS][2];

  // Maps a channel of this part to the token's channel.
  static DEVICE int channel(int own, u32 part) {
    return PARTS == 1 ? own : (own / BYTES * PARTS + part) * BYTES + own % BYTES;
  }

  DEVICE void read(const char* codes, const char* own_scales, int part = 0) {
    load_words(words, codes + part * BYTES);
    UNROLLED(i, SCALES) {
      const int group = (u32)channel(i / (1 + CENTRED) * GROUP_SIZE, part) / S::GROUP_SIZE;
      scales[i] = load((const u16*)own_scales + group * (1 + CENTRED) + i % (1 + CENTRED));
    }
  }

  // Build `lut`. A token that is not `wanted` becomes zeros, as its slot may hold anything, NaN included.
  DEVICE void prepare(float shrink, bool wanted) {
    UNROLLED(group, GROUPS) {
      const float scale = wanted ? unpack<true>(scales[group * (1 + CENTRED)]).x * shrink : 0;
      const float centre = CENTRED && wanted ? unpack<true>(scales[2 * group + 1]).x * shrink : -0.f;
      auto value = [&](int code) { return fmaf(code - MIDDLE, scale, centre); };
      const u32 low = pack<IS_BF16>(value(0), value(1)), high = pack<IS_BF16>(value(2), value(3));
      lut[group][0] = BITS <= 2 ? permute(low, high, 0x6420) : pack<IS_BF16>(scale, scale);
      lut[group][1] = BITS <= 2 ? permute(low, high, 0x7531) : pack<IS_BF16>(centre, centre);
    }
  }

  // Dequantize channels `first` and `first + 1`, which are the same field of neighbouring bytes.
  DEVICE u32 pair(int first) const {
    const int byte = first % BYTES, bit = first / BYTES * BITS;
    const u32 word = words[byte / 4];
    const u32(&own)[2] = lut[first / GROUP_SIZE];
    if (BITS <= 2) {
      // Each code, alone in its nibble, is a prmt selector. One look-up serves both nibbles of both bytes.
      constexpr u32 MASK = ((1u << BITS) - 1) * 0x11111111u;
      const u32 picks = ((word >> (bit % 4)) & MASK) >> (byte % 4 * 8);
      return permute(permute(own[0], 0, picks), permute(own[1], 0, picks), bit < 4 ? 0x6240 : 0x7351);
    }
    // OR the code into the mantissa of 64 (bf16) or 512 (fp16), shifted by one bit, as the lowest bit is worth 0.5.
    constexpr u32 BASE = IS_BF16 ? 0x42804280 : 0x60006000, ONE = IS_BF16 ? 0x3f803f80 : 0x3c003c00;
    constexpr u32 MINUS_MIDDLE = BASE | 0x800f800f;  // minus the base and 7.5
    const u32 codes = permute(bit ? word >> 3 : word << 1, 0, byte % 4 ? 0x4342 : 0x4140);
    const u32 level = fma_pairs<IS_BF16>(mask_and_set(codes, 0x001e001e, BASE), ONE, MINUS_MIDDLE);
    return fma_pairs<IS_BF16>(level, own[0], own[1]);
  }
  // Write one row of a tile. The fields of the same bytes go together, or their shared work would wait in registers.
  DEVICE void store(Tile<TILE, S::DIM>& tile, int row, int part = 0) const {
    constexpr int FIELDS = 8 / BITS;
    UNROLLED(i, S::BLOCKS / PARTS) {
      const int n = BYTES % 8 ? i : i % FIELDS * (BYTES / 8) + i / FIELDS;
      *(uint4*)tile.chunk(row, (u32)channel(8 * n, part) / 8) = {pair(8 * n), pair(8 * n + 2), pair(8 * n + 4),
                                                                 pair(8 * n + 6)};
    }
  }
};

// Looks up the pages of a job's history in the block table, STEP tokens an iteration.
struct Pages {
  u32 numbers = 0;  // physical pages for 32 iterations, one a lane

  DEVICE i64 offset(const Prefill& args, const Job& job, int iter) {
    if (iter % 32 == 0) {
      const int position = first_packed(args, job) + (iter + lane_index()) * STEP;
      numbers = (u32)slot_of(args.block_table, job.request_slot, min(position, job.packed_end - 1)) / PAGE;
    }
    return shuffle(numbers, iter % 32) * args.layer.page_stride;
  }
};

#if WIDE
// Dequantize one side's tile of the history. This thread has a part of the token at `position` in `page`.
template <class S, int BITS, int SIDE>
DEVICE void load_packed(const Prefill& args, PrefillMemory& memory, PipeState& at, const Job& job, int head, char* page,
                        int position) {
  constexpr bool IS_BF16 = SIDE == VALUES && !MLA;
  constexpr int MOST = S::DIM > 64 ? S::DIM * BITS / 64 : 1, PARTS = MOST < PRODUCERS / TILE ? MOST : PRODUCERS / TILE;
  const Widths widths = widths_of(args.layer, head);
  const int part = producer_thread() / TILE % PARTS;
  Packed<S, BITS, IS_BF16, PARTS> token;
  token.read(codes_in(page, widths, position, SIDE), (const char*)scales_in(page, widths, position, SIDE), part);
  const float shrink = IS_BF16 ? 1 : reciprocal(load(args.layer.sides[SIDE].units + head));
  token.prepare(shrink, position >= args.layer.sink && position < job.packed_end);
  mbarrier_wait(memory.mbarriers[SIDE].empty + at.stage, at.parity ^ 1);
  if (producer_thread() < PARTS * TILE) token.store(memory.tile<S>(SIDE, at.stage), producer_thread() % TILE, part);
  mbarrier_arrive(memory.mbarriers[SIDE].full + at.stage);
  at.advance();
}
#else
// Dequantize a job's history. A thread has the same slot of every page, and loads the next while it unpacks one.
template <class S, int BITS, int SIDE>
DEVICE void load_packed(const Prefill& args, PrefillMemory& memory, PipeState& at, const Job& job, int head) {
  constexpr int PAGES = TILE / PAGE;
  const Layer& layer = args.layer;
  const int own = producer_thread();
  const int first = first_packed(args, job);
  const float shrink = SIDE == KEYS ? 1 / load(layer.sides[KEYS].units + head) : 1;
  const char* codes = codes_in(page_of(layer, 0, head), widths_of(layer, head), own, SIDE);
  const char* scales = (const char*)scales_in(page_of(layer, 0, head), widths_of(layer, head), own, SIDE);
  Mbarriers& mbarriers = memory.mbarriers[SIDE];

  Pages pages;
  Packed<S, BITS, SIDE == VALUES> next;
  auto fetch = [&](int iter) {
    const i64 offset = pages.offset(args, job, iter);
    next.read(codes + offset, scales + offset);
  };
  constexpr bool AHEAD = S::DIM <= 128;  // a wider head leaves no registers for that
  if (AHEAD) fetch(0);
#pragma unroll 1
  for (u32 iter = 0; iter < job.packed_tiles * PAGES; iter++) {
    if (!AHEAD) fetch(iter);
    auto token = next;
    if (AHEAD) fetch(iter + 1);
    const int position = first + iter * PAGE + own;
    token.prepare(shrink, position >= layer.sink && position < job.packed_end);
    if (iter % PAGES == 0) mbarrier_wait(mbarriers.empty + at.stage, at.parity ^ 1);
    token.store(memory.tile<S>(SIDE, at.stage), iter % PAGES * PAGE + own);
    if (iter % PAGES < PAGES - 1) continue;
    mbarrier_arrive(mbarriers.full + at.stage);
    at.advance();
  }
}
#endif
