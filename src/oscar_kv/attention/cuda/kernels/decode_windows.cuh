// Decode attention over the exact windows (sink and ring). One warp takes a tile of 64 window positions for 16 queries,
// straight from global memory. In wide decode a block's four warps share a tile, and split its channels.
//
// A piece is 32 channels, of which a lane loads 16 bytes: channels 32j + 8t to 32j + 8t + 7 of token g. That is not
// mma's order of channels, which is harmless because the queries are loaded in the same order.
#pragma once
#include "split_kv.cuh"

constexpr int WINDOW_TILE = 64;
constexpr int OCTETS = WINDOW_TILE / 8;  // groups of 8 tokens
constexpr int SHARERS = WIDE ? 4 : 1;    // warps that share a tile
constexpr int QUAD_QUERIES = TILES > 1 ? 2 : 1;
// How many pieces of a vector each warp loads.
constexpr int KEY_ITERS = (KEY_DIM + 32 * SHARERS - 1) / (32 * SHARERS);
constexpr int VALUE_ITERS = (VALUE_DIM + 32 * SHARERS - 1) / (32 * SHARERS);
constexpr int SCORE_ITERS = KEY_ITERS + (MLA ? VALUE_ITERS : 0);

typedef float4 SharedScores[SHARERS][OCTETS][32];

DEVICE int piece_of(int iter) { return SHARERS * iter + thread_index() / 32 % SHARERS; }
DEVICE void await_sharers() {
  if (WIDE)
    barrier<32 * SHARERS>(0);
  else
    sync_warp();
}

struct Window {
  int start;         // the sequence position of the first new token
  int positions[2];  // sequence positions at window positions `lane` and `lane + 32`, or -1 if not to be read
  char* kept[2];     // the tile's address, for keys and values
};

// Find the sequence positions that a tile holds, and write this step's new keys and values into it.
DEVICE Window open_window(const Decode& args, int request, int head, int tile_start) {
  const Layer& layer = args.layer;
  const int request_slot = load(args.request_slots + request);
  Window window;
  window.start = start_of(args, request);
  const int last = window.start + QUERY_LEN - 1;
  const int newest = window_position(layer, last);
  const int oldest = max(layer.sink, packed_end(args, request));
  const int filled = min(min(last + 1, layer.sink + layer.ring_size) - tile_start, WINDOW_TILE);
  UNROLLED(side, 2) {
    window.kept[side] = exact_of(layer, request_slot, side, head, tile_start);
    if (filled > 0 && piece_of(0) == 0) prefetch(window.kept[side], filled * dim_of(side) * 2);
  }
  UNROLLED(half, 2) {
    const int window_pos = tile_start + 32 * half + lane_index();
    const int in_ring = last - (newest - window_pos) - (window_pos > newest ? layer.ring_size : 0);
    const int position = window_pos < layer.sink ? window_pos : in_ring >= oldest ? in_ring : -1;
    window.positions[half] = window_pos - tile_start < filled ? position : -1;
  }

  // What the new tokens overwrite is too old for any query of this step.
  constexpr int CHUNKS = Key::BLOCKS + Value::BLOCKS;
#pragma unroll 1
  for (int item = thread_index() % (32 * SHARERS); item < QUERY_LEN * CHUNKS; item += 32 * SHARERS) {
    const int token = item / CHUNKS, side = item % CHUNKS >= Key::BLOCKS, chunk = item % CHUNKS - side * Key::BLOCKS;
    const u32 window_pos = (QUERY_LEN == 1 ? newest : window_position(layer, window.start + token)) - tile_start;
    if (window_pos >= WINDOW_TILE) continue;
    const uint4* from = (const uint4*)vector_of(args.inputs[side], request * QUERY_LEN + token, head);
    ((uint4*)((side ? window.kept[1] : window.kept[0]) + window_pos * dim_of(side) * 2))[chunk] = load(from + chunk);
  }
  await_sharers();
  return window;
}

DEVICE bool has_piece(int dim, int piece) {
  return dim % (32 * SHARERS) == 0 || 4 * piece + lane_index() % 4 < dim / 8;
}

// One piece of this quad's token in each octet. Masked tokens may hold anything, so they load as zeros.
struct Slab {
  uint4 words[OCTETS];
};
DEVICE Slab load_slab(const char* tile, int dim, int piece, i64 read) {
  const uint4* own = (const uint4*)(tile + lane_index() / 4 * dim * 2) + 4 * piece + lane_index() % 4;
  Slab slab;
  UNROLLED(n, OCTETS) slab.words[n] = read >> 8 * n & 1 && has_piece(dim, piece) ? own[n * dim] : uint4{0, 0, 0, 0};
  return slab;
}

// The causal mask: a bit for each position of the tile that new token `token` sees.
DEVICE i64 visible_mask(const Window& window, int token) {
  i64 visible = 0;
  UNROLLED(i, QUERY_LEN) {
    const u32 last = window.start + i;
    const u32 low = ballot((u32)window.positions[0] <= last);
    const u32 high = ballot((u32)window.positions[1] <= last);
    if (i == token) visible = (i64)high << 32 | low;
  }
  return visible;
}

