// Decode attention over the windows (sink and ring). One warp takes a tile of 64 window positions for 16 queries,
// straight from global memory. In wide decode a block's four warps share a tile, and split its channels.
//
// A piece is 64 bytes of a vector, of which a lane loads 16: those from 16t on, of token g. That is not mma's order of
// channels, which is harmless because the queries are loaded in the same order. As in the history (smem_page.cuh),
// 8-bit codes go to the tensor cores as subnormal bf16, and their scales apply to the scores and the weights.
#pragma once
#include "split_kv.cuh"
#include "windows.cuh"

constexpr int WINDOW_TILE = 64;
constexpr int OCTETS = WINDOW_TILE / 8;  // groups of 8 tokens
constexpr int SHARERS = WIDE ? 4 : 1;    // warps that share a tile
constexpr int QUAD_QUERIES = TILES > 1 ? 2 : 1;
constexpr int LANE_CHANNELS = 16 / ELEMENT_BYTES, PIECE = 4 * LANE_CHANNELS;
// How many pieces of a vector each warp loads.
constexpr int KEY_ITERS = (KEY_DIM + PIECE * SHARERS - 1) / (PIECE * SHARERS);
constexpr int VALUE_ITERS = (VALUE_DIM + PIECE * SHARERS - 1) / (PIECE * SHARERS);
constexpr int SCORE_ITERS = KEY_ITERS + (MLA ? VALUE_ITERS : 0);
// Codes carry a factor of 2^-133. What they multiply is lifted, and DROP then leaves the true product.
constexpr float LIFT = CODED ? 0x1p60f : 1, DROP = CODED ? 0x1p73f : 1;
constexpr u32 OFFSET_PAIR = CODE_OFFSET * 0x10001u;
constexpr bool BF16_MMA = CODED || BF16;

typedef float4 SharedScores[SHARERS][OCTETS][32];
typedef float TileScores[OCTETS][4];  // [n][2r + e] is query g + 8r against window position 8n + 2t + e

DEVICE int piece_of(int iter) { return SHARERS * iter + thread_index() / 32 % SHARERS; }
DEVICE void await_sharers() {
  if (WIDE)
    barrier<32 * SHARERS>(0);
  else
    sync_warp();
}
// Bytes 0 and 2 of a word, or 1 and 3, as a pair.
DEVICE u32 code_pair(u32 word, int odd) { return odd ? permute(word, 0, 0x4341) : word & 0x00ff00ff; }

// A lane knows the tile's positions `lane` and `lane + 32`.
struct Window {
  int start;         // the sequence position of the first new token
  int positions[2];  // in the sequence, or -1 if not to be read
  WindowSlot slots[2];

  // What the lane of position 8n + `index` has in `own`.
  template <class T>
  static DEVICE T of(const T (&own)[2], int n, int index) {
    return shuffle(own[n / 4], n % 4 * 8 + index);
  }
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
  const int filled = is_padding(args, request) ? 0 : min(last + 1, layer.sink + layer.ring_size);
  UNROLLED(half, 2) {
    const int index = 32 * half + lane_index(), window_pos = tile_start + index;
    const int in_ring = last - (newest - window_pos) - (window_pos > newest ? layer.ring_size : 0);
    const int position = window_pos < layer.sink ? window_pos : in_ring >= oldest ? in_ring : -1;
    window.positions[half] = window_pos < filled ? position : -1;
    WindowSlot& slot = window.slots[half] = {};
    if (window.positions[half] < 0) continue;
    slot = window_slot(layer, args.block_table, request_slot, window_pos);
    if (piece_of(0) || slot.offset % 16) continue;
    const int run = min(16, layer.entry_size - slot.offset) * ELEMENT_BYTES;
    UNROLLED(side, 2) {
      if (side == VALUES || KEY_ITERS > 2) prefetch_alone(slot.vector(layer, side, head), run * dim_of(side));
    }
  }

  // What the new tokens overwrite is too old for any query of this step. Half a warp stores each side.
#pragma unroll 1
  for (int token = piece_of(0); token < QUERY_LEN && filled; token += SHARERS) {
    const int window_pos = QUERY_LEN == 1 ? newest : window_position(layer, window.start + token);
    if ((u32)(window_pos - tile_start) >= WINDOW_TILE) continue;
    const int side = lane_index() / 16;
    store_in_window<16>(layer, window_slot(layer, args.block_table, request_slot, window_pos), side, head,
                        vector_of(args.inputs[side], request * QUERY_LEN + token, head), true);
  }
  await_sharers();
  return window;
}

