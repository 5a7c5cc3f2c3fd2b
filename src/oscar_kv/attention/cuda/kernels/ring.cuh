// A warp's own ring of pages in shared memory, so that the scan needs no block barrier.
// The build defines RING_BYTES, STAGES, and BULK where the card has a copy engine.
#pragma once
#include "layout.cuh"

// A side's codes in shared memory. A token's bytes are padded to whole planes of 16, which ldmatrix reads. Each byte
// has several fields of one code, and one field of one plane is 16 neighbouring channels: the depth of one product.
template <int BITS_>
struct Planes {
  static constexpr int BITS = BITS_;
  static constexpr int BYTES = DIM * BITS / 8;
  static constexpr int FIELDS = 8 / BITS;
  static constexpr int PLANES = (BYTES + 15) / 16;
  static constexpr int STRIDE = 16 * PLANES;
  static constexpr int PRODUCTS = PLANES * FIELDS;
  static constexpr float MIDDLE = ((1 << BITS) - 1) / 2.f;

  static DEVICE int plane(int product) { return product / FIELDS; }
  static DEVICE int field(int product) { return product % FIELDS; }
  static DEVICE int channel(int product) { return field(product) * BYTES + 16 * plane(product); }
  static DEVICE int group(int product) { return channel(product) / GROUP_SIZE; }
  // The field of bytes 0 and 2 of a word, left where it is; `shrink` undoes that factor.
  static DEVICE u32 codes(u32 word, int product) {
    return word & ((((1u << BITS) - 1) * 0x10001u) << (field(product) * BITS));
  }
  static DEVICE float shrink(int product) { return 1.f / (1 << field(product) * BITS); }
};
// The narrowest width has the most padding, and so the most products.
constexpr int NARROWEST = DIM % 32 ? 2 : 1;
typedef Planes<MIXED ? NARROWEST : KEY_BITS> NarrowKeys;
typedef Planes<MIXED ? NARROWEST : VALUE_BITS> NarrowValues;
constexpr bool WHOLE_PAGES = BULK && NarrowKeys::BYTES % 16 == 0 && NarrowValues::BYTES % 16 == 0;

// Call `body` with a side's Planes.
template <int BUILT, class Body>
DEVICE void with_planes(int bits, Body body) {
  with_width<BUILT>(bits, [&](auto width) { body(Planes<decltype(width)::BITS>()); });
}

// Where a head's page has its parts in shared memory. The keys come first.
struct Stage {
  Widths widths;
  DEVICE int values() const { return PAGE * stride(widths.key); }
  DEVICE int scales() const { return values() + PAGE * stride(widths.value); }
  DEVICE int bytes() const { return scales() + SCALE_BYTES; }
  // A ring too small for STAGES wide pages holds one, which keeps about as many bytes on their way.
  DEVICE int count() const { return STAGES * bytes() <= RING_BYTES ? STAGES : 1; }
  static DEVICE int stride(int bits) { return WHOLE_PAGES ? bits * (DIM / 8) : (bits * (DIM / 8) + 15) / 16 * 16; }
};

// A page's tokens of BYTES each, to STRIDE each.
template <int BYTES, int STRIDE>
DEVICE void copy_tokens(char* to, const char* from) {
  constexpr int PIECE = BYTES == STRIDE ? 16 : 4;
  UNROLLED(i, (2 * BYTES + PIECE - 1) / PIECE) {
    const int at = (i * 32 + lane_index()) * PIECE;
    if (BYTES != STRIDE)
      copy_4(to + at / BYTES * STRIDE + at % BYTES, from + at);
    else if (at < PAGE * BYTES)
      copy_16(to + at, from + at);
  }
}

struct Ring {
  char* memory;
  i64* signals;
  u32 parities;  // a bit for each stage's signal

  DEVICE Ring(char* memory, i64* signals) : memory(memory), signals(signals), parities(0) {
    if (WHOLE_PAGES && lane_index() == 0)
      UNROLLED(stage, STAGES) init_signal(signals + stage, 1);
    reclaim();
  }
  // Call after the memory has served another purpose. It waits for every load in flight.
  DEVICE void reclaim() {
    if (WHOLE_PAGES) fence_async();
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
      const char* values = page + shape.widths.key * (PAGE * DIM / 8);
      const char* scales = values + shape.widths.value * (PAGE * DIM / 8);
      with_planes<KEY_BITS>(shape.widths.key,
                            [&](auto side) { copy_tokens<decltype(side)::BYTES, decltype(side)::STRIDE>(to, page); });
      with_planes<VALUE_BITS>(shape.widths.value, [&](auto side) {
        copy_tokens<decltype(side)::BYTES, decltype(side)::STRIDE>(to + shape.values(), values);
      });
      copy_tokens<SCALES * 4, SCALES * 4>(to + shape.scales(), scales);
    }
    commit_copies();
  }
  // The oldest of the pages that were asked for.
  DEVICE const char* await(const Stage& shape, int stage) {
    if (WHOLE_PAGES) {
      await_signal(signals + stage, parities >> stage & 1);
      parities ^= 1 << stage;
    } else {
      if (shape.count() == STAGES)
        await_copies<STAGES - 1>();
      else
        await_copies<0>();
      sync_warp();
    }
    return memory + stage * shape.bytes();
  }
};
