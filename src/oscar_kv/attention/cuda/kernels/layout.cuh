// The stored layout (spec.py, codec/packing.py) and the arguments that all kernels share (arguments.py).
// variant.py sets the build's macros. A side is the keys or the values, and a code is one quantized channel. A vector x
// is stored as the codes of (x - mean)·forward, the "stored basis", and `backward` leads back to the model's basis.
// Everywhere, g = lane / 4 and t = lane % 4 are mma's groupID and threadID_in_group. A quad is the four lanes of one g.
#pragma once
#include "ptx.cuh"

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

enum { FEEDBACK, MINMAX, ABSMAX };
enum { KEYS, VALUES };
constexpr int PAGE = 64;
constexpr bool CENTRED = ROUNDING == MINMAX;  // asymmetric: a group has a centre (zero point) beside its scale
constexpr bool MIXED = KEY_BITS == 0;         // bit widths vary by KV head, and are read at run time
constexpr int MAX_MIXED_HEADS = 128;
constexpr float LOG2E = 1.4426950408889634f;
constexpr float LOG_ZERO = -1e30f;  // finite, so that the difference of two is not NaN
constexpr float TINY = 1e-30f;
constexpr float WHOLE = 12582912.f;  // 1.5·2^23: adding it rounds to an integer, which lands in the lowest bits
// Bounds the reciprocal of a value's scale, and keeps a token whose value is zero in the softmax's denominator.
constexpr float LEAST_SCALE = 0x1p-60f;
// An integer sum below 2^24, read as a float, is itself times 2^-149. That saves converting it. Times BOOST it is a
// normal number, in SUM_UNIT.
constexpr float BOOST = 0x1p100f, SUM_UNIT = 0x1p49f;

// The sizes of one side's vectors. Templates call it S.
template <int DIM_, int GROUP_SIZE_>
struct Shape {
  static constexpr int DIM = DIM_, GROUP_SIZE = GROUP_SIZE_;
  static constexpr int GROUPS = DIM / GROUP_SIZE;
  static constexpr int SCALES = GROUPS * (1 + CENTRED);
  static constexpr int VECTOR_BYTES = DIM * 2;  // of a 16-bit vector
  static constexpr int BLOCKS = DIM / 8;        // a block is 8 channels
  static constexpr int PAIRS = DIM / 16;        // a pair is two blocks: the K of one mma
};
typedef Shape<KEY_DIM, KEY_GROUP> Key;
typedef Shape<VALUE_DIM, VALUE_GROUP> Value;
constexpr int TOKEN_SCALES = Key::SCALES + Value::SCALES;
constexpr int SCALE_BYTES = PAGE * TOKEN_SCALES * 2;  // of one head's page
// With MLA, the values hold the latent and the keys its RoPE part. A query is [latent channels, RoPE channels].
constexpr int LATENT_DIM = MLA ? VALUE_DIM : 0;
constexpr int QUERY_DIM = LATENT_DIM + KEY_DIM;

// Call `body` with a side's Shape. Where both shapes are equal, it is compiled once.
template <class Body>
DEVICE void with_shape(int side, Body body) {
  if ((KEY_DIM == VALUE_DIM && KEY_GROUP == VALUE_GROUP) || side == KEYS)
    body(Key());
  else
    body(Value());
}
DEVICE int dim_of(int side) { return side ? VALUE_DIM : KEY_DIM; }

struct Matrix {  // fp16 [heads, DIM, DIM] over `unit`, as mma fragments (matrices.py); null is the identity
  const uint4* fragments;
  float unit;
};
struct Side {
  Matrix forward, backward;
  Matrix query;               // `backward` transposed, in the same unit; never null on a side that is scored
  const char* backward_rows;  // `backward` as row-major fp16 [heads, DIM, DIM], in the same unit
  const float* units;         // [heads]: powers of two by which stored vectors are divided to fit fp16
  const uint4* feedback;      // the error-feedback matrix between blocks of 8 channels, negated
  const float4* blocks;       // the same within each block
  const float* mean;          // [heads, DIM], or null
  const float* steps;         // [heads]: the quantization step over a group's root mean square
  int clip_rank;
};
struct Layer {
  Side sides[2];
  char *pool, *windows;        // the two buffers of spec.py
  const float4* key_centring;  // for 8-bit windows: [heads, KEY_DIM / 4][means, gains]
  i64 page_stride;
  u32 window_stride;                       // both in bytes
  int heads, sink, recent_len, ring_size;  // KV heads; then sink, reach and ring of Windows (batch.py)
  int entry_size, window_pages;            // Windows.entry_size and .pages
  int entry_shift, sink_padding;           // log2 of entry_size, rounded up; the unused end of the sink's last page
  // If MIXED: prefix sums of a vector's bits / COMMON_DIM, over head 0's keys, its values, head 1's keys and so on.
  u16 bits_before[2 * MAX_MIXED_HEADS + 1];
};
struct BlockTable {
  const int* first_slots;           // [request slots, blocks]: each block's first slot in the pool
  const int* window_pages;          // [request slots, Layer::window_pages], or null if the windows are not paged
  i64 request_stride, page_stride;  // of `first_slots`, in entries
  int page_shift;                   // log2 of the tokens in a block
};
struct Tokens {  // [tokens, heads, DIM]; strides in bytes
  char* data;
  i64 token_stride, head_stride;
};
struct Scoring {
  const float* sink_logits;  // learned attention sinks [query heads], or null
  float scale, softcap;      // both times log2(e), as the softmax uses exp2
};

