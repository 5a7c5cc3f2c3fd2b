// The stored layout (pool.py, packing.py) and the kernels' arguments (arguments.py).
// The build defines DIM, GROUP_SIZE, KEY_BITS, VALUE_BITS, ROUNDING and BF16.
#pragma once
#include "ptx.cuh"

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

enum { FEEDBACK, MINMAX, ABSMAX };
constexpr int PAGE = 64;
constexpr int GROUPS = DIM / GROUP_SIZE;
constexpr bool CENTRED = ROUNDING == MINMAX;
constexpr int SCALES = GROUPS * (1 + CENTRED);  // of one side of a token
constexpr int KEY_BYTES = DIM * KEY_BITS / 8, VALUE_BYTES = DIM * VALUE_BITS / 8;
constexpr int SCALES_AT = PAGE * (KEY_BYTES + VALUE_BYTES), PAGE_BYTES = SCALES_AT + PAGE * SCALES * 4;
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
  float step;
  int clip_rank;
};
struct Layer {
  Side sides[2];
  Matrix query;  // the keys' backward, transposed; never null
  char* pool;
  char* exact;
  int heads, sink, ring;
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
DEVICE char* page_of(const Layer& layer, int slot, int head) {
  return layer.pool + (i64)((u32)slot / PAGE * layer.heads + head) * PAGE_BYTES;
}
DEVICE char* codes_in(char* page, int slot, int side) {
  return page + (side ? PAGE * KEY_BYTES + slot % PAGE * VALUE_BYTES : slot % PAGE * KEY_BYTES);
}
DEVICE u16* scales_in(char* page, int slot, int side) { return (u16*)(page + SCALES_AT) + (slot % PAGE * 2 + side) * SCALES; }

DEVICE int place_of(const Layer& layer, int position) {
  return position < layer.sink ? position : layer.sink + (position - layer.sink) % layer.ring;
}
DEVICE char* exact_of(const Layer& layer, int row, int side, int head, int place) {
  return layer.exact + ((((i64)row * 2 + side) * layer.heads + head) * (layer.sink + layer.ring) + place) * (DIM * 2);
}