// This lane's first channel of a piece, and whether the vector has it.
DEVICE int channel_in(int piece) { return PIECE * piece + LANE_CHANNELS * (lane_index() % 4); }
DEVICE bool has_piece(int dim, int piece) { return dim % (PIECE * SHARERS) == 0 || channel_in(piece) < dim; }

// One piece of this quad's token in each octet. Masked tokens may hold anything, so they load as zeros.
struct Slab {
  uint4 words[OCTETS];
};
DEVICE Slab load_slab(const Layer& layer, const Window& window, int side, int head, int piece) {
  i64 vectors[2];
  UNROLLED(half, 2) vectors[half] = window.slots[half].entry ? (i64)window.slots[half].vector(layer, side, head) : 0;
  Slab slab;
  UNROLLED(n, OCTETS) {
    const uint4* vector = (const uint4*)Window::of(vectors, n, lane_index() / 4);
    const bool wanted = vector && has_piece(dim_of(side), piece);
    slab.words[n] = wanted ? load_streaming(vector + channel_in(piece) / LANE_CHANNELS) : uint4{0, 0, 0, 0};
  }
  return slab;
}
DEVICE u32 word_of(const uint4& words, int w) { return w == 0 ? words.x : w == 1 ? words.y : w == 2 ? words.z : words.w; }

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

// QK for one side of a tile, before its scales.
struct Dots {
  TileScores sums = {};
  float offset[4] = {};  // what CODE_OFFSET adds to each
  float bias[2] = {};    // this lane's part of q·mean

  // Add one piece. `queries` point to this lane's channels of it.
  DEVICE void add(const Layer& layer, const Slab& slab, const char* (&queries)[2], int side, int head, int piece) {
    const bool exists = has_piece(dim_of(side), piece);
    UNROLLED(part, LANE_CHANNELS / 8) {
      uint4 both[2] = {};
      UNROLLED(r, QUAD_QUERIES) {
        if (exists) both[r] = load((const uint4*)queries[r] + part);
      }
      UNROLLED(half, 2) {
        uint2 q[2];
        UNROLLED(r, 2) q[r] = {word_of(both[r], 2 * half), word_of(both[r], 2 * half + 1)};
        if (CODED) {
          const Centring centring(layer, side, head, exists ? channel_in(piece) + 8 * part + 4 * half : 0);
          UNROLLED(r, QUAD_QUERIES) {
            float x[4];
            spread(x, q[r]);
            UNROLLED(i, 4) {
              if (side == KEYS) bias[r] = fmaf(x[i], centring.mean[i], bias[r]);
              x[i] *= LIFT * centring.inverse_gain(i);
            }
            q[r] = {pack<true>(x[0], x[2]), pack<true>(x[1], x[3])};
          }
          mma<true>(offset, q[0].x, q[1].x, q[0].y, q[1].y, OFFSET_PAIR, OFFSET_PAIR);
        }
        UNROLLED(n, OCTETS) {
          u32 key[2];
          UNROLLED(i, 2)
            key[i] = CODED ? code_pair(word_of(slab.words[n], 2 * part + half), i) : word_of(slab.words[n], 2 * half + i);
          mma<BF16_MMA>(sums[n], q[0].x, q[1].x, q[0].y, q[1].y, key[0], key[1]);
        }
      }
    }
  }
  DEVICE void add_to(TileScores& scores, const float (&scales)[2], bool is_first) {
    if (CODED)
      UNROLLED(r, QUAD_QUERIES) bias[r] = quad_sum(bias[r]);
    UNROLLED(n, OCTETS) {
      UNROLLED(e, 2) {
        const float scale = CODED ? Window::of(scales, n, lane_index() % 4 * 2 + e) : 1;
        UNROLLED(r, QUAD_QUERIES) {
          float& score = scores[n][2 * r + e];
          const float own = sums[n][2 * r + e];
          score = CODED ? fmaf(own - offset[2 * r], scale, is_first ? bias[r] : score) : is_first ? own : own + score;
        }
      }
    }
  }
};

