// A decode step's exact windows. One warp takes a tile of 64 places for 16 queries, straight from global memory.
// Where the vectors are wide, a block's four warps do, and take turns at their pieces.
//
// A lane loads 16 bytes at a time: channels 32j + 8t to 32j + 8t + 7 of token g. That is not the order in which `mma`
// numbers channels, which does not matter as long as the queries are loaded alike.
#pragma once
#include "line.cuh"

constexpr int WINDOW_TILE = 64;
constexpr int OCTETS = WINDOW_TILE / 8;  // of tokens
constexpr int SHARERS = WIDE ? 4 : 1;
constexpr int ROWS = TILES > 1 ? 2 : 1;  // queries of a quad
// The pieces that a lane loads of a vector.
constexpr int KEY_TURNS = (KEY_DIM + 32 * SHARERS - 1) / (32 * SHARERS);
constexpr int VALUE_TURNS = (VALUE_DIM + 32 * SHARERS - 1) / (32 * SHARERS);
constexpr int SCORE_TURNS = KEY_TURNS + (LATENT ? VALUE_TURNS : 0);

typedef float4 SharedScores[SHARERS][OCTETS][32];

DEVICE int piece_of(int turn) { return SHARERS * turn + thread_index() / 32 % SHARERS; }
DEVICE void await_sharers() {
  if (WIDE)
    barrier<32 * SHARERS>(0);
  else
    sync_warp();
}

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
    if (filled > 0 && piece_of(0) == 0) prefetch(window.kept[side], filled * dim_of(side) * 2);
  }
  UNROLLED(half, 2) {
    const int place = first_place + 32 * half + lane_index();
    const int in_ring = last - (newest - place) - (place > newest ? layer.ring : 0);
    const int position = place < layer.sink ? place : in_ring >= oldest ? in_ring : -1;
    window.positions[half] = place - first_place < filled ? position : -1;
  }

  // Store the new tokens that belong here. They take places that no query of this step would read.
  constexpr int CHUNKS = Key::BLOCKS + Value::BLOCKS;
#pragma unroll 1
  for (int item = thread_index() % (32 * SHARERS); item < COUNT * CHUNKS; item += 32 * SHARERS) {
    const int token = item / CHUNKS, side = item % CHUNKS >= Key::BLOCKS, chunk = item % CHUNKS - side * Key::BLOCKS;
    const u32 place = (COUNT == 1 ? newest : place_of(layer, window.start + token)) - first_place;
    if (place >= WINDOW_TILE) continue;
    const uint4* from = (const uint4*)vector_of(args.inputs[side], request * COUNT + token, head);
    ((uint4*)((side ? window.kept[1] : window.kept[0]) + place * dim_of(side) * 2))[chunk] = load(from + chunk);
  }
  await_sharers();
  return window;
}

DEVICE bool has_piece(int dim, int piece) {
  return dim % (32 * SHARERS) == 0 || 4 * piece + lane_index() % 4 < dim / 8;
}

