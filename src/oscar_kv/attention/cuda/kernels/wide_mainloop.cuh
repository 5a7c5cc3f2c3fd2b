// Wide decode's mainloop: a warp group attends over one page of codes at a time, with an online softmax.
//
//   scores [tokens, queries] = codes [tokens, channels] · queries [channels, queries]    a warp has 16 tokens
//   sums [channels, queries] += codes [channels, tokens] · weights [tokens, queries]     a warp has 1/4 of the channels
//
// The codes are the A operand, in registers (smem_page.cuh), and B stays in shared memory. With MLA, the latent's codes
// are loaded once and serve both products.
#pragma once
#include "split_kv.cuh"
#include "smem_tile.cuh"
#include "smem_page.cuh"
#include "warp_group.cuh"

constexpr int COLUMNS = 8 * TILES;
constexpr int RUNS = VALUE_DIM / 64;  // runs of 64 channels, of which a warp has 16

constexpr int SCORED_SIDES = 1 + MLA;                                // the sides that queries multiply
constexpr int QUERY_STEPS = LATENT_DIM / 16 + NarrowKeys::PRODUCTS;  // mma steps of 16 channels

// A query in the stored basis, as `decode_rotate` writes it.
struct RotatedQuery {
  u16 channels[16 * QUERY_STEPS];  // fp16, in the codes' order, and divided by their fields' factors
  float sums[36];                  // of each 16 channels as rounded, so that the codes' offset cancels exactly
  float unit[2], bias[2];          // by side, as in MainloopMemory
};

struct MainloopMemory {
  Tile<COLUMNS, 16 * QUERY_STEPS> queries;
  Tile<COLUMNS, PAGE * Value::GROUPS> weights;  // times the scales of each group
  // -middle code·Σq for each group, which starts the QK accumulators. A float4 has two queries twice, as they do.
  float4 offsets[Key::GROUPS + Value::GROUPS][COLUMNS / 2];
  float unit[2][COLUMNS];  // by side: converts an mma result to a score
  float bias[COLUMNS];     // q·mean, which adds to every score
  float exchange[WG_WARPS][Value::GROUPS + 1][COLUMNS];
  const char* pages[WG_THREADS];  // a ring of the addresses of the coming pages
};

typedef float Fragment[TILES][4];  // an mma accumulator: [tile][2r + c]

struct Softmax {
  Fragment sums[RUNS];
  // The offset of all channels of a group, summed over this warp's tokens. It is an mma accumulator [queries, 8
  // groups].
  float shift[BANDS][(Value::GROUPS + 7) / 8][4];
  float reference[TILES][2];  // the score whose weight is 1; the same in all warps
  float row_sum[TILES][2];    // this lane's part
};

// ---- Matrix products

// c += a·(16 channels of `b`, from 16·step on), with mma.sync.
template <bool IS_BF16, int DIM>
DEVICE void warp_product(Fragment& c, const u32 (&a)[4], Tile<COLUMNS, DIM>& b, int step) {
  const int lane = lane_index();
  UNROLLED(n, (TILES + 1) / 2) {
    u32 words[4];
    const int row = 16 * n + (2 * n + 1 < TILES ? lane / 16 * 8 : 0) + lane % 8;
    ldmatrix<false>(words, b.chunk(row, 2 * step + lane / 8 % 2));
    UNROLLED(half, 2) {
      if (2 * n + half < TILES)
        mma<IS_BF16>(c[2 * n + half], a[0], a[1], a[2], a[3], words[2 * half], words[2 * half + 1]);
    }
  }
}

// The accumulator that a product adds to, and the step of its B operand.
struct Target {
  int result, step;
};

// Run PRODUCTS products. `unpack(a, n)` makes the A operand of product n, and returns its Target.
template <bool IS_BF16, int PRODUCTS, int RESULTS, int DIM, class Unpack>
DEVICE void run_products(Fragment (&results)[RESULTS], Tile<COLUMNS, DIM>& b, Unpack unpack) {
#if USE_WGMMA                                      // One batch runs while the next is unpacked.
  constexpr bool TIGHT = TILES == 2 && RUNS == 8;  // with three blocks an SM, this shape leaves few registers
  constexpr int BATCH = PRODUCTS % 4 == 0 && !TIGHT ? 4 : 2 - PRODUCTS % 2;
  const i64 operand = smem_descriptor(b.bytes, 16);
  UNROLLED(i, RESULTS) pin_all(results[i]);
  UNROLLED(batch, PRODUCTS / BATCH) {
    u32 a[BATCH][4];
    Target targets[BATCH];
    UNROLLED(i, BATCH) targets[i] = unpack(a[i], batch * BATCH + i);
    pin_all(a);
    wgmma_fence();
    UNROLLED(i, BATCH)
      wgmma_small_n<IS_BF16, COLUMNS>(results[targets[i].result], a[i], operand + b.step(targets[i].step));
    wgmma_commit();
    wgmma_wait<1>();
  }
  wgmma_wait<0>();
  UNROLLED(i, RESULTS) pin_all(results[i]);
#else
  UNROLLED(n, PRODUCTS) {
    u32 a[4];
    const Target target = unpack(a, n);
    warp_product<IS_BF16>(results[target.result], a, b, target.step);
  }
#endif
}

