// The warps that work beside the history: they pack the new tokens and attend over the exact windows.
// No query reads a token's codes before it has left the ring, so nothing in this step waits for the packing.
#pragma once
#include "step.cuh"
#include "write.cuh"

constexpr int EDGE_THREADS = EDGE_WARPS * 32, EXACT_STRIDE = DIM * 2 + 16;

union alignas(16) EdgeMemory {
  char codes[EDGE_WARPS][CODES_BYTES];
  struct {
    char rows[2][WINDOW_TILE][EXACT_STRIDE];
    float scores[16][WINDOW_TILE + 8];
  } window;
};

DEVICE int edge_thread() { return threadIdx.x - WARPS * 32; }
DEVICE void edge_barrier() { barrier<2, EDGE_THREADS>(); }

// Packing starts from the last block and the windows from the first, so small batches do both at once.
DEVICE void pack_new_tokens(const Step& a, EdgeMemory& memory) {
  const int warp = edge_thread() / 32, lane = lane_index(), items = (a.batch + 15) / 16 * a.layer.heads * 2;
  for (int item = (warp + 1) * a.blocks - 1 - blockIdx.x; item < items; item += EDGE_WARPS * a.blocks) {
    const int which = item % 2, head = item / 2 % a.layer.heads, first = item / 2 / a.layer.heads * 16;
    const Side& side = a.layer.sides[which];
    prefetch_head(side.forward.fragments, head, DIM * DIM * 2, lane, 32);
    prefetch_head(side.feedback, head, DIM * DIM * 2, lane, 32);
    prefetch_head(side.blocks, head, DIM * 32, lane, 32);
    int token[2], slot[2];
    bool used[2];
    UNROLLED(r, 2) {
      token[r] = first + lane / 4 + 8 * r, used[r] = token[r] < a.batch;
      slot[r] = used[r] ? slot_of(a.table, load(a.rows + token[r]), max(load(a.lengths + token[r]) - 1, 0)) : 0;
    }
    write_codes(a.layer, a.inputs[which], which, head, token, used, slot, memory.codes[warp]);
  }
}

// Which places of a request's exact copy its query sees.
struct Visible {
  int sink, ring, length, newest, recent;

  DEVICE Visible(const Step& a, int request)
      : sink(a.layer.sink), ring(a.layer.ring), length(load(a.lengths + request)), newest(place_of(a.layer, length - 1)),
        recent(length - packed_end(a, request)) {}

  DEVICE bool operator()(int place) const {
    if (place < sink) return place < length;
    return length > sink && place < sink + ring && newest - place + (place > newest ? ring : 0) < recent;
  }
};

