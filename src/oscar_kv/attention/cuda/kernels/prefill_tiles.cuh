// Prefill's arguments, its tiles in shared memory, and the QK and PV products (prefill.cu has the picture).
// The macros TILE, STAGES, CONSUMERS and so on are the fields of schedule.py's Prefill.
#pragma once
#include "smem_tile.cuh"

// Wide sums do not fit one warp's registers. So two share 16 queries, and each has half of the values' channels.
constexpr int HALVES = WIDE ? 2 : 1;
constexpr int QUERIES = 64 * CONSUMERS / HALVES;  // of a job
constexpr int QUERY_ROWS = WIDE ? QUERIES : 64;   // of a QueryTile
constexpr int OWN_DIM = VALUE_DIM / HALVES;
constexpr int STEP = TILE < PAGE ? TILE : PAGE;  // tokens that are dequantized at once

constexpr int PRODUCERS = WIDE ? 128 : PAGE;  // threads that fill one tile
DEVICE int producer_thread() { return (INT8 ? fresh_thread_index() : thread_index()) % PRODUCERS; }

// A tile of one request's queries, and the keys that it attends over. From schedule.py. It runs once a KV head.
struct Job {
  int query_start, request_slot;  // query_start is the request's entry of cu_seqlens
  int recalled_start, recalled;   // its run of `Prefill::recalled`, and that run's length
  int query_len, packed_end;      // its new tokens; the end of Windows.packed_range, which begins after the sink
  int first_query;                // among the request's GQA_GROUP·query_len in a KV head, token-major
  int first_tile, packed_tiles;   // of the history, counted from the STEP in which the sink ends
  int exact_tiles;                // over the sink, the ring and the new tokens: all in the last split, else 0
  int partial;                    // the index of its partial output, or -1 if it is not split
  int splits;                     // how many jobs share these queries
};

struct Prefill {
  Layer layer;
  BlockTable block_table;
  Tokens queries, inputs[2], output;
  Scoring scoring;
  float* partials;     // [partials, heads, QUERIES, VALUE_DIM]: normalized, in the model's basis
  float* lse;          // [partials, heads, QUERIES]: log2 of each softmax denominator
  Tokens recalled[2];  // the earlier tokens that are in the windows, from `read_windows`
  const Job* jobs;
  int job_count, blocks;
};

// A block's work in iteration `iter`, as job·heads + head. Jobs are sorted longest first, and assigned in zigzag order.
DEVICE int work_of(const Prefill& args, int iter) {
  return iter * args.blocks + (iter % 2 ? args.blocks - 1 - blockIdx.x : blockIdx.x);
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
  return (u32)args.layer.sink / STEP * STEP + job.first_tile * TILE;
}

// One side's pipeline: producers signal `full`, and consumers `empty`.
struct Mbarriers {
  i64 full[STAGES], empty[STAGES];
};
// The stage and phase of one end of a pipeline.
struct PipeState {
  int stage = 0;
  u32 parity = 0;
  DEVICE void advance() {
    if (++stage < STAGES) return;
    stage = 0;
    parity ^= 1;
  }
};

// What INT8 tiles leave out of their tokens. It comes with the keys.
struct alignas(16) TokenScales {
  float key[TILE], log_value[TILE], per_value[TILE];  // the key's scale; log2 and the reciprocal of the value's
};

typedef Tile<QUERY_ROWS, QUERY_DIM> QueryTile;
struct PrefillMemory {
  QueryTile queries[QUERIES / QUERY_ROWS];
  Tile<TILE, KEY_DIM> keys[STAGES];
  Tile<TILE, VALUE_DIM> values[STAGES];
  Mbarriers mbarriers[2];
  float exchange[HALVES][QUERY_ROWS];  // between the two halves of a wide build
#if INT8
  TokenScales scales[2][STAGES];  // twice the stages, as consumers read them after releasing the keys
  DEVICE TokenScales& scales_at(PipeState at) { return scales[at.parity][at.stage]; }
#endif

  template <class S>
  DEVICE Tile<TILE, S::DIM>& tile(int side, int stage) {
    return ((Tile<TILE, S::DIM>*)(keys + side * STAGES))[stage];
  }
};
static_assert(sizeof(PrefillMemory) <= SHARED_BYTES, "schedule.py reserves too little shared memory");

// A rotation matrix goes through the pipeline like DIM tokens.
template <class S>
constexpr int MATRIX_TILES = (S::DIM + TILE - 1) / TILE;

