// A decode step's exact windows. One warp takes a tile of 64 places, straight from global memory.
//
// A lane loads 16 bytes at a time: channels 32j + 8t to 32j + 8t + 7 of token g. That is not the order in which `mma`
// numbers channels, which does not matter as long as the queries are loaded alike.
#pragma once
#include "line.cuh"

constexpr int WINDOW_TILE = 64;
constexpr int OCTETS = WINDOW_TILE / 8;  // of tokens
constexpr int PIECES = (DIM + 31) / 32;  // that a lane loads of a vector

struct Window {
  int start;         // the position of the first new token
  int positions[2];  // of the tokens at places `lane` and `lane + 32`, or -1 where none is read exactly
  char* kept[2];     // by side: the tile's first place
};

DEVICE Window open_window(const Decode& args, int request, int head, int first_place) {
  const Layer& layer = args.layer;
  const int row = load(args.rows + request);
  Window window;
  window.start = start_of(args, request);
  const int last = window.start + COUNT - 1;
  const int newest = place_of(layer, last);
  const int oldest = max(layer.sink, packed_end(args, request));
  const int filled = min(min(last + 1, layer.sink + layer.ring) - first_place, WINDOW_TILE);
  UNROLLED(side, 2) {
    window.kept[side] = exact_of(layer, row, side, head, first_place);
    if (filled > 0) prefetch(window.kept[side], filled * VECTOR_BYTES);
  }
  UNROLLED(half, 2) {
    const int place = first_place + 32 * half + lane_index();
    const int in_ring = last - (newest - place) - (place > newest ? layer.ring : 0);
    const int position = place < layer.sink ? place : in_ring >= oldest ? in_ring : -1;
    window.positions[half] = place - first_place < filled ? position : -1;
  }

  // Store the new tokens that belong here. They take places that no query of this step would read.
#pragma unroll 1
  for (int item = lane_index(); item < COUNT * 2 * BLOCKS; item += 32) {
    const int token = item / (2 * BLOCKS), side = item / BLOCKS % 2, chunk = item % BLOCKS;
    const u32 place = (COUNT == 1 ? newest : place_of(layer, window.start + token)) - first_place;
    if (place >= WINDOW_TILE) continue;
    const uint4* from = (const uint4*)vector_of(args.inputs[side], request * COUNT + token, head);
    ((uint4*)((side ? window.kept[1] : window.kept[0]) + place * VECTOR_BYTES))[chunk] = load(from + chunk);
  }
  sync_warp();
  return window;
}

DEVICE bool has_piece(int piece) { return DIM % 32 == 0 || 4 * piece + lane_index() % 4 < BLOCKS; }

// One piece of this quad's token in each octet. A place that is not read may hold anything, so it counts as zeros.
struct Slab {
  uint4 words[OCTETS];
};
DEVICE Slab load_slab(const char* tile, int piece, i64 read) {
  const uint4* own = (const uint4*)(tile + lane_index() / 4 * VECTOR_BYTES) + 4 * piece + lane_index() % 4;
  Slab slab;
  UNROLLED(n, OCTETS) slab.words[n] = read >> 8 * n & 1 && has_piece(piece) ? own[n * DIM] : uint4{0, 0, 0, 0};
  return slab;
}

// A bit for each place that the query of new token `token` sees.
DEVICE i64 visible_places(const Window& window, int token) {
  i64 visible = 0;
  UNROLLED(i, COUNT) {
    const u32 last = window.start + i;
    const u32 low = ballot((u32)window.positions[0] <= last);
    const u32 high = ballot((u32)window.positions[1] <= last);
    if (i == token) visible = (i64)high << 32 | low;
  }
  return visible;
}

