// A warp's own ring of pages in shared memory, so that the scan needs no block barrier.
// The build defines RING_BYTES, STAGES, and BULK where the card has a copy engine.
#pragma once
#include "layout.cuh"

// A side's codes in shared memory: rows as in the pool, padded to whole planes of 16 bytes, which ldmatrix reads.
template <int BITS_> struct Planes {
  static constexpr int BITS = BITS_, BYTES = DIM * BITS / 8, FIELDS = 8 / BITS, COUNT = (BYTES + 15) / 16;
  static constexpr int ROW = 16 * COUNT, PRODUCTS = COUNT * FIELDS;  // a field of a plane takes one product
  static constexpr float MIDDLE = ((1 << BITS) - 1) / 2.f;

  static DEVICE int product(int plane, int field) { return plane * FIELDS + field; }
  static DEVICE int channel(int plane, int field) { return field * BYTES + 16 * plane; }
  static DEVICE int group(int plane, int field) { return channel(plane, field) / GROUP_SIZE; }
  static DEVICE u32 codes(u32 word, int field) { return word & (((1u << BITS) - 1) * 0x10001u << field * BITS); }
  static DEVICE float shrink(int field) { return 1.f / (1 << field * BITS); }
};
// The narrowest width has the most padding, and so the most products.
constexpr int NARROWEST = DIM % 32 ? 2 : 1;
typedef Planes<MIXED ? NARROWEST : KEY_BITS> NarrowKeys;
typedef Planes<MIXED ? NARROWEST : VALUE_BITS> NarrowValues;
constexpr bool WHOLE_PAGES = BULK && NarrowKeys::BYTES % 16 == 0 && NarrowValues::BYTES % 16 == 0;

// Where a head's page has its parts in shared memory. The keys come first.
struct Stage {
  Widths widths;
  DEVICE int values() const { return PAGE * row(widths.key); }
  DEVICE int scales() const { return values() + PAGE * row(widths.value); }
  DEVICE int bytes() const { return scales() + SCALE_BYTES; }
  // A ring too small for STAGES wide pages holds one, which keeps about as many bytes on their way.
  DEVICE int count() const { return STAGES * bytes() <= RING_BYTES ? STAGES : 1; }
  static DEVICE int row(int bits) { return WHOLE_PAGES ? bits * (DIM / 8) : (bits * (DIM / 8) + 15) / 16 * 16; }
};

// A page's rows of BYTES, to rows of ROW.
template <int BYTES, int ROW = (BYTES + 15) / 16 * 16> DEVICE void copy_rows(char* to, const char* from) {
  constexpr int PIECE = BYTES == ROW ? 16 : 4;
  UNROLLED(i, (2 * BYTES + PIECE - 1) / PIECE) {
    const int at = (i * 32 + lane_index()) * PIECE;
    if (BYTES != ROW) copy_4(to + at / BYTES * ROW + at % BYTES, from + at);
    else if (at < PAGE * BYTES) copy_16(to + at, from + at);
  }
}

struct Ring {
  char* memory;
  i64* signals;
  u32 parities;  // of each stage's signal

  DEVICE Ring(char* memory, i64* signals) : memory(memory), signals(signals), parities(0) {
    if (WHOLE_PAGES && lane_index() == 0) UNROLLED(stage, STAGES) init_signal(signals + stage);
    reclaim();
  }
  // Call after the memory has served another purpose. It waits for every load in flight.
  DEVICE void reclaim() {
    if (WHOLE_PAGES) order_before_bulk();
    sync_warp();
  }
  // Every turn calls this once, with or without a page.
  DEVICE void fetch(const Stage& shape, int stage, const char* page, bool wanted) {
    char* to = memory + stage * shape.bytes();
    if (WHOLE_PAGES) {
      if (wanted && lane_index() == 0) copy_bulk(to, page, shape.bytes(), signals + stage);
      return;
    }
    if (wanted) {
      const Widths widths = shape.widths;
      const char *values = page + widths.key * (PAGE * DIM / 8), *scales = values + widths.value * (PAGE * DIM / 8);
      with_width<KEY_BITS>(widths.key, [&](auto width) { copy_rows<DIM * decltype(width)::BITS / 8>(to, page); });
      with_width<VALUE_BITS>(widths.value, [&](auto width) { copy_rows<DIM * decltype(width)::BITS / 8>(to + shape.values(), values); });
      copy_rows<SCALES * 4, SCALES * 4>(to + shape.scales(), scales);
    }
    commit_copies();
  }
  // The oldest of the pages that were asked for.
  DEVICE const char* await(const Stage& shape, int stage) {
    if (WHOLE_PAGES) await_bulk(signals + stage, parities >> stage & 1), parities ^= 1 << stage;
    else if (shape.count() == STAGES) await_copies<STAGES - 1>(), sync_warp();
    else await_copies<0>(), sync_warp();
    return memory + stage * shape.bytes();
  }
};