// ---- QK and PV for a warp group's 64 queries. A warp has 16 of them, in the layout of `Vectors`.

typedef float Scores[TILE / 8][4];
typedef u32 Weights[TILE / 16][4];
constexpr int OWN_PANELS = (OWN_DIM + 63) / 64;
typedef float Sums[OWN_PANELS * 8][4];  // channels past OWN_DIM hold anything

DEVICE int consumer_index() { return warp_index() / 4; }
DEVICE int own_half() { return HALVES == 1 ? 0 : thread_index() / (2 * QUERIES); }

// `issue_qk` uses the queries' channels from FIRST on. With ADD it accumulates onto `scores`.

#if USE_WGMMA
// Wait until at most PENDING wgmma groups run. `result` is the accumulator of the one that ends.
template <int PENDING, class T, int N>
DEVICE void await_result(T (&result)[N][4]) {
  wgmma_wait<PENDING>();
  pin_all(result);
}

template <bool IS_BF16, int FIRST, bool ADD, int DIM>
DEVICE void issue_qk(Scores& scores, QueryTile& queries, Tile<TILE, DIM>& keys) {
  i64 a = smem_descriptor(queries.chunk(0, FIRST / 8), 16), b = smem_descriptor(keys.bytes, 16);
  if (WIDE) pin(a);  // or the descriptor of each k step would hold two registers
  wgmma_fence();
  wgmma<IS_BF16, TILE, ADD>(scores, a, b);
  UNROLLED(k, DIM / 16) {
    if (k) wgmma<IS_BF16, TILE, true>(scores, a + queries.step(k), b + keys.step(k));
  }
  wgmma_commit();
}

template <bool IS_BF16>
DEVICE void issue_pv(Sums& sums, const Weights& weights, Tile<TILE, VALUE_DIM>& values) {
  constexpr int AT_ONCE = OWN_PANELS % 2 ? 1 : 2;  // panels
  const i64 b = smem_descriptor(values.bytes + (WIDE ? consumer_index() : 0) * OWN_PANELS * values.PANEL_BYTES,
                                values.PANEL_BYTES);
  pin_all(sums);
  wgmma_fence();
  UNROLLED(k, TILE / 16) {
    UNROLLED(part, OWN_PANELS / AT_ONCE) {
      const int panel = part * AT_ONCE;
      wgmma<IS_BF16, 64 * AT_ONCE>(sums + 8 * panel, weights[k], b + (panel * values.PANEL_BYTES + k * 2048) / 16);
    }
  }
  wgmma_commit();
}

#else  // The same with mma.sync, which needs no waiting.
template <int PENDING, class T, int N>
DEVICE void await_result(T (&)[N][4]) {}

template <bool IS_BF16, int FIRST, bool ADD, int DIM>
DEVICE void issue_qk(Scores& scores, QueryTile& queries, Tile<TILE, DIM>& keys) {
  const int lane = lane_index();
  if (!ADD)
    UNROLLED(i, TILE / 2) scores[i / 4][i % 4] = 0;
  UNROLLED(k, DIM / 16) {
    u32 a[4];
    ldmatrix<false>(
        a, queries.chunk(threadIdx.x / 32 % (QUERY_ROWS / 16) * 16 + lane % 16, FIRST / 8 + 2 * k + lane / 16));
    UNROLLED(n, TILE / 16) {
      u32 b[4];
      ldmatrix<false>(b, keys.chunk(16 * n + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
      UNROLLED(half, 2) mma<IS_BF16>(scores[2 * n + half], a[0], a[1], a[2], a[3], b[2 * half], b[2 * half + 1]);
    }
  }
}

template <bool IS_BF16>
DEVICE void issue_pv(Sums& sums, const Weights& weights, Tile<TILE, VALUE_DIM>& values) {
  const int lane = lane_index();
  UNROLLED(k, TILE / 16) {
    const u32(&a)[4] = weights[k];
    UNROLLED(pair, OWN_DIM / 16) {
      u32 b[4];
      ldmatrix<true>(
          b, values.chunk(16 * k + lane % 16, 2 * pair + lane / 16) + own_half() * OWN_PANELS * values.PANEL_BYTES);
      UNROLLED(half, 2) mma<IS_BF16>(sums[2 * pair + half], a[0], a[1], a[2], a[3], b[2 * half], b[2 * half + 1]);
    }
  }
}
#endif
