// The stored layout (spec.py, packing.py) and the arguments that all kernels share (arguments.py).
// The build defines DIM, GROUP_SIZE, KEY_BITS, VALUE_BITS, ROUNDING and BF16.
// Bits of 0 make one build for all layers whose KV heads have widths of their own.
#pragma once
#include "ptx.cuh"

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

enum { FEEDBACK, MINMAX, ABSMAX };
enum { KEYS, VALUES };  // the sides
constexpr int PAGE = 64;
constexpr int GROUPS = DIM / GROUP_SIZE;
constexpr bool CENTRED = ROUNDING == MINMAX;
constexpr int SCALES = GROUPS * (1 + CENTRED);  // of one side of a token
constexpr int SCALE_BYTES = PAGE * SCALES * 4;  // of one head's page
constexpr int VECTOR_BYTES = DIM * 2;           // of an exact key or value
constexpr bool MIXED = KEY_BITS == 0;
constexpr int MAX_MIXED_HEADS = 128;
constexpr float LOG2E = 1.4426950408889634f;
constexpr float NOTHING = -1e30f;  // the log of no weight; finite, so that differences of it are too
constexpr float TINY = 1e-30f;

struct Matrix {  // [heads, DIM, DIM] in the order of matrices.py; null stands for the identity
  const uint4* fragments;
  float unit;
};
struct Side {
  Matrix forward, backward;
  // `backward` again, as plain fp16 [heads, DIM, DIM] in the same unit; for keys, in that of Layer::query.
  const char* backward_lines;
  const uint4* feedback;  // negated, between blocks of 8 channels
  const float4* blocks;   // negated, within them
  const float* mean;      // [heads, DIM], or null
  const float* steps;     // [heads]
  int clip_rank;
};
struct Layer {
  Side sides[2];
  Matrix query;            // the keys' backward, transposed; never null
  const float* key_units;  // [heads]: powers of two, in which stored keys fit fp16
  char *pool, *rows;
  i64 page_stride, row_stride;
  int heads, sink, reach, ring;              // the last three as in Windows
  u16 bits_before[2 * MAX_MIXED_HEADS + 1];  // if MIXED, running sums over head 0's keys, its values, head 1's keys...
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
struct Scoring {
  const float* null_logits;  // [query heads], or null
  float scale, softcap;      // both times log2(e): all scores are in bits
};

DEVICE int lane_index() { return threadIdx.x % 32; }
// The shuffle tells the compiler that all lanes agree.
DEVICE int warp_index() { return shuffle((int)threadIdx.x / 32, 0); }
DEVICE int ceil_div(int count, int size) { return (u32)(count + size - 1) / (u32)size; }
DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

DEVICE float capped(const Scoring& scoring, float score) {
  const float tanh = 1 - 2 * reciprocal(exp2_fast(2 * LOG2E * score * reciprocal(scoring.softcap)) + 1);
  return scoring.softcap * tanh;
}

DEVICE char* vector_of(const Tokens& tokens, int token, int head) {
  return tokens.data + token * tokens.token_stride + head * tokens.head_stride;
}

// ---- Pages

DEVICE int slot_of(const Table& table, int row, int position) {
  const int page = position >> table.page_shift;
  const int first = load(table.first_slots + row * table.row_stride + page * table.page_stride);
  return first + position - (page << table.page_shift);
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
  const int middle = bits_before(layer, head, VALUES);
  return {middle - bits_before(layer, head, KEYS), bits_before(layer, head + 1, KEYS) - middle};
}

template <int N>
struct Width {
  static constexpr int BITS = N;
};
// Call `body` with a width as a type. Only those that the build can meet are compiled; BUILT is a side's define.
template <int BUILT, class Body>
DEVICE void with_width(int bits, Body body) {
  if constexpr (BUILT != 0)
    body(Width<BUILT>());
  else if (bits == 2)
    body(Width<2>());
  else if (bits == 4)
    body(Width<4>());
  else if constexpr (DIM % 32 == 0)
    body(Width<1>());
}

// One head's part of the page that has `slot`.
DEVICE char* page_of(const Layer& layer, int slot, int head) {
  const int before = bits_before(layer, head, KEYS) * (PAGE * DIM / 8) + head * SCALE_BYTES;
  return layer.pool + before + (u32)slot / PAGE * layer.page_stride;
}
DEVICE char* codes_in(char* page, Widths widths, int slot, int side) {
  return page + (side * PAGE * widths.key + slot % PAGE * widths.of(side)) * (DIM / 8);
}
DEVICE u16* scales_in(char* page, Widths widths, int slot, int side) {
  return (u16*)(page + (widths.key + widths.value) * (PAGE * DIM / 8)) + (slot % PAGE * 2 + side) * SCALES;
}

// ---- Exact windows

DEVICE int place_of(const Layer& layer, int position) {
  return position < layer.sink ? position : layer.sink + (position - layer.sink) % layer.ring;
}
DEVICE char* exact_of(const Layer& layer, int row, int side, int head, int place) {
  const int vector = (side * layer.heads + head) * (layer.sink + layer.ring) + place;
  return layer.rows + row * layer.row_stride + (i64)vector * VECTOR_BYTES;
}