DEVICE void attend_window(const Step& a, EdgeMemory& memory, int segment, int tile) {
  constexpr int PIECES = DIM / 8;
  const int warp = edge_thread() / 32, lane = lane_index(), g = lane / 4, t = lane % 4;
  const int request = segment / a.layer.heads, head = segment % a.layer.heads, first = tile * WINDOW_TILE;
  const int row = load(a.rows + request), record = window_record(a, segment, tile);
  const Visible visible(a, request);
  auto& window = memory.window;

  edge_barrier();
  UNROLLED(side, 2) {
    const char *kept = exact_of(a.layer, row, side, head, 0), *fresh = row_of(a.inputs[side], request, head);
    UNROLLED(i, PAIRS) {
      const int piece = i * EDGE_THREADS + edge_thread(), place = first + piece / PIECES, at = piece % PIECES * 16;
      const bool seen = visible(place);
      copy_16(window.rows[side][piece / PIECES] + at, (seen && place != visible.newest ? kept + place * (DIM * 2) : fresh) + at, seen);
    }
  }
  commit_copies();
  u32 q[PAIRS][4];
  UNROLLED(k, PAIRS) UNROLLED(i, 4) {
    const int query = g + i % 2 * 8;
    q[k][i] = i % 2 * 8 < QUERIES && query < QUERIES
        ? load((const u32*)row_of(a.queries, request, head * QUERIES + query) + 8 * k + i / 2 * 4 + t) : 0;
  }
  await_copies<0>();
  edge_barrier();

  if (visible.newest >= first && visible.newest < first + WINDOW_TILE)
    for (int piece = edge_thread(); piece < 2 * PIECES; piece += EDGE_THREADS)
      ((uint4*)exact_of(a.layer, row, piece / PIECES, head, visible.newest))[piece % PIECES] =
          ((const uint4*)window.rows[piece / PIECES][visible.newest - first])[piece % PIECES];

  // Each warp scores 16 tokens, then sums some channels over all of them. Query heads are the rows here.
  float dots[2][4] = {};
  UNROLLED(k, PAIRS) {
    u32 keys[4];
    load_matrices<false>(keys, window.rows[0][16 * warp + lane / 16 * 8 + lane % 8] + 32 * k + lane / 8 % 2 * 16);
    UNROLLED(half, 2) mma<BF16>(dots[half], q[k][0], q[k][1], q[k][2], q[k][3], keys[2 * half], keys[2 * half + 1]);
  }
  UNROLLED(half, 2) UNROLLED(i, QUERIES > 8 ? 4 : 2) {
    const int token = 16 * warp + 8 * half + 2 * t + i % 2;
    const float score = dots[half][i] * a.scale;
    window.scores[g + i / 2 * 8][token] = !visible(first + token) ? 2 * NOTHING : SOFTCAP ? capped(a, score) : score;
  }
  edge_barrier();

  u32 weights[EDGE_WARPS][4] = {};
  float share[2] = {};
  UNROLLED(r, QUERIES > 8 ? 2 : 1) {
    float2 scores[2 * EDGE_WARPS];
    float most = NOTHING, total = 0;
    UNROLLED(n, 2 * EDGE_WARPS) {
      scores[n] = *(const float2*)&window.scores[g + 8 * r][8 * n + 2 * t];
      most = fmaxf(most, fmaxf(scores[n].x, scores[n].y));
    }
    most = quad_max(most);
    UNROLLED(n, 2 * EDGE_WARPS) {
      const u32 pair = weights[n / 2][n % 2 * 2 + r] = pack<BF16>(exp2_fast(scores[n].x - most), exp2_fast(scores[n].y - most));
      total += unpack<BF16>(pair).x + unpack<BF16>(pair).y;
    }
    total = fmaxf(quad_sum(total), TINY);
    share[r] = reciprocal(total);
    if (warp == 0 && t == 0 && g + 8 * r < QUERIES) a.weights[record * QUERIES + g + 8 * r] = most + log2f(total);
  }
  for (int pair = warp; pair < PAIRS; pair += EDGE_WARPS) {
    float sums[2][4] = {};
    UNROLLED(k, EDGE_WARPS) {
      u32 values[4];
      load_matrices<true>(values, window.rows[1][16 * k + lane % 16] + 32 * pair + lane / 16 * 16);
      UNROLLED(half, 2) mma<BF16>(sums[half], weights[k][0], weights[k][1], weights[k][2], weights[k][3], values[2 * half], values[2 * half + 1]);
    }
    UNROLLED(half, 2) UNROLLED(r, 2) if (g + 8 * r < QUERIES)
      *(float2*)(a.partials + ((i64)record * QUERIES + g + 8 * r) * DIM + 16 * pair + 8 * half + 2 * t) = {
          sums[half][2 * r] * share[r], sums[half][2 * r + 1] * share[r]};
  }
}

DEVICE void prefetch_window(const Step& a, int segment, int tile) {
  const int request = segment / a.layer.heads, row = load(a.rows + request), first = tile * WINDOW_TILE;
  const int places = min(WINDOW_TILE, min(load(a.lengths + request), a.layer.sink + a.layer.ring) - first);
  UNROLLED(side, 2)
    prefetch_head(exact_of(a.layer, row, side, segment % a.layer.heads, first), 0, places * DIM * 2, edge_thread(), EDGE_THREADS);
}

DEVICE void work_at_edge(const Step& a, EdgeMemory& memory) {
  pack_new_tokens(a, memory);
  const int items = a.batch * a.layer.heads * a.window_tiles;
  for (int item = blockIdx.x; item < items; item += a.blocks) {
    const int next = item + a.blocks;
    if (next < items) prefetch_window(a, next / a.window_tiles, next % a.window_tiles);
    attend_window(a, memory, item / a.window_tiles, item % a.window_tiles);
  }
}