// Attend over one tile with 16 of the pass's queries, from `first` on, and write a partial.
DEVICE void attend_window_tile(const Decode& args, int segment, int tile, int first, SharedScores* shared) {
  const int g = lane_index() / 4, t = lane_index() % 4, query = first + g;
  const int pass = segment / args.layer.heads, head = segment % args.layer.heads;
  const int partial = window_partial(args, segment, tile);
  const Window window = open_window(args, request_of(pass), head, tile * WINDOW_TILE);

  // scores[n][2r + e] is query g + 8r against window position 8n + 2t + e.
  float scores[OCTETS][4] = {};
  const i64 read = visible_mask(window, QUERY_LEN - 1) >> g;
  // Two slabs are always in flight: the keys' pieces, with MLA the latent's, then the values'.
  Slab slabs[2];
  auto side_in = [](int iter) { return iter < KEY_ITERS ? KEYS : VALUES; };
  auto piece_in = [](int iter) { return piece_of(iter < KEY_ITERS ? iter : (iter - KEY_ITERS) % VALUE_ITERS); };
  auto fetch = [&](int iter) {
    const int side = side_in(iter);
    if (iter < SCORE_ITERS + VALUE_ITERS)
      slabs[iter % 2] = load_slab(window.kept[side], dim_of(side), piece_in(iter), read);
  };
  UNROLLED(iter, 2) fetch(iter);
  UNROLLED(iter, SCORE_ITERS) {
    const int side = side_in(iter), chunk = (side == KEYS ? LATENT_DIM / 8 : 0) + 4 * piece_in(iter) + t;
    uint4 q[2] = {};
    UNROLLED(r, QUAD_QUERIES) {
      if (has_piece(dim_of(side), piece_in(iter)))
        q[r] = load((const uint4*)query_vector(args.queries, pass, head, query + 8 * r) + chunk);
    }
    UNROLLED(n, OCTETS) {
      const uint4 key = slabs[iter % 2].words[n];
      mma<BF16>(scores[n], q[0].x, q[1].x, q[0].y, q[1].y, key.x, key.y);
      mma<BF16>(scores[n], q[0].z, q[1].z, q[0].w, q[1].w, key.z, key.w);
    }
    fetch(iter + 2);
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
  float inv_sum[2];
  UNROLLED(r, QUAD_QUERIES) {
    const i64 visible = visible_mask(window, query_index(pass, query + 8 * r) / GQA_GROUP) >> 2 * t;
    float row_max = LOG_ZERO, row_sum = 0;
    UNROLLED(n, OCTETS) {
      UNROLLED(e, 2) {
        float& score = scores[n][2 * r + e];
        score = SOFTCAP ? soft_cap(args.scoring, score * args.scoring.scale) : score * args.scoring.scale;
        score = visible >> (8 * n + e) & 1 ? score : minus_infinity();
        row_max = fmaxf(row_max, score);
      }
    }
    row_max = quad_max(row_max);
    UNROLLED(n, OCTETS) {
      weights[n][r] = pack<BF16>(exp2_fast(scores[n][2 * r] - row_max), exp2_fast(scores[n][2 * r + 1] - row_max));
      row_sum += unpack<BF16>(weights[n][r]).x + unpack<BF16>(weights[n][r]).y;
    }
    row_sum = fmaxf(quad_sum(row_sum), TINY);
    inv_sum[r] = reciprocal(row_sum);
    if (t == 0 && piece_of(0) == 0 && is_query(r, first))
      args.lse[partial * QUERIES + query + 8 * r] = row_max + log2f(row_sum);
  }

  // sums[w][2r + e] is channel 32·piece + 8t + 2w + e for query g + 8r.
  UNROLLED(iter, VALUE_ITERS) {
    const int piece = piece_of(iter);
    const Slab& slab = slabs[(SCORE_ITERS + iter) % 2];
    float sums[4][4] = {};
    UNROLLED(k, OCTETS / 2) {
      const u32(&early)[2] = weights[2 * k], (&late)[2] = weights[2 * k + 1];
      const uint4 upper = slab.words[2 * k], lower = slab.words[2 * k + 1];
      mma<BF16>(sums[0], early[0], early[1], late[0], late[1], transpose(upper.x), transpose(lower.x));
      mma<BF16>(sums[1], early[0], early[1], late[0], late[1], transpose(upper.y), transpose(lower.y));
      mma<BF16>(sums[2], early[0], early[1], late[0], late[1], transpose(upper.z), transpose(lower.z));
      mma<BF16>(sums[3], early[0], early[1], late[0], late[1], transpose(upper.w), transpose(lower.w));
    }
    fetch(SCORE_ITERS + iter + 2);
    UNROLLED(r, QUAD_QUERIES) {
      if (!is_query(r, first) || !has_piece(VALUE_DIM, piece)) continue;
      float4* to = (float4*)(partial_output(args, partial, query + 8 * r) + 32 * piece + 8 * t);
      UNROLLED(half, 2) {
        const float *low = sums[2 * half] + 2 * r, *high = sums[2 * half + 1] + 2 * r;
        to[half] = {low[0] * inv_sum[r], low[1] * inv_sum[r], high[0] * inv_sum[r], high[1] * inv_sum[r]};
      }
    }
  }
}