// ---- The queries

// The index of the query channel that multiplies one byte of a product's plane. The even bytes come first.
DEVICE int operand_index(int product, int byte) { return 16 * product + byte % 2 * 8 + byte / 2; }

// Zero the query's channels that multiply the last plane's padding. The query's 16 threads do this together.
template <class Codes>
DEVICE void clear_padding(Codes, u16* to) {
  const int byte = thread_index() / 32 * 4 + lane_index() % 4;
  if (Codes::BYTES % 16 == 0 || byte < Codes::BYTES % 16) return;
  UNROLLED(field, Codes::FIELDS) to[operand_index(Codes::PRODUCTS - 1 - field, byte)] = 0;
}

// Store a lane's four channels of the 16 from `first` on, in the codes' order. Returns their sum.
template <class Codes>
DEVICE float place_channels(Codes, u16* to, int first, float2 low, float2 high) {
  float sum = 0;
  UNROLLED(half, 2) {
    const u32 channel = first + 8 * half, byte = channel % Codes::BYTES;
    const int product = byte / 16 * Codes::FIELDS + channel / Codes::BYTES;
    const float2 both = half ? high : low;
    const float shrink = __uint_as_float((127 - Codes::field(product) * Codes::BITS) << 23);
    const u32 pair = pack<false>(both.x * shrink, both.y * shrink);
    UNROLLED(odd, 2) to[operand_index(product, byte % 16) + 8 * odd] = pair >> 16 * odd;
    sum += (unpack<false>(pair).x + unpack<false>(pair).y) * (1 << Codes::field(product) * Codes::BITS);
  }
  return sum;
}

// Load the rotated queries into shared memory. The loops are not unrolled, to avoid stalls on instruction fetches.
DEVICE void fetch_queries(MainloopMemory& memory, const RotatedQuery* queries, Widths widths) {
  constexpr int CHUNKS = 2 * QUERY_STEPS, GROUPS = Key::GROUPS + MLA * Value::GROUPS;
#pragma unroll 1
  for (u32 item = thread_index(); item < COLUMNS * CHUNKS; item += WG_THREADS) {
    const int query = item / CHUNKS, chunk = item % CHUNKS;
    cp_async_16(memory.queries.chunk(query, chunk), queries[min(query, QUERIES - 1)].channels + 8 * chunk);
  }
  cp_async_commit();
#pragma unroll 1
  for (u32 item = thread_index(); item < COLUMNS * GROUPS; item += WG_THREADS) {
    const int query = item % COLUMNS, group = item / COLUMNS, side = MLA && group >= Key::GROUPS;
    const RotatedQuery& from = queries[min(query, QUERIES - 1)];
    const int first = side ? (group - Key::GROUPS) * VALUE_GROUP : LATENT_DIM + group * KEY_GROUP;
    const float unit = from.unit[side], bias = from.bias[KEYS] + (MLA ? from.bias[VALUES] : 0);
    float sum = 0;
    UNROLLED(pair, VALUE_GROUP > KEY_GROUP ? VALUE_GROUP / 16 : KEY_GROUP / 16) {
      if (16 * pair < (side ? VALUE_GROUP : KEY_GROUP)) sum += from.sums[first / 16 + pair];
    }
    UNROLLED(r, 2)
      ((float*)&memory.offsets[group][query / 2])[2 * r + query % 2] = sum * (1 - (1 << widths.of(side))) * 0x1p-25f;
    if (group == side * Key::GROUPS) memory.unit[side][query] = unit;
    if (group == 0) memory.bias[query] = bias;
  }
}

// ---- A page

// The scales of this quad's two tokens of a page.
struct OwnTokens {
  const u16* scales;
  bool wanted[2];  // a masked slot may hold anything, NaN included

  DEVICE float scale(int r, int index) const { return unpack<true>(scales[8 * r * TOKEN_SCALES + index]).x; }
  DEVICE float wanted_scale(int r, int index) const { return wanted[r] ? scale(r, index) : 0; }
};

