// The stored layout (pool.py, packing.py) and the kernels' arguments (arguments.py).
// The build defines DIM, GROUP_SIZE, KEY_BITS, VALUE_BITS, ROUNDING and BF16.
// Bits of 0 make one build for all layers whose KV heads have widths of their own.
#pragma once
#include "ptx.cuh"

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

enum { FEEDBACK, MINMAX, ABSMAX };
constexpr int PAGE = 64;
constexpr int GROUPS = DIM / GROUP_SIZE;
constexpr bool CENTRED = ROUNDING == MINMAX;
constexpr int SCALES = GROUPS * (1 + CENTRED);  // of one side of a token
constexpr bool MIXED = KEY_BITS == 0;
constexpr int MOST_MIXED_HEADS = 128;
constexpr int SCALE_BYTES = PAGE * SCALES * 4;  // of one head's page
constexpr float LOG2E = 1.4426950408889634f, NOTHING = -1e30f, TINY = 1e-30f;

struct Matrix {  // [heads, DIM, DIM] in the order of matrices.py; null stands for the identity
  const uint4* fragments;
  float unit;
};
struct Side {
  Matrix forward, backward;
  const uint4* feedback;  // negated, between blocks of 8 channels
  const float4* blocks;   // negated, within them
  const float* mean;      // [heads, DIM], or null
  const float* steps;     // [heads]
  int clip_rank;
};
struct Layer {
  Side sides[2];
  Matrix query;  // the keys' backward, transposed; never null
  char* pool;
  char* exact;
  int heads, sink, ring;
  u16 bits_before[2 * MOST_MIXED_HEADS + 1];  // if MIXED, running sums of the widths: head 0's keys, its values, head 1's keys, ...
};
struct Table {
  const int* first_slots;
  i64 row_stride, page_stride;
  int page_shift;
};
struct Tokens {  // [tokens, heads, DIM]; strides in bytes
  char* data;
  i64 token_stride, head_stride;
};

DEVICE int lane_index() { return threadIdx.x % 32; }
DEVICE int warp_index() { return shuffle((int)threadIdx.x / 32, 0); }  // the shuffle tells the compiler that lanes agree
DEVICE char* row_of(const Tokens& x, int token, int head) { return x.data + token * x.token_stride + head * x.head_stride; }

DEVICE int slot_of(const Table& table, int row, int position) {
  const int page = position >> table.page_shift;
  return load(table.first_slots + row * table.row_stride + page * table.page_stride) + position - (page << table.page_shift);
}

DEVICE int bits_before(const Layer& layer, int head, int side) {
  return MIXED ? layer.bits_before[2 * head + side] : head * (KEY_BITS + VALUE_BITS) + side * KEY_BITS;
}
struct Widths {
  int key, value;
  DEVICE int of(int side) const { return side ? value : key; }
};
DEVICE Widths widths_of(const Layer& layer, int head) {
  if (!MIXED) return {KEY_BITS, VALUE_BITS};
  const int middle = bits_before(layer, head, 1);
  return {middle - bits_before(layer, head, 0), bits_before(layer, head + 1, 0) - middle};
}

// Call `body` with a width as a type. Only those that the build can meet are compiled; BUILT is a side's define.
template <int N> struct Width { static constexpr int BITS = N; };
template <int BUILT, class Body> DEVICE void with_width(int bits, Body body) {
  if constexpr (BUILT != 0) body(Width<BUILT>());
  else if (bits == 2) body(Width<2>());
  else if (bits == 4) body(Width<4>());
  else if constexpr (DIM % 32 == 0) body(Width<1>());
}

DEVICE int bytes_before(const Layer& layer, int head) { return bits_before(layer, head, 0) * (PAGE * DIM / 8) + head * SCALE_BYTES; }
DEVICE char* page_of(const Layer& layer, int slot, int head) {
  return layer.pool + bytes_before(layer, head) + (i64)((u32)slot / PAGE) * bytes_before(layer, layer.heads);
}
DEVICE char* codes_in(char* page, Widths widths, int slot, int side) {
  return page + (side * PAGE * widths.key + slot % PAGE * widths.of(side)) * (DIM / 8);
}
DEVICE u16* scales_in(char* page, Widths widths, int slot, int side) {
  return (u16*)(page + (widths.key + widths.value) * (PAGE * DIM / 8)) + (slot % PAGE * 2 + side) * SCALES;
}

DEVICE int place_of(const Layer& layer, int position) {
  return position < layer.sink ? position : layer.sink + (position - layer.sink) % layer.ring;
}
DEVICE char* exact_of(const Layer& layer, int row, int side, int head, int place) {
  return layer.exact + ((((i64)row * 2 + side) * layer.heads + head) * (layer.sink + layer.ring) + place) * (DIM * 2);
}
