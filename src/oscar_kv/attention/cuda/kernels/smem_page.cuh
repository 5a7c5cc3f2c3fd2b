// A page of codes in shared memory, as decode reads it.
//
// Decode never dequantizes. A byte has several fields, of one code each. Masked out of the low byte of a half-word,
// field f is already the subnormal float code·2^(f·bits)·2^-24 in fp16, or ·2^-133 in bf16, so one AND feeds two codes
// to the tensor cores. The queries (for keys) or the sums (for values) undo the factor, and the scales apply to scores
// and weights. Keys use fp16 for its precision, values bf16 for its range.
#pragma once
#include "layout.cuh"

constexpr float HEADROOM = 60;         // weights are about 2^60, which lifts products with codes into fp32's range
constexpr float MAX_WEIGHT = 0x1p74f;  // a larger weight makes the online softmax rescale

// The bytes from one token to the next. Wide builds pad to an odd number of 16 bytes, against bank conflicts.
DEVICE constexpr int stride_of(int bytes) { return bytes == 8 && !WIDE ? 8 : ((bytes + 15) / 16 | WIDE) * 16; }

// One side's codes. A token's bytes are padded to whole planes of 16 bytes, which ldmatrix reads. One field of one
// plane is 16 neighbouring channels: the K of one mma, called a product here.
// A token of only 8 bytes is FOLDED: it is read twice, the second time shifted by a field, and only even fields count.
template <class S, int BITS_>
struct Planes {
  static constexpr int BITS = BITS_;
  static constexpr int STORED = S::DIM * BITS / 8;  // bytes
  static constexpr int STRIDE = stride_of(STORED);
  static constexpr bool FOLDED = STRIDE == 8;
  static constexpr int BYTES = STORED << FOLDED;
  static constexpr int FIELD_BITS = BITS << FOLDED;
  static constexpr int FIELDS = 8 / FIELD_BITS;
  static constexpr int PLANES = (BYTES + 15) / 16;
  static constexpr int PRODUCTS = PLANES * FIELDS;
  static constexpr float MIDDLE = ((1 << BITS) - 1) / 2.f;

  static DEVICE int plane(int product) { return product / FIELDS; }
  static DEVICE int field(int product) { return product % FIELDS; }
  static DEVICE int channel(int product) { return field(product) * BYTES + 16 * plane(product); }
  static DEVICE int group(int product) { return channel(product) / S::GROUP_SIZE; }
  // Mask one field out of bytes 0 and 2 of a word, without shifting it down. `shrink` undoes that factor.
  static DEVICE u32 codes(u32 word, int product) {
    return word & ((((1u << BITS) - 1) * 0x10001u) << (field(product) * FIELD_BITS));
  }
  static DEVICE float shrink(int product) { return 1.f / (1 << field(product) * FIELD_BITS); }
  static DEVICE u32 minus_middle() { return (__float_as_uint(-MIDDLE) >> 16) * 0x10001u; }  // as a pair of bf16
};
// The narrowest bit width has the most padding, and so the most products. Arrays are sized for it.
typedef Planes<Key, !MIXED ? KEY_BITS : KEY_DIM % 32 ? 2 : 1> NarrowKeys;
typedef Planes<Value, !MIXED ? VALUE_BITS : VALUE_DIM % 32 ? 2 : 1> NarrowValues;
constexpr bool PADDED =
    WIDE || NarrowKeys::STRIDE != NarrowKeys::STORED || NarrowValues::STRIDE != NarrowValues::STORED;

// Call `body` with a side's Planes.
template <class Body>
DEVICE void with_keys(Widths widths, Body body) {
  with_width<Key, KEY_BITS>(widths.key, [&](auto width) { body(Planes<Key, decltype(width)::BITS>()); });
}
template <class Body>
DEVICE void with_values(Widths widths, Body body) {
  with_width<Value, VALUE_BITS>(widths.value, [&](auto width) { body(Planes<Value, decltype(width)::BITS>()); });
}

// Byte offsets within one head's page in shared memory: key codes, value codes, scales.
struct PageLayout {
  Widths widths;
  DEVICE int values() const { return PAGE * stride(widths.key * (KEY_DIM / 8)); }
  DEVICE int scales() const { return values() + PAGE * stride(widths.value * (VALUE_DIM / 8)); }
  DEVICE int bytes() const { return scales() + SCALE_BYTES; }
  static DEVICE int stride(int bytes) { return PADDED ? stride_of(bytes) : bytes; }
};

// cp.async a page's tokens of BYTES each, padding them to STRIDE.
template <int THREADS, int BYTES, int STRIDE>
DEVICE void copy_tokens(char* to, const char* from) {
  constexpr int PIECE = BYTES == STRIDE || BYTES % 16 == 0 ? 16 : 4, AT_ONCE = THREADS * PIECE;
  auto padded = [](u32 at) { return BYTES == STRIDE ? at : at / BYTES * STRIDE + at % BYTES; };
  const u32 own = thread_index() % THREADS * PIECE;
  char* own_to = to + padded(own);
  const char* own_from = from + own;
  UNROLLED(i, (PAGE * BYTES + AT_ONCE - 1) / AT_ONCE) {
    const int at = i * AT_ONCE;
    if (at + AT_ONCE > PAGE * BYTES && at + own >= PAGE * BYTES) break;
    char* target = BYTES == STRIDE || AT_ONCE % BYTES == 0 ? own_to + padded(at) : to + padded(own + at);
    if (PIECE == 16)
      cp_async_16(target, own_from + at);
    else
      cp_async_4(target, own_from + at);
  }
}

template <int THREADS>
DEVICE void copy_page(char* to, const char* page, const PageLayout& layout) {
  const char* values = page + layout.widths.key * (PAGE * KEY_DIM / 8);
  const char* scales = values + layout.widths.value * (PAGE * VALUE_DIM / 8);
  with_keys(layout.widths,
            [&](auto side) { copy_tokens<THREADS, decltype(side)::STORED, decltype(side)::STRIDE>(to, page); });
  with_values(layout.widths, [&](auto side) {
    copy_tokens<THREADS, decltype(side)::STORED, decltype(side)::STRIDE>(to + layout.values(), values);
  });
  copy_tokens<THREADS, TOKEN_SCALES * 2, TOKEN_SCALES * 2>(to + layout.scales(), scales);
}

// The index of a group's scale among a token's. Its centre, if any, follows.
DEVICE int scale_index(int side, int group) { return side * Key::SCALES + group * (1 + CENTRED); }

// Undo the factor 2^-133 that codes carry in a PV sum. 2^133 overflows a float, so it takes two steps.
DEVICE float unscale(float sum, float shrink, float shift) { return fmaf(sum * 0x1p64f, 0x1p69f * shrink, shift); }

// Loops over this lane's queries: [tile][c] is query 8·tile + 2t + c, as in an mma's result.
#define EACH_QUERY(tile, c) \
  UNROLLED(tile, TILES)     \
    UNROLLED(c, 2)