template <int SIDE, class S, class Codes>
DEVICE void add_scores(Codes, Fragment& scores, MainloopMemory& memory, const char* codes, const OwnTokens& tokens) {
  // An iteration takes as many groups as there are accumulators for: some whole fields, or some planes of one.
  constexpr int ROOM = TILES > 2 ? 2 : 4;
  constexpr int GROUPS = S::GROUPS < ROOM ? S::GROUPS : ROOM, CHANNELS = GROUPS * S::GROUP_SIZE;
  constexpr int FIELDS = CHANNELS > Codes::BYTES ? CHANNELS / Codes::BYTES : 1;
  constexpr int PLANES = (CHANNELS / FIELDS + 15) / 16;
  const int lane = lane_index();
  const char* own = codes + (thread_index() / 32 * 16 + lane % 16) * Codes::STRIDE + (PLANES > 1 ? lane / 16 * 16 : 0);
  UNROLLED(iter, S::GROUPS / GROUPS) {
    const int first_field = iter * CHANNELS / Codes::BYTES, first_plane = iter * CHANNELS % Codes::BYTES / 16;
    auto offset = [&](int group, int tile) {
      return memory.offsets[SIDE * Key::GROUPS + iter * GROUPS + group][4 * tile + lane % 4];
    };
    u32 words[2][4];  // of two planes, and of the next two
    ldmatrix<false>(words[0], own + 16 * first_plane);
    Fragment dots[GROUPS];
    UNROLLED(group, GROUPS) {
      UNROLLED(tile, TILES) spread(dots[group][tile], offset(group, tile));
    }
    run_products<false, PLANES * FIELDS>(dots, memory.queries, [&](u32(&a)[4], int n) {
      const int plane = n / FIELDS, p = (first_plane + plane) * Codes::FIELDS + first_field + n % FIELDS;
      if (n % (2 * FIELDS) == 0 && plane + 2 < PLANES)
        ldmatrix<false>(words[(plane / 2 + 1) % 2], own + 16 * (first_plane + plane + 2));
      UNROLLED(i, 4) a[i] = Codes::codes(words[plane / 2 % 2][plane % 2 * 2 + i % 2] >> i / 2 * 8, p);
      return Target{Codes::group(p) % GROUPS, (SIDE == KEYS ? LATENT_DIM / 16 : 0) + p};
    });
    Fragment sums = {};
    UNROLLED(group, GROUPS) {
      UNROLLED(r, 2) {
        const int index = scale_index(SIDE, iter * GROUPS + group);
        const float scale = tokens.scale(r, index), centre = CENTRED ? tokens.scale(r, index + 1) / -Codes::MIDDLE : 0;
        EACH_QUERY(tile, c) {
          float& sum = sums[tile][2 * r + c];
          sum = fmaf(dots[group][tile][2 * r + c], scale, sum);
          if (CENTRED) sum = fmaf(c ? offset(group, tile).y : offset(group, tile).x, centre, sum);
        }
      }
    }
    EACH_QUERY(tile, c) {
      const float unit = memory.unit[SIDE][8 * tile + lane % 4 * 2 + c];
      UNROLLED(r, 2) scores[tile][2 * r + c] = fmaf(sums[tile][2 * r + c], unit, scores[tile][2 * r + c]);
    }
  }
}

// Two softmax weights times their token's scale, as a pair of bf16.
DEVICE u32 scaled_weights(const Fragment& weights, int tile, int r, float scale) {
  return pack<true>(weights[tile][2 * r] * scale, weights[tile][2 * r + 1] * scale);
}

// Turn scores into softmax weights, and write them to shared memory. True if this lane's exceed MAX_WEIGHT.
DEVICE bool exponentiate(Fragment& weights, MainloopMemory& memory, const Softmax& state, const Fragment& scores,
                         const OwnTokens& tokens) {
  float scales[Value::GROUPS][2], all = 0;
  UNROLLED(group, Value::GROUPS) {
    UNROLLED(r, 2) scales[group][r] = tokens.wanted_scale(r, scale_index(VALUES, group));
  }
  EACH_QUERY(tile, c) {
    UNROLLED(r, 2) weights[tile][2 * r + c] = exp2_fast(scores[tile][2 * r + c] - state.reference[tile][c]);
    all += weights[tile][c] + weights[tile][2 + c];
  }
  char* row = memory.weights.chunk(lane_index() % 8, thread_index() / 32 * 2 + lane_index() / 8 % 2);
  UNROLLED(group, Value::GROUPS) {
    UNROLLED(tile, TILES) {
      stmatrix_trans(row + (group * COLUMNS + 8 * tile) * 128, scaled_weights(weights, tile, 0, scales[group][0]),
                     scaled_weights(weights, tile, 1, scales[group][1]));
    }
  }
  if (USE_WGMMA) fence_async();
  return all > MAX_WEIGHT;
}

