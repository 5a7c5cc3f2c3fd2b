// A warp's own ring of pages in shared memory, so that the scan needs no block barrier.
// The build defines BULK where the card has a copy engine.
#pragma once
#include "layout.cuh"

// A side's codes in shared memory: rows as in the pool, padded to whole planes of 16 bytes, which ldmatrix reads.
template <int BITS_> struct Planes {
  static constexpr int BITS = BITS_, BYTES = DIM * BITS / 8, FIELDS = 8 / BITS, COUNT = (BYTES + 15) / 16;
  static constexpr int ROW = 16 * COUNT, SIZE = PAGE * ROW;
  static constexpr float MIDDLE = ((1 << BITS) - 1) / 2.f;

  static DEVICE int channel(int plane, int field) { return field * BYTES + 16 * plane; }
  static DEVICE int group(int plane, int field) { return channel(plane, field) / GROUP_SIZE; }
  static DEVICE u32 codes(u32 word, int field) { return word & (((1u << BITS) - 1) * 0x10001u << field * BITS); }
  static DEVICE float shrink(int field) { return 1.f / (1 << field * BITS); }
};
typedef Planes<KEY_BITS> Keys;
typedef Planes<VALUE_BITS> Values;
constexpr int STAGE_SCALES = Keys::SIZE + Values::SIZE, STAGE_BYTES = STAGE_SCALES + PAGE * SCALES * 4;
constexpr bool WHOLE_PAGES = BULK && STAGE_BYTES == PAGE_BYTES;

// A page's rows of BYTES, to rows of ROW.
template <int BYTES, int ROW> DEVICE void copy_rows(char* to, const char* from) {
  constexpr int PIECE = BYTES == ROW ? 16 : 4;
  UNROLLED(i, (2 * BYTES + PIECE - 1) / PIECE) {
    const int at = (i * 32 + lane_index()) * PIECE;
    if (BYTES != ROW) copy_4(to + at / BYTES * ROW + at % BYTES, from + at);
    else if (at < PAGE * BYTES) copy_16(to + at, from + at);
  }
}

struct Ring {
  char (*stages)[STAGE_BYTES];
  i64* signals;
  u32 parities;  // of each stage's signal

  DEVICE Ring(char (*stages)[STAGE_BYTES], i64* signals) : stages(stages), signals(signals), parities(0) {
    if (WHOLE_PAGES && lane_index() == 0) UNROLLED(stage, STAGES) init_signal(signals + stage);
    reclaim();
  }
  // Call after the memory has served another purpose. It waits for every load in flight.
  DEVICE void reclaim() {
    if (WHOLE_PAGES) order_before_bulk();
    sync_warp();
  }
  // Every turn calls this once, with or without a page.
  DEVICE void fetch(int stage, const char* page, bool wanted) {
    if (WHOLE_PAGES) {
      if (wanted && lane_index() == 0) copy_bulk(stages[stage], page, PAGE_BYTES, signals + stage);
      return;
    }
    if (wanted) {
      copy_rows<Keys::BYTES, Keys::ROW>(stages[stage], page);
      copy_rows<Values::BYTES, Values::ROW>(stages[stage] + Keys::SIZE, page + PAGE * KEY_BYTES);
      copy_rows<SCALES * 4, SCALES * 4>(stages[stage] + STAGE_SCALES, page + SCALES_AT);
    }
    commit_copies();
  }
  // The oldest of the STAGES pages that were asked for.
  DEVICE const char* await(int stage) {
    if (WHOLE_PAGES) await_bulk(signals + stage, parities >> stage & 1), parities ^= 1 << stage;
    else await_copies<STAGES - 1>(), sync_warp();
    return stages[stage];
  }
};