DEVICE void attend_window_tile(const Decode& args, int segment, int tile) {
  const int g = lane_index() / 4, t = lane_index() % 4;
  const int pass = segment / args.layer.heads, head = segment % args.layer.heads;
  const int record = window_record(args, segment, tile);
  const Window window = open_window(args, request_of(pass), head, tile * WINDOW_TILE);

  // scores[n][2r + e] is query g + 8r against place 8n + 2t + e.
  float scores[OCTETS][4] = {};
  const i64 read = visible_places(window, COUNT - 1) >> g;
  // Two slabs are always on their way: the keys' pieces in turn, then the values'.
  Slab slabs[2];
  auto fetch = [&](int turn) {
    if (turn < 2 * PIECES) slabs[turn % 2] = load_slab(window.kept[turn / PIECES], turn % PIECES, read);
  };
  UNROLLED(turn, 2) fetch(turn);
  UNROLLED(piece, PIECES) {
    uint4 q[2] = {};
    UNROLLED(r, TILES) {
      if (has_piece(piece))
        q[r] = load((const uint4*)query_vector(args.queries, pass, head, g + 8 * r) + 4 * piece + t);
    }
    UNROLLED(n, OCTETS) {
      const uint4 key = slabs[piece % 2].words[n];
      mma<BF16>(scores[n], q[0].x, q[1].x, q[0].y, q[1].y, key.x, key.y);
      mma<BF16>(scores[n], q[0].z, q[1].z, q[0].w, q[1].w, key.z, key.w);
    }
    fetch(piece + 2);
  }

  u32 weights[OCTETS][2] = {};
  float per_total[2];
  UNROLLED(r, TILES) {
    const i64 visible = visible_places(window, query_index(pass, g + 8 * r) / SHARE) >> 2 * t;
    float most = NOTHING, total = 0;
    UNROLLED(n, OCTETS) {
      UNROLLED(e, 2) {
        float& score = scores[n][2 * r + e];
        score = SOFTCAP ? capped(args.scoring, score * args.scoring.scale) : score * args.scoring.scale;
        score = visible >> (8 * n + e) & 1 ? score : minus_infinity();
        most = fmaxf(most, score);
      }
    }
    most = quad_max(most);
    UNROLLED(n, OCTETS) {
      weights[n][r] = pack<BF16>(exp2_fast(scores[n][2 * r] - most), exp2_fast(scores[n][2 * r + 1] - most));
      total += unpack<BF16>(weights[n][r]).x + unpack<BF16>(weights[n][r]).y;
    }
    total = fmaxf(quad_sum(total), TINY);
    per_total[r] = reciprocal(total);
    if (t == 0 && is_query(r)) args.weights[record * QUERIES + g + 8 * r] = most + log2f(total);
  }

  // sums[w][2r + e] is channel 32·piece + 8t + 2w + e for query g + 8r.
  UNROLLED(piece, PIECES) {
    const Slab& slab = slabs[(PIECES + piece) % 2];
    float sums[4][4] = {};
    UNROLLED(k, OCTETS / 2) {
      const u32(&early)[2] = weights[2 * k], (&late)[2] = weights[2 * k + 1];
      const uint4 first = slab.words[2 * k], second = slab.words[2 * k + 1];
      mma<BF16>(sums[0], early[0], early[1], late[0], late[1], transpose(first.x), transpose(second.x));
      mma<BF16>(sums[1], early[0], early[1], late[0], late[1], transpose(first.y), transpose(second.y));
      mma<BF16>(sums[2], early[0], early[1], late[0], late[1], transpose(first.z), transpose(second.z));
      mma<BF16>(sums[3], early[0], early[1], late[0], late[1], transpose(first.w), transpose(second.w));
    }
    fetch(PIECES + piece + 2);
    UNROLLED(r, TILES) {
      if (!is_query(r) || !has_piece(piece)) continue;
      float4* to = (float4*)(partial_of(args, record, g + 8 * r) + 32 * piece + 8 * t);
      UNROLLED(half, 2) {
        const float *low = sums[2 * half] + 2 * r, *high = sums[2 * half + 1] + 2 * r;
        to[half] = {low[0] * per_total[r], low[1] * per_total[r], high[0] * per_total[r], high[1] * per_total[r]};
      }
    }
  }
}

// Tiles are dealt to the blocks from the last one down, as the first ones pack. In a block, a free warp takes the next.
DEVICE void attend_windows(const Decode& args, int& taken) {
  const int tiles = pass_count(args) * args.layer.heads * args.window_tiles;
  while (true) {
    const int turn = shuffle(lane_index() == 0 ? atomicAdd(&taken, 1) : 0, 0);
    const int tile = (turn + 1) * args.blocks - 1 - blockIdx.x;
    if (tile >= tiles) return;
    attend_window_tile(args, tile / args.window_tiles, tile % args.window_tiles);
  }
}