// Raise every query's reference to fit this page, and rescale its sums.
DEVICE void raise_references(Softmax& state, MainloopMemory& memory, const Fragment& scores) {
  const int first = lane_index() % 4 * 2;
  EACH_QUERY(tile, c) {
    float best = fmaxf(scores[tile][c], scores[tile][2 + c]);
    UNROLLED(i, 3) best = fmaxf(best, shuffle_xor(best, 4 << i));
    if (lane_index() < 4) memory.exchange[thread_index() / 32][0][8 * tile + first + c] = best;
  }
  wg_barrier();
  EACH_QUERY(tile, c) {
    float raised = state.reference[tile][c];
    UNROLLED(warp, WG_WARPS) raised = fmaxf(raised, memory.exchange[warp][0][8 * tile + first + c] - HEADROOM);
    const float decay = exp2_fast(state.reference[tile][c] - raised);
    state.reference[tile][c] = raised;
    state.row_sum[tile][c] *= decay;
    UNROLLED(run, RUNS) {
      UNROLLED(r, 2) state.sums[run][tile][2 * r + c] *= decay;
    }
    const float row_decay = shuffle(decay, lane_index() / 8);  // for query g, if g % 2 == c
    if (lane_index() / 4 % 2 != c) continue;
    UNROLLED(part, (Value::GROUPS + 7) / 8) {
      UNROLLED(e, 2) state.shift[tile / 2][part][tile % 2 * 2 + e] *= row_decay;
    }
  }
}

// How a product's 64 channels divide among the warps: four planes of a field, or several fields of fewer planes.
template <class Values>
struct WarpChannels {
  static constexpr int PLANES = Values::PLANES < WG_WARPS ? Values::PLANES : WG_WARPS;
  static constexpr int FIELDS = WG_WARPS / PLANES;
  static constexpr int ITERS = Values::PLANES / PLANES;  // that a field takes
  static DEVICE int field(int run) { return run / ITERS * FIELDS; }
};
DEVICE int group_of(int run) { return (64 * run + (VALUE_GROUP < 64 ? thread_index() / 32 * 16 : 0)) / VALUE_GROUP; }

// Subtract the middle code with the same bf16 weights that the codes get, so that their rounding errors cancel.
DEVICE void add_shifts(Softmax& state, MainloopMemory& memory, u32 minus_middle, const Fragment& weights,
                       const OwnTokens& tokens) {
  const int lane = lane_index();
  UNROLLED(band, BANDS) {
    const int last = 2 * band + (2 * band + 1 < TILES);
    const char* row = memory.weights.chunk(16 * band + lane % (last % 2 ? 16 : 8), thread_index() / 32 * 2 + lane / 16);
    UNROLLED(group, Value::GROUPS) {
      float (&shift)[4] = state.shift[band][group / 8];
      const bool own = lane / 4 == group % 8;
      u32 a[4], b = own ? minus_middle : 0;
      ldmatrix<false>(a, row + group * COLUMNS * 128);
      mma<true>(shift, a[0], a[1], a[2], a[3], b, b);
      if (!CENTRED) continue;
      UNROLLED(i, 4) {
        const float centre = tokens.wanted_scale(i / 2, scale_index(VALUES, group) + 1);
        a[i] = transpose(scaled_weights(weights, i % 2 ? last : 2 * band, i / 2, centre));
      }
      b = own ? pack<true>(1, 1) : 0;
      mma<true>(shift, a[0], a[1], a[2], a[3], b, b);
    }
  }
}