// Attend over one tile with 16 of the pass's queries, from `first` on, and write a partial.
DEVICE void attend_window_tile(const Decode& args, int segment, int tile, int first, SharedScores* shared) {
  const Layer& layer = args.layer;
  const int t = lane_index() % 4, query = first + lane_index() / 4;
  const int pass = pass_of(args, segment), head = head_of(args, segment);
  const int partial = window_partial(args, segment, tile);
  const Window window = open_window(args, request_of(pass), head, tile * WINDOW_TILE);

  // Two slabs are always in flight: the keys' pieces, with MLA the latent's, then the values'.
  Slab slabs[2];
  auto side_in = [](int iter) { return iter < KEY_ITERS ? KEYS : VALUES; };
  auto piece_in = [](int iter) { return piece_of(iter < KEY_ITERS ? iter : (iter - KEY_ITERS) % VALUE_ITERS); };
  auto fetch = [&](int iter) {
    if (iter < SCORE_ITERS + VALUE_ITERS) slabs[iter % 2] = load_slab(layer, window, side_in(iter), head, piece_in(iter));
  };
  float scales[2][2] = {};  // [side][half]
  UNROLLED(half, 2) {
    if (!CODED || !window.slots[half].entry) continue;
    const float2 both = *(const float2*)window.slots[half].scales(layer, head);
    scales[KEYS][half] = both.x, scales[VALUES][half] = both.y;
  }
  UNROLLED(iter, 2) fetch(iter);
  TileScores scores = {};
  UNROLLED(side, 1 + MLA) {
    Dots dots;
    UNROLLED(own, side == KEYS ? KEY_ITERS : VALUE_ITERS) {
      const int iter = side * KEY_ITERS + own, channel = (side == KEYS ? LATENT_DIM : 0) + channel_in(piece_of(own));
      const char* queries[2];
      UNROLLED(r, QUAD_QUERIES) queries[r] = query_vector(args.queries, pass, head, query + 8 * r) + 2 * channel;
      dots.add(layer, slabs[iter % 2], queries, side, head, piece_of(own));
      fetch(iter + 2);
    }
    dots.add_to(scores, {scales[side][0] * DROP, scales[side][1] * DROP}, side == KEYS);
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
  float unit[2];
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
      float weight[2];
      UNROLLED(e, 2) {
        weight[e] = exp2_fast(scores[n][2 * r + e] - row_max);
        if (!CODED) continue;
        row_sum += weight[e];
        weight[e] *= Window::of({scales[VALUES][0] * LIFT, scales[VALUES][1] * LIFT}, n, 2 * t + e);
      }
      weights[n][r] = pack<BF16_MMA>(weight[0], weight[1]);
      if (!CODED) row_sum += unpack<BF16>(weights[n][r]).x + unpack<BF16>(weights[n][r]).y;
    }
    row_sum = fmaxf(quad_sum(row_sum), TINY);
    unit[r] = reciprocal(fmaxf(row_sum, 0.5f)) * DROP;  // the largest weight is 1, unless the tile is empty
    if (t == 0 && piece_of(0) == 0 && is_query(r, first))
      args.lse[partial * QUERIES + query + 8 * r] = row_max + log2f(row_sum);
  }
  auto multiply = [&](float (&sums)[4], int k, u32 early, u32 late) {
    mma<BF16_MMA>(sums, weights[2 * k][0], weights[2 * k][1], weights[2 * k + 1][0], weights[2 * k + 1][1], early, late);
  };
  float offset[4] = {};
  if (CODED)
    UNROLLED(k, OCTETS / 2) multiply(offset, k, OFFSET_PAIR, OFFSET_PAIR);

  // A lane's words of a piece give its channels of the output, four at a time. At 16 bits, sums[i][2r + e] is channel
  // 2i + e of those, for query g + 8r. With codes it is channel 2e + i.
  UNROLLED(iter, VALUE_ITERS) {
    const Slab& slab = slabs[(SCORE_ITERS + iter) % 2];
    UNROLLED(part, LANE_CHANNELS / 4) {
      float sums[2][4] = {};
      UNROLLED(k, OCTETS / 2) {
        u32 turned[2][2];  // [i][early, late]
        UNROLLED(late, 2) {
          const uint4& words = slab.words[2 * k + late];
          const u32 first = transpose(word_of(words, CODED ? part : 2 * part));
          turned[0][late] = CODED ? code_pair(first, 0) : first;
          turned[1][late] = CODED ? code_pair(first, 1) : transpose(word_of(words, 2 * part + 1));
        }
        UNROLLED(i, 2) multiply(sums[i], k, turned[i][0], turned[i][1]);
      }
      UNROLLED(r, QUAD_QUERIES) {
        if (!is_query(r, first) || !has_piece(VALUE_DIM, piece_of(iter))) continue;
        auto channel = [&](int c) {
          const float sum = CODED ? sums[c % 2][2 * r + c / 2] - offset[2 * r] : sums[c / 2][2 * r + c % 2];
          return sum * unit[r];
        };
        float* to = partial_output(args, partial, query + 8 * r) + channel_in(piece_of(iter));
        ((float4*)to)[part] = {channel(0), channel(1), channel(2), channel(3)};
      }
    }
    fetch(SCORE_ITERS + iter + 2);
  }
}