DEVICE u32 thread_index() { return WIDE ? fresh_thread_index() : threadIdx.x; }  // wide kernels are short of registers
DEVICE int lane_index() { return thread_index() % 32; }
// The shuffle tells the compiler that the result is warp-uniform.
DEVICE int warp_index() { return shuffle((int)threadIdx.x / 32, 0); }
DEVICE int ceil_div(int count, int size) { return (u32)(count + size - 1) / (u32)size; }
DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

DEVICE float soft_cap(const Scoring& scoring, float score) {
  const float tanh = 1 - 2 * reciprocal(exp2_fast(2 * LOG2E * score * reciprocal(scoring.softcap)) + 1);
  return scoring.softcap * tanh;
}

DEVICE char* vector_of(const Tokens& tokens, int token, int head) {
  return tokens.data + token * tokens.token_stride + head * tokens.head_stride;
}

// ---- Pages

DEVICE int slot_of(const BlockTable& table, int request_slot, int position) {
  const int page = position >> table.page_shift;
  const int first = load(table.first_slots + request_slot * table.request_stride + page * table.page_stride);
  return first + position - (page << table.page_shift);
}

constexpr int common_divisor(int a, int b) { return b ? common_divisor(b, a % b) : a; }
constexpr int COMMON_DIM = common_divisor(KEY_DIM, VALUE_DIM);
constexpr int KEY_PARTS = KEY_DIM / COMMON_DIM, VALUE_PARTS = VALUE_DIM / COMMON_DIM;

DEVICE int bits_before(const Layer& layer, int head, int side) {
  constexpr int KEY = KEY_BITS * KEY_PARTS, VALUE = VALUE_BITS * VALUE_PARTS;
  return MIXED ? layer.bits_before[2 * head + side] : head * (KEY + VALUE) + side * KEY;
}
struct Widths {
  int key, value;
  DEVICE int of(int side) const { return side ? value : key; }
};
DEVICE Widths widths_of(const Layer& layer, int head) {
  if (!MIXED) return {KEY_BITS, VALUE_BITS};
  const int middle = bits_before(layer, head, VALUES);
  return {(middle - bits_before(layer, head, KEYS)) / KEY_PARTS,
          (bits_before(layer, head + 1, KEYS) - middle) / VALUE_PARTS};
}

template <int N>
struct Width {
  static constexpr int BITS = N;
};
// Call `body` with a bit width as a type. BUILT is KEY_BITS or VALUE_BITS; if it is 0, dispatch on `bits` at run time.
template <class S, int BUILT, class Body>
DEVICE void with_width(int bits, Body body) {
  if constexpr (BUILT != 0)
    body(Width<BUILT>());
  else if (bits == 2)
    body(Width<2>());
  else if (bits == 4 || S::DIM % 32)
    body(Width<4>());
  else if constexpr (S::DIM % 32 == 0)
    body(Width<1>());
}

// The address of one head's part of the page that holds `slot`.
DEVICE char* page_of(const Layer& layer, int slot, int head) {
  const int before = bits_before(layer, head, KEYS) * (PAGE * COMMON_DIM / 8) + head * SCALE_BYTES;
  return layer.pool + before + (u32)slot / PAGE * layer.page_stride;
}
DEVICE char* codes_in(char* page, Widths widths, int slot, int side) {
  const int parts = side ? VALUE_PARTS : KEY_PARTS;
  return page + (side * PAGE * widths.key * KEY_PARTS + slot % PAGE * widths.of(side) * parts) * (COMMON_DIM / 8);
}
DEVICE u16* scales_in(char* page, Widths widths, int slot, int side) {
  const int codes = (widths.key * KEY_PARTS + widths.value * VALUE_PARTS) * (PAGE * COMMON_DIM / 8);
  return (u16*)(page + codes) + slot % PAGE * TOKEN_SCALES + side * Key::SCALES;
}