template <class Values>
DEVICE void add_values(Values, Softmax& state, MainloopMemory& memory, const char* codes, const Fragment& weights,
                       const OwnTokens& tokens) {
  typedef WarpChannels<Values> Own;
  const int warp = thread_index() / 32;
  constexpr int FIELDS = RUNS / Own::ITERS;  // that this warp takes of a plane
  const char* own = codes + lane_index() * Values::STRIDE + warp % Own::PLANES * 16;
  u32 words[2][4];  // of 32 tokens, and of the next 32
  auto fetch = [&](int half) {
    ldmatrix<true>(words[half % 2], own + half % 2 * 32 * Values::STRIDE + half / 2 * 64);
    if (Own::FIELDS > 1)
      UNROLLED(i, 4) words[half % 2][i] >>= warp / Own::PLANES * Values::BITS;
  };
  fetch(0);
  add_shifts(state, memory, Values::minus_middle(), weights, tokens);
  run_products<true, 4 * RUNS>(state.sums, memory.weights, [&](u32(&a)[4], int n) {
    const int half = n / (2 * FIELDS), m = n / FIELDS % 4, run = n % FIELDS * Own::ITERS + half / 2;
    if (n % (2 * FIELDS) == 0 && half + 1 < 2 * Own::ITERS) fetch(half + 1);
    UNROLLED(i, 4) a[i] = Values::codes(words[half % 2][m % 2 * 2 + i / 2] >> i % 2 * 8, Own::field(run));
    return Target{run, 4 * group_of(run) + m};
  });
}

// Attend over tokens [begin, end) of a page in shared memory. The others are masked.
DEVICE void attend_page(Softmax& state, MainloopMemory& memory, const Scoring& scoring, const PageLayout& layout,
                        const char* page, int begin, int end) {
  const int token = thread_index() / 32 * 16 + lane_index() / 4, first = lane_index() % 4 * 2;
  OwnTokens tokens = {(const u16*)(page + layout.scales()) + token * TOKEN_SCALES};
  UNROLLED(r, 2) tokens.wanted[r] = token + 8 * r >= begin && token + 8 * r < end;
  const char* values = page + layout.values();

  Fragment scores = {}, weights;
  with_keys(layout.widths, [&](auto codes) { add_scores<KEYS, Key>(codes, scores, memory, page, tokens); });
  if constexpr (MLA)
    with_values(layout.widths, [&](auto codes) { add_scores<VALUES, Value>(codes, scores, memory, values, tokens); });
  EACH_QUERY(tile, c) {
    UNROLLED(r, 2) {
      float& score = scores[tile][2 * r + c];
      if (SOFTCAP) score = soft_cap(scoring, score + memory.bias[8 * tile + first + c]);
      if (!tokens.wanted[r]) score = minus_infinity();
    }
  }
  // The running maximum is updated only when a weight passes MAX_WEIGHT, which is rare after the first page.
  if (barrier_any(exponentiate(weights, memory, state, scores, tokens))) {
    raise_references(state, memory, scores);
    exponentiate(weights, memory, state, scores, tokens);
    wg_barrier();
  }
  EACH_QUERY(tile, c) state.row_sum[tile][c] += weights[tile][c] + weights[tile][2 + c];
  with_values(layout.widths, [&](auto codes) { add_values(codes, state, memory, values, weights, tokens); });
}

template <class Values>
DEVICE void write_partial(Values, const Decode& args, MainloopMemory& memory, const Softmax& state, int partial) {
  const int warp = thread_index() / 32, g = lane_index() / 4, first = lane_index() % 4 * 2;
  EACH_QUERY(tile, c) {
    const float row_sum = sum_over_tokens(state.row_sum[tile][c]);
    if (g == 0) memory.exchange[warp][Value::GROUPS][8 * tile + first + c] = row_sum;
    UNROLLED(r, (Value::GROUPS + 7) / 8) {
      const int group = 8 * r + first + c;
      if (group < Value::GROUPS)
        memory.exchange[warp][group][8 * tile + g] = state.shift[tile / 2][r][tile % 2 * 2 + c];
    }
  }
  wg_barrier();
  EACH_QUERY(tile, c) {
    const int query = 8 * tile + first + c;
    if (query >= QUERIES) continue;
    auto whole = [&](int entry) {
      float sum = 0;
      UNROLLED(other, WG_WARPS) sum += memory.exchange[other][entry][query];
      return sum;
    };
    const float row_sum = whole(Value::GROUPS), inv_sum = reciprocal(fmaxf(row_sum, TINY));
    const float bias = SOFTCAP ? 0 : memory.bias[query];  // a soft cap has added it to the scores already
    float shifts[RUNS];
    UNROLLED(run, RUNS) shifts[run] = whole(group_of(run));
    if (thread_index() < 4) args.lse[partial * QUERIES + query] = state.reference[tile][c] + log2f(row_sum) + bias;
    float2* to = (float2*)partial_output(args, partial, query) + 8 * warp + g;
    UNROLLED(run, RUNS) {
      const float shrink = Values::shrink(WarpChannels<Values>::field(run));
      auto mean = [&](int r) { return unscale(state.sums[run][tile][2 * r + c], shrink, shifts[run]) * inv_sum; };
      to[32 * run] = {mean(0), mean(1)};
    }
  }
}
