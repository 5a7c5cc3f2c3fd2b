// The warps that work beside the history: they pack the new tokens and attend over the exact windows.
// No query reads a token's codes before it has left the ring, so nothing in this step waits for the packing.
#pragma once
#include "step.cuh"
#include "write.cuh"

constexpr int EDGE_THREADS = EDGE_WARPS * 32, EXACT_STRIDE = DIM * 2 + 16, PIECES = DIM / 8;
constexpr int PACK_COST = 4;  // window tiles that take as long as packing sixteen rows
constexpr bool STAGED = ROUNDING == FEEDBACK && DIM <= 32 * EDGE_WARPS;  // the feedback fits where the windows go

union alignas(128) EdgeMemory {
  struct {
    Packing rows;
    uint4 triangle[STAGED ? TRIANGLE : 1];
    float4 diagonal[STAGED ? DIAGONAL : 1];
  } packing;
  struct {
    char rows[2][WINDOW_TILE][EXACT_STRIDE];
    float scores[16][WINDOW_TILE + 8];
  } window;
};

DEVICE int edge_thread() { return threadIdx.x - WARPS * 32; }
DEVICE void edge_barrier() { barrier<2, EDGE_THREADS>(); }

// The rounding is a chain of dependent steps in one warp, so all warps first bring what it needs close.
DEVICE void pack_new_tokens(const Step& a, EdgeMemory& memory, int item) {
  const int warp = warp_index() - WARPS, which = item % 2, head = item / 2 % a.layer.heads, first = item / 2 / a.layer.heads * 16;
  const Side& side = a.layer.sides[which];
  auto& packing = memory.packing;
  if (warp == 0 && side.forward.fragments) prefetch(columns_at(side.forward.fragments, head, 0) - lane_index(), DIM * DIM * 2);
  if (warp == 1 && side.mean) prefetch(side.mean + head * DIM, DIM * 4);
  int token[2], row[2], length[2], slot[2];
  bool used[2];
  UNROLLED(r, 2) {
    token[r] = first + lane_index() / 4 + 8 * r, used[r] = token[r] < a.batch;
    row[r] = load(a.rows + min(token[r], a.batch - 1)), length[r] = load(a.lengths + min(token[r], a.batch - 1));
  }
  edge_barrier();
  Feedback feedback = feedback_of(side, head);
  if (STAGED) {
    for (int i = edge_thread(); i < TRIANGLE; i += EDGE_THREADS) copy_16(packing.triangle + i, feedback.triangle + i);
    for (int i = edge_thread(); i < DIAGONAL; i += EDGE_THREADS) copy_16(packing.diagonal + i, feedback.diagonal + i);
    feedback.triangle = packing.triangle, feedback.diagonal = packing.diagonal;
  }
  commit_copies();
  float unit[2];
  rotate_rows<EDGE_WARPS>(packing.rows, unit, side, a.inputs[which], head, token, used, warp);
  await_copies<0>();
  edge_barrier();
  if (warp) return;
  UNROLLED(r, 2) slot[r] = slot_of(a.table, row[r], max(length[r] - 1, 0));
  write_codes(packing.rows, unit, a.layer, which, head, feedback, used, slot);
}

// One request's exact tokens in one KV head, and the queries that read them.
struct Window {
  int segment, sink, ring, length, newest, recent;
  char* kept[2];
  uint4 fresh;  // a thread's piece of the new key and value
  u32 q[PAIRS][4];

  DEVICE Window(const Step& a, int segment) : segment(segment), sink(a.layer.sink), ring(a.layer.ring) {
    const int request = segment / a.layer.heads, head = segment % a.layer.heads, g = lane_index() / 4, t = lane_index() % 4;
    const int row = load(a.rows + request);
    length = load(a.lengths + request), recent = length - packed_end(a, request);
    fresh = load((const uint4*)row_of(a.inputs[edge_thread() / PIECES % 2], request, head) + edge_thread() % PIECES);
    UNROLLED(r, 2) {
      const u32* query = (const u32*)row_of(a.queries, request, head * QUERIES + g + 8 * r) + t;
      UNROLLED(n, BLOCKS) q[n / 2][n % 2 * 2 + r] = 8 * r < QUERIES && g + 8 * r < QUERIES ? load(query + 4 * n) : 0;
    }
    newest = place_of(a.layer, length - 1);
    UNROLLED(side, 2) kept[side] = exact_of(a.layer, row, side, head, 0);
  }