// One piece of this quad's token in each octet. A place that is not read may hold anything, so it counts as zeros.
struct Slab {
  uint4 words[OCTETS];
};
DEVICE Slab load_slab(const char* tile, int dim, int piece, i64 read) {
  const uint4* own = (const uint4*)(tile + lane_index() / 4 * dim * 2) + 4 * piece + lane_index() % 4;
  Slab slab;
  UNROLLED(n, OCTETS) slab.words[n] = read >> 8 * n & 1 && has_piece(dim, piece) ? own[n * dim] : uint4{0, 0, 0, 0};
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

// For the pass's queries from `first` on.
DEVICE void attend_window_tile(const Decode& args, int segment, int tile, int first, SharedScores* shared) {
  const int g = lane_index() / 4, t = lane_index() % 4, query = first + g;
  const int pass = segment / args.layer.heads, head = segment % args.layer.heads;
  const int record = window_record(args, segment, tile);
  const Window window = open_window(args, request_of(pass), head, tile * WINDOW_TILE);

  // scores[n][2r + e] is query g + 8r against place 8n + 2t + e.
  float scores[OCTETS][4] = {};
  const i64 read = visible_places(window, COUNT - 1) >> g;
  // Two slabs are always on their way: the keys' pieces in turn, a latent's, then the values'.
  Slab slabs[2];
  auto side_in = [](int turn) { return turn < KEY_TURNS ? KEYS : VALUES; };
  auto piece_in = [](int turn) { return piece_of(turn < KEY_TURNS ? turn : (turn - KEY_TURNS) % VALUE_TURNS); };
  auto fetch = [&](int turn) {
    const int side = side_in(turn);
    if (turn < SCORE_TURNS + VALUE_TURNS)
      slabs[turn % 2] = load_slab(window.kept[side], dim_of(side), piece_in(turn), read);
  };
  UNROLLED(turn, 2) fetch(turn);
  UNROLLED(turn, SCORE_TURNS) {
    const int side = side_in(turn), chunk = (side == KEYS ? LATENT_DIM / 8 : 0) + 4 * piece_in(turn) + t;
    uint4 q[2] = {};
    UNROLLED(r, ROWS) {
      if (has_piece(dim_of(side), piece_in(turn)))
        q[r] = load((const uint4*)query_vector(args.queries, pass, head, query + 8 * r) + chunk);
    }
    UNROLLED(n, OCTETS) {
      const uint4 key = slabs[turn % 2].words[n];
      mma<BF16>(scores[n], q[0].x, q[1].x, q[0].y, q[1].y, key.x, key.y);
      mma<BF16>(scores[n], q[0].z, q[1].z, q[0].w, q[1].w, key.z, key.w);
    }
    fetch(turn + 2);
  }
  if (WIDE) {
    UNROLLED(n, OCTETS)
      (*shared)[piece_of(0)][n][lane_index()] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
    await_sharers();
    UNROLLED(n, OCTETS) {
      UNROLLED(warp, SHARERS) {
        float part[4];
        spread(part, (*shared)[warp][n][lane_index()]);
        UNROLLED(i, 4) scores[n][i] = warp ? scores[n][i] + part[i] : part[i];
      }
    }
  }

  u32 weights[OCTETS][2] = {};
  float per_total[2];
  UNROLLED(r, ROWS) {
    const i64 visible = visible_places(window, query_index(pass, query + 8 * r) / SHARE) >> 2 * t;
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
    if (t == 0 && piece_of(0) == 0 && is_query(r, first))
      args.weights[record * QUERIES + query + 8 * r] = most + log2f(total);
  }

  // sums[w][2r + e] is channel 32·piece + 8t + 2w + e for query g + 8r.
  UNROLLED(turn, VALUE_TURNS) {
    const int piece = piece_of(turn);
    const Slab& slab = slabs[(SCORE_TURNS + turn) % 2];
    float sums[4][4] = {};
    UNROLLED(k, OCTETS / 2) {
      const u32(&early)[2] = weights[2 * k], (&late)[2] = weights[2 * k + 1];
      const uint4 upper = slab.words[2 * k], lower = slab.words[2 * k + 1];
      mma<BF16>(sums[0], early[0], early[1], late[0], late[1], transpose(upper.x), transpose(lower.x));
      mma<BF16>(sums[1], early[0], early[1], late[0], late[1], transpose(upper.y), transpose(lower.y));
      mma<BF16>(sums[2], early[0], early[1], late[0], late[1], transpose(upper.z), transpose(lower.z));
      mma<BF16>(sums[3], early[0], early[1], late[0], late[1], transpose(upper.w), transpose(lower.w));
    }
    fetch(SCORE_TURNS + turn + 2);
    UNROLLED(r, ROWS) {
      if (!is_query(r, first) || !has_piece(VALUE_DIM, piece)) continue;
      float4* to = (float4*)(partial_of(args, record, query + 8 * r) + 32 * piece + 8 * t);
      UNROLLED(half, 2) {
        const float *low = sums[2 * half] + 2 * r, *high = sums[2 * half + 1] + 2 * r;
        to[half] = {low[0] * per_total[r], low[1] * per_total[r], high[0] * per_total[r], high[1] * per_total[r]};
      }
    }
  }
}
