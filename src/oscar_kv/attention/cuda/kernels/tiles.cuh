// Prefill's arguments, its tiles in shared memory, and their products (prefill.cu has the picture).
// The build defines SHARE (query heads a KV head), SOFTCAP, READERS (warpgroups), TILE (tokens), STAGES, and
// GROUP_PRODUCTS where the card has warpgroup products.
#pragma once
#include "vectors.cuh"

constexpr int QUERIES = 64 * READERS;  // of a job

// Some queries of one span, and the keys that they meet. schedule.py makes these; each stands for all KV heads.
struct Job {
  int offset, row, start, count;  // the span, whose first token is number `offset` of the inputs
  int packed_begin, packed_end;   // its Windows.packed_range
  int first_query;                // of the span's SHARE·count in a KV head, token by token
  int first_tile, packed_tiles;   // of the history, counted from the page in which the sink ends
  int exact_tiles;                // over the sink, the ring and the span itself, in that order; 0 or all
  int record;                     // or -1 if no other job has these queries
  int records;                    // how many jobs have them
};

struct Prefill {
  Layer layer;
  Table table;
  Tokens queries, inputs[2], output;
  Scoring scoring;
  float* partials;  // [records, heads, QUERIES, DIM]: normalized, in the model's basis
  float* weights;   // [records, heads, QUERIES]: log2 of each softmax denominator
  const Job* jobs;
  int job_count, blocks;
};

// What a block does in turn `turn`: job·heads + head. Jobs come longest first, and are dealt back and forth.
DEVICE int work_of(const Prefill& args, int turn) {
  return turn * args.blocks + (turn % 2 ? args.blocks - 1 - blockIdx.x : blockIdx.x);
}
DEVICE bool is_work(const Prefill& args, int work) { return work < args.job_count * args.layer.heads; }
DEVICE Job job_of(const Prefill& args, int index) {
  struct Words {
    uint4 words[sizeof(Job) / 16];
  };
  union {
    Words loaded;
    Job job;
  };
  UNROLLED(i, sizeof(Job) / 16) loaded.words[i] = load((const uint4*)(args.jobs + index) + i);
  return job;
}
DEVICE int first_packed(const Prefill& args, const Job& job) {
  return (u32)args.layer.sink / PAGE * PAGE + job.first_tile * TILE;
}
DEVICE int exact_prefix(const Job& job) { return job.start - (job.packed_end - job.packed_begin); }

// ---- Tiles. LINES vectors of 16-bit numbers lie in panels of 64 channels, 128 bytes a line. A line's chunks of 8
// channels are swizzled, so that the same chunk of 8 neighbouring lines falls into different banks.

constexpr int PANELS = (DIM + 63) / 64;

template <int LINES>
struct alignas(1024) Tile {
  static constexpr int PANEL_BYTES = LINES * 128;
  char bytes[PANELS * PANEL_BYTES];

  DEVICE char* chunk(int line, int index) {
    return bytes + index / 8 * PANEL_BYTES + ((line * 128 + line % 8 * 16) ^ (index % 8 * 16));
  }
};

// One side's tiles on their way from the warps that fill them to those that read them.
struct Signals {
  i64 full[STAGES], free[STAGES];
};
struct PrefillMemory {
  Tile<64> queries[READERS];
  Tile<TILE> tiles[2][STAGES];
  Signals signals[2];
};
static_assert(sizeof(PrefillMemory) <= SHARED_BYTES, "variant.py reserves too little shared memory");

constexpr int MATRIX_TILES = (DIM + TILE - 1) / TILE;  // a matrix passes through like DIM tokens

// Both ends count the tiles of a side.
struct Cursor {
  int stage = 0;
  u32 parity = 0;
  DEVICE void advance() {
    if (++stage < STAGES) return;
    stage = 0;
    parity ^= 1;
  }
};

// ---- Products, for a warpgroup's 64 queries. A warp has 16 of them, laid out as `Vectors` are.

typedef float Scores[TILE / 8][4];
typedef u32 Weights[TILE / 16][4];
typedef float Sums[PANELS * 8][4];  // channels past DIM hold anything

#if GROUP_PRODUCTS
template <int N>
DEVICE void pin_all(float (&x)[N][4]) {
  UNROLLED(i, 4 * N) pin(x[i / 4][i % 4]);
}
// Wait until no more than PENDING products run. `result` is that of the one which ends.
template <int PENDING, int N>
DEVICE void await_result(float (&result)[N][4]) {
  await_products<PENDING>();
  pin_all(result);
}

template <bool BRAIN>
DEVICE void start_scores(Scores& scores, Tile<64>& queries, Tile<TILE>& keys) {
  const i64 a = describe(queries.bytes, 16), b = describe(keys.bytes, 16);
  begin_products();
  group_product<BRAIN, TILE, false>(scores, a, b);
  UNROLLED(k, PAIRS) {
    const int panel = k / 4, within = k % 4 * 32;
    if (k == 0) continue;
    group_product<BRAIN, TILE, true>(scores, a + (panel * queries.PANEL_BYTES + within) / 16,
                                     b + (panel * keys.PANEL_BYTES + within) / 16);
  }
  commit_products();
}

template <bool BRAIN>
DEVICE void start_sums(Sums& sums, const Weights& weights, Tile<TILE>& values) {
  constexpr int AT_ONCE = PANELS % 2 ? 1 : 2;  // panels
  const i64 b = describe(values.bytes, values.PANEL_BYTES);
  pin_all(sums);
  begin_products();
  UNROLLED(k, TILE / 16) {
    UNROLLED(part, PANELS / AT_ONCE) {
      const int panel = part * AT_ONCE;
      group_product<BRAIN, 64 * AT_ONCE>(sums + 8 * panel, weights[k],
                                         b + (panel * values.PANEL_BYTES + k * 2048) / 16);
    }
  }
  commit_products();
}

#else  // The same from each warp's own products, which end at once.
template <int PENDING, int N>
DEVICE void await_result(float (&)[N][4]) {}

template <bool BRAIN>
DEVICE void start_scores(Scores& scores, Tile<64>& queries, Tile<TILE>& keys) {
  const int lane = lane_index();
  UNROLLED(i, TILE / 2) scores[i / 4][i % 4] = 0;
  UNROLLED(k, PAIRS) {
    u32 a[4];
    load_matrices<false>(a, queries.chunk(threadIdx.x / 32 % 4 * 16 + lane % 16, 2 * k + lane / 16));
    UNROLLED(n, TILE / 16) {
      u32 b[4];
      load_matrices<false>(b, keys.chunk(16 * n + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
      UNROLLED(half, 2) mma<BRAIN>(scores[2 * n + half], a[0], a[1], a[2], a[3], b[2 * half], b[2 * half + 1]);
    }
  }
}

template <bool BRAIN>
DEVICE void start_sums(Sums& sums, const Weights& weights, Tile<TILE>& values) {
  const int lane = lane_index();
  UNROLLED(k, TILE / 16) {
    const u32(&a)[4] = weights[k];
    UNROLLED(pair, PAIRS) {
      u32 b[4];
      load_matrices<true>(b, values.chunk(16 * k + lane % 16, 2 * pair + lane / 16));
      UNROLLED(half, 2) mma<BRAIN>(sums[2 * pair + half], a[0], a[1], a[2], a[3], b[2 * half], b[2 * half + 1]);
    }
  }
}
#endif