  DEVICE bool sees(int place) const {
    if (place < sink) return place < length;
    return length > sink && place < sink + ring && newest - place + (place > newest ? ring : 0) < recent;
  }
  // How many places from `first` on may hold a token.
  DEVICE int filled(int first) const { return min(length, sink + ring) - first; }
};

// Fill shared memory with a tile, and keep the new token if it belongs there. Returns a bit for each visible place.
DEVICE i64 fetch_tile(EdgeMemory& memory, const Window& window, int first) {
  auto& rows = memory.window.rows;
  const int thread = edge_thread(), filled = window.filled(first);
  edge_barrier();
  UNROLLED(i, PAIRS) {
    const bool even = EDGE_THREADS % PIECES == 0;  // then one address serves all turns
    const int place = even ? i * (EDGE_THREADS / PIECES) + thread / PIECES : (i * EDGE_THREADS + thread) / PIECES;
    const int at = (even ? thread : i * EDGE_THREADS + thread) % PIECES * 16;
    if (place < filled)
      UNROLLED(side, 2) copy_16(rows[side][place] + at, window.kept[side] + first * (DIM * 2) + thread * 16 + i * EDGE_THREADS * 16);
  }
  commit_copies();
  i64 visible = 0;
  UNROLLED(i, WINDOW_TILE / 32) visible |= (i64)ballot(window.sees(first + 32 * i + lane_index())) << 32 * i;
  await_copies<0>();
  edge_barrier();

  const int newest = window.newest - first;
  const bool has_newest = newest >= 0 && newest < WINDOW_TILE, has_gaps = visible != (WINDOW_TILE == 64 ? -1ll : 0xffffffffll);
  if (has_newest && thread < 2 * PIECES) {
    const int side = thread / PIECES, at = thread % PIECES * 16;
    *(uint4*)(rows[side][newest] + at) = *(uint4*)((side ? window.kept[1] : window.kept[0]) + window.newest * (DIM * 2) + at) = window.fresh;
  }
  if (has_gaps)  // a weight of zero does not hide a NaN
    for (int piece = thread; piece < WINDOW_TILE * PIECES; piece += EDGE_THREADS)
      if (!(visible >> piece / PIECES & 1)) ((uint4*)rows[1][piece / PIECES])[piece % PIECES] = {0, 0, 0, 0};
  if (has_newest || has_gaps) edge_barrier();
  return visible;
}

DEVICE void attend_tile(const Step& a, EdgeMemory& memory, const Window& from, int tile) {
  const int warp = edge_thread() / 32, lane = lane_index(), g = lane / 4, t = lane % 4, record = window_record(a, from.segment, tile);
  const u32 visible = fetch_tile(memory, from, tile * WINDOW_TILE) >> (16 * warp + 2 * t);
  auto& window = memory.window;
  auto& q = from.q;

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
    window.scores[g + i / 2 * 8][token] = !(visible >> (8 * half + i % 2) & 1) ? 2 * NOTHING : SOFTCAP ? capped(a, score) : score;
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

// The packing is dealt to the blocks in turn. Each then takes a run of window tiles, shorter if it had more to pack.
DEVICE void work_at_edge(const Step& a, EdgeMemory& memory) {
  const int block = blockIdx.x, packs = (a.batch + 15) / 16 * a.layer.heads * 2, tiles = a.batch * a.layer.heads * a.window_tiles;
  for (int item = block; item < packs; item += a.blocks) pack_new_tokens(a, memory, item);

  const int busy = packs % a.blocks, brief = max(block_share(a, tiles + busy * PACK_COST) - PACK_COST, 0);
  const int full = (max(tiles - busy * brief, 0) + a.blocks - busy - 1) / (a.blocks - busy);
  const int begin = min(block, busy) * brief + max(block - busy, 0) * full, end = min(tiles, begin + (block < busy ? brief : full));
  for (int at = begin; at < end;) {
    const int first = at % a.window_tiles, last = min(a.window_tiles, first + end - at);
    const Window window(a, at / a.window_tiles);
    const int ahead = min(window.filled(first * WINDOW_TILE), min(last - first, 8) * WINDOW_TILE);
    if (last - first > 1 && ahead > 0 && edge_thread() < 32)
      UNROLLED(side, 2) prefetch(window.kept[side] + first * WINDOW_TILE * (DIM * 2), ahead * (DIM * 2));
    for (int tile = first; tile < last; tile++) attend_tile(a, memory, window, tile);
    at += last - first;
  }
}
