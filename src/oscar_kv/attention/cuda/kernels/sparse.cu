// Sparse attention for MLA, in decode and prefill alike: each new token attends to a list of chosen positions. Some of
// those are codes, in the stored basis, and the others are exact. Each kind has partial outputs of its own.
//
//   sparse_rotate   rotate the queries, and in decode the new tokens, into the stored basis
//   sparse_attend   one kind's tokens in a split of one list, for BANDS·16 heads -> a partial
//   sparse_finish   most blocks: combine the partials of codes, rotate that back, and combine it with the exact ones
//                   in decode, the first: write 16 new tokens to the pool or the windows, while sparse_attend runs
//
// A block unpacks TILE tokens at a time into shared memory. Each warp has a quarter of the channels in both products,
// and a quarter of the queries in the softmax. No loop's length differs within a warp.
#include "warp_group.cuh"
#include "windows.cuh"

enum { CODES, EXACT };
enum { ROTATE, TO_POOL, TO_WINDOWS };  // the stages of writing new tokens
constexpr int TILE = 32;
constexpr int OWN = Value::PAIRS / WG_WARPS;  // pairs of the latent that a warp has, beside at most one of the key
constexpr int ROTATED = QUERY_DIM + 2;        // floats of a rotated query: its channels, then each side's q·mean

struct Sparse {
  Layer layer;
  BlockTable block_table;
  Tokens queries, inputs[2], output;
  Scoring scoring;
  float2 (*partials)[VALUE_DIM / 2];  // [rows, parts]; a row is a token's query head
  float *lse, *rotated;               // [rows, parts] and [rows, ROTATED]
  float4 (*runs)[32];                 // [runs, Value::BLOCKS + 1]: 16 new tokens' `Packing::vectors`, then their units
  const int *request_slots, *seq_lens, *exact_from;  // as in DecodeBatch; in a prefill each token is a request
  const int* starts;                                 // in a prefill: the first position that each token's step adds
  const int* chosen;                                 // [tokens, chosen_count]
  i64 chosen_stride;
  int chosen_count, query_len;
  int first, count;                                   // the tokens of this launch
  int query_heads, slices, run_count, splits, parts;  // of a row's parts, the first `splits` are codes
};

struct Memory {
  u16 tile[TILE][QUERY_DIM + 8];  // [latent, key], padded so that ldmatrix has no bank conflict
  float scores[WG_WARPS][16 * BANDS][TILE + 8];
  u16 weights[16 * BANDS][TILE + 8];
  float factors[16 * BANDS];  // by which the outputs are to be multiplied
  int list[SPLIT];            // slots of codes, or exact positions
};
static_assert(MLA && !MIXED && Key::PAIRS <= WG_WARPS && sizeof(Memory) <= SHARED_BYTES, "see variant.py");

// A new token. A graph's padding has a negative position.
struct Token {
  int request_slot, position, start, exact_from;
};
DEVICE Token token_of(const Sparse& args, int index) {
  const int request = index / args.query_len, first = load(args.seq_lens + request) - args.query_len;
  return {load(args.request_slots + request), first + index % args.query_len,
          args.starts ? load(args.starts + request) : first, load(args.exact_from + request)};
}

// Call `body(i, true)` for each i below `count`, N at a time so that their loads overlap. The last, with false, pads.
template <int N, class Body>
DEVICE void in_batches(int count, Body body) {
#pragma unroll 1
  for (int first = 0; first < count; first += N)
    UNROLLED(i, N) body(min(first + i, count - 1), first + i < count);
}

DEVICE int row_count(const Sparse& args) { return args.count * args.query_heads; }
// This quad's row r in a band. Past the end, the last row is computed again and not written.
DEVICE int band_row(int band, int r) { return 16 * band + lane_index() / 4 + 8 * r; }
DEVICE char* row_of(const Sparse& args, const Tokens& tensor, int row) {
  return vector_of(tensor, args.first + row / args.query_heads, row % args.query_heads);
}
DEVICE i64 partial_of(const Sparse& args, int part, int row) { return (i64)row * args.parts + part; }
// A partial of codes is fp16, over the side's `units`. At [4i] a lane has its warp's blocks 4i to 4i + 3.
DEVICE uint4* halves_of(const Sparse& args, i64 partial) {
  return (uint4*)args.partials[partial] + threadIdx.x / 32 * 2 * OWN + threadIdx.x % 4;
}

// One stage for a run: the keys (if even) or the values of 16 new tokens. No query of a decode step reads their codes,
// nor the ring's entries that they replace.
template <int STAGE, class S>
DEVICE void write_run(S, const Sparse& args, int run, Slice slice = {}) {
  const Layer& layer = args.layer;
  const int side = run % 2, lane = lane_index(), warp = warp_index();
  const Side& codec = layer.sides[side];
  float4(*rotated)[32] = args.runs + run * (Value::BLOCKS + 1);
  if (STAGE == ROTATE) prefetch_slice<S>(codec.forward, 0, slice);
  if (STAGE == TO_POOL && ROUNDING == FEEDBACK && !warp)
    prefetch(codec.blocks, DIAGONAL<S> * 16), prefetch(codec.feedback, TRIANGLE<S> * 16);
  int index[2], slot[2];
  bool used[2];
  UNROLLED(r, 2) {
    const int own = run / 2 * 16 + lane / 4 + 8 * r;
    const Token token = token_of(args, index[r] = args.first + min(own, args.count - 1));
    const int position = max(token.position, 0);
    used[r] = own < args.count && token.position >= 0;
    if (STAGE == TO_POOL) slot[r] = slot_of(args.block_table, token.request_slot, position);
    if (STAGE != TO_WINDOWS || warp != r) continue;
    const WindowSlot to(layer, args.block_table, token.request_slot, 0, window_position(layer, position));
    store_in_window<4>(layer, to, side, 0, vector_of(args.inputs[side], index[r], 0), used[r]);
  }
  if (STAGE == ROTATE) {
    float unit[2];
    wg_rotate(*(SharedFp16<S>*)shared_memory(), rotated, unit, codec, args.inputs[side], 0, index, used, slice);
    if (!warp && !slice.index) rotated[S::BLOCKS][lane] = {unit[0], unit[1], 0, 0};
  } else if (STAGE == TO_POOL) {
    Packing<S>& memory = *(Packing<S>*)shared_memory();
    for (int n = warp; n < S::BLOCKS; n += WG_WARPS) cp_async_16(&memory.vectors[n][lane], &rotated[n][lane]);
    const float4 unit = rotated[S::BLOCKS][lane];
    cp_async_commit(), cp_async_wait<0>();
    wg_write_codes(memory, {unit.x, unit.y}, layer, side, 0, used, slot);
  }
}

// ---- sparse_rotate. Grid: (slices, runs and then both sides of each band of 16 rows).

template <class S>
DEVICE void rotate_queries(S, const Sparse& args, int band, int side, Slice slice) {
  const Side& codec = args.layer.sides[side];
  if (band == 0) prefetch_slice<S>(codec.query, 0, slice);
  const int offset = side == KEYS ? LATENT_DIM : 0, last = row_count(args) - 1, t = lane_index() % 4;
  SharedFp16<S>& memory = *(SharedFp16<S>*)shared_memory();
  float unit[2], dot[2] = {};
  wg_to_fp16(memory, unit, dot, [&](int n, int r) {
    const float2 x = channels_of(row_of(args, args.queries, min(band_row(band, r), last)) + 2 * offset, n, true);
    const float2 mean = mean_at<S>(codec, 0, n);
    dot[r] += x.x * mean.x + x.y * mean.y;
    return x;
  });
  UNROLLED(r, 2) {
    unit[r] *= codec.query.unit * load(codec.units);
    if (band_row(band, r) <= last && !t && threadIdx.x < 32 && !slice.index)
      args.rotated[(i64)band_row(band, r) * ROTATED + QUERY_DIM + side] = dot[r];
  }
  wg_multiply(memory, codec.query, 0, slice, [&](int pair, const float (&y)[2][4]) {
    UNROLLED(r, 2) {
      float2* to = (float2*)(args.rotated + (i64)band_row(band, r) * ROTATED + offset) + 8 * pair + t;
      UNROLLED(half, 2)
        if (band_row(band, r) <= last) to[4 * half] = {y[half][2 * r] * unit[r], y[half][2 * r + 1] * unit[r]};
    }
  });
}

KERNEL(sparse_rotate, WG_THREADS, 4, Sparse) {
  pdl_launch_dependents();
  const int item = blockIdx.y, side = item % 2;
  const Slice slice = {(int)blockIdx.x, args.slices};
  if (16 * WG_WARPS * slice.index >= dim_of(side)) return;
  if (item < args.run_count) return with_shape(side, [&](auto shape) { write_run<ROTATE>(shape, args, item, slice); });
  with_shape(side, [&](auto shape) { rotate_queries(shape, args, (item - args.run_count) / 2, side, slice); });
}

// ---- sparse_attend. Grid: (groups of heads, tokens, parts).

// Fill `memory.list` with a part's tokens, and count them. A kind's splits take turns, so no order unbalances them.
DEVICE int list_tokens(Memory& memory, const Sparse& args, int index, const Token& token, int kind, int part) {
  const int splits = kind == CODES ? args.splits : args.parts - args.splits, split = part - kind * args.splits;
  const int* chosen = args.chosen + index * args.chosen_stride + split;
  const int ring_from = max(token.exact_from, token.start + 1 - args.layer.recent_len);
  int kept = 0, count = ceil_div(args.chosen_count - split, splits);
  in_batches<16>(ceil_div(count, 32), [&](int turn, bool exists) {
    const int lane = threadIdx.x % 32, at = 32 * turn + lane, position = load(chosen + min(at, count - 1) * splits);
    const bool exact = (position < args.layer.sink) | (position >= ring_from);
    const bool wanted = exists & (at < count) & (position >= 0) & (position <= token.position) & (exact == kind);
    const int entry = kind == EXACT ? position : slot_of(args.block_table, token.request_slot, wanted * position);
    const u32 votes = ballot(wanted);
    if (wanted & (threadIdx.x < 32)) memory.list[kept + __popc(votes & ((1u << lane) - 1))] = entry;
    kept += __popc(votes);
  });
  wg_barrier();
  return shuffle(kept, 0);
}

// A lane's share of one side of a slot, which a quad loads a tile ahead. Spare lanes repeat the last word.
template <class S, int BITS, int SIDE>
struct Packed {
  static constexpr int BYTES = S::DIM * BITS / 8, TURNS = (BYTES + 15) / 16, TOP = (1 << BITS) - 1;
  u32 words[TURNS], scales[S::SCALES];

  DEVICE int word_of(int turn) const { return min(4 * turn + (int)(threadIdx.x % 4u), BYTES / 4 - 1); }
  DEVICE void fetch(const Layer& layer, int slot) {
    char* page = page_of(layer, slot, 0);
    UNROLLED(i, TURNS) words[i] = load((const u32*)codes_in(page, widths_of(layer, 0), slot, SIDE) + word_of(i));
    UNROLLED(i, S::SCALES) scales[i] = load(scales_in(page, widths_of(layer, 0), slot, SIDE) + i);
  }
  DEVICE void unpack(u16* to, float shrink) const {  // to fp16, times `shrink`
    UNROLLED(turn, TURNS) {
      UNROLLED(field, 8 / BITS) {
        const int own = (field * BYTES + 16 * turn) / S::GROUP_SIZE * (1 + CENTRED), shift = field * BITS;
        const float scale = __uint_as_float(scales[own] << 16) * shrink;
        const float least = __uint_as_float(CENTRED * scales[own + CENTRED] << 16) * shrink - TOP * 0.5f * scale;
        auto pair = [&](u32 picks) {  // the fp16 numbers 1024 + code·2^shift, then the codes
          const u32 both = mask_and_set(permute(words[turn], 0, picks), TOP * 0x10001 << shift, 0x64006400);
          const u32 codes = fma_pairs<false>(both, 0x3c003c00 - shift * 0x4000400, 0xe400e400 - shift * 0x4000400);
          return fma_pairs<false>(codes, pack<false>(scale, scale), pack<false>(least, least));
        };
        ((uint2*)(to + field * BYTES))[word_of(turn)] = {pair(0x4140), pair(0x4342)};
      }
    }
  }
};

// A quad copies an exact token, from the step's inputs if it is new and else from the windows. A lane widens the 8-bit
// codes that it copied where they landed, as `load_from_window` would wait for memory at every turn.
DEVICE void copy_exact(u16* line, const Sparse& args, int index, const Token& token, int position) {
  const Layer& layer = args.layer;
  const WindowSlot slot(layer, args.block_table, token.request_slot, 0, window_position(layer, position));
  const int is_new = position >= token.start, coded = CODED && !is_new, input = index - token.position + position;
  const int t = threadIdx.x % 4;
  uint4* const to[2] = {(uint4*)(line + LATENT_DIM), (uint4*)line};
  const float2 scales = coded ? load((const float2*)slot.scales(layer)) : float2{};
  UNROLLED(side, 2) {
    const char* from = is_new ? vector_of(args.inputs[side], input, 0) : slot.vector(layer, side);
    UNROLLED(i, (dim_of(side) + 31) / 32)
      if (8 * (4 * i + t) << coded < dim_of(side)) cp_async_16(to[side] + (4 * i + t << coded), from + 64 * i + 16 * t);
  }
  cp_async_commit(), cp_async_wait<0>();
  UNROLLED(side, 2) {
    UNROLLED(turn, (dim_of(side) + 63) / 64) {
      const int at = 4 * turn + t;
      if (!coded || 16 * at >= dim_of(side)) continue;
      const uint4 codes = to[side][2 * at];
      auto one = [&](int i) {  // in the lowest byte of 2^23, a code c makes 2^23 + c
        const Centring centring(layer, side, 0, 16 * at + i / 4 * 4);
        const float code = __uint_as_float(permute(((const u32*)&codes)[i / 4], 0x4b000000, 0x7440 + i % 4));
        const float scale = (side ? scales.y : scales.x) * centring.over_gain(1, i % 4);
        return fmaf(code - (0x1p23f + CODE_OFFSET), scale, centring.mean[i % 4]);
      };
      auto two = [&](int i) { return pack<BF16>(one(2 * i), one(2 * i + 1)); };
      UNROLLED(i, 2) to[side][2 * at + i] = {two(4 * i), two(4 * i + 1), two(4 * i + 2), two(4 * i + 3)};
    }
  }
  sync_warp();
}

// The tile's channel at which this warp's step of q·k begins. Warps that have no part of the key multiply by zeros.
DEVICE int channel_of(int warp, int step) {
  return step < OWN ? 16 * (warp * OWN + step) : LATENT_DIM + 16 * min(warp, Key::PAIRS - 1);
}

// A warp's channels of 16 queries. A score is the warps' sum of a·k·unit, plus bias.
struct Band {
  Fp16Vectors<OWN + 1> q;
  float output[2 * OWN][4];
  float bias, top = LOG_ZERO, sum;  // the softmax of query threadIdx.x / 8, in which this lane has 4 of a tile's tokens
};

template <int KIND>
DEVICE Band start_band(const Sparse& args, int token, int first_head, int warp) {
  Band band = {};
  float x[2 * OWN + 2][4];
  auto row = [&](int own) { return token * args.query_heads + min(first_head + own, args.query_heads - 1); };
  UNROLLED(r, 2) {
    const int own = row(lane_index() / 4 + 8 * r), t = threadIdx.x % 4;
    const u32* query = (const u32*)row_of(args, args.queries, own);
    const float2* rotated = (const float2*)(args.rotated + (i64)own * ROTATED);
    UNROLLED(n, 2 * OWN + 2) {
      const int at = channel_of(warp, n / 2) / 2 + n % 2 * 4 + t;
      const bool exists = n < 2 * OWN || warp < Key::PAIRS;
      if (KIND == CODES) set_pair(x[n], r, exists ? rotated[at] : float2{0, 0});
      if (KIND == EXACT) band.q.a[n / 2][n % 2 * 2 + r] = exists ? load(query + at) : 0;
    }
    band.q.unit[r] = 1;
  }
  const float* dots = args.rotated + (i64)row(threadIdx.x / 8) * ROTATED + QUERY_DIM;
  if (KIND == CODES) band.bias = dots[KEYS] + dots[VALUES], band.q = to_fp16(x);
  return band;
}

// Sum the warps' scores of the first `count` tokens, update the softmax, and leave its weights and factors in `memory`.
template <bool IS_BF16>
DEVICE void weigh(Band& band, Memory& memory, int b, const Scoring& scoring, int count) {
  const int row = 16 * b + threadIdx.x / 8, first = threadIdx.x % 8 * 4;
  float s[4] = {}, part[4], top = LOG_ZERO;
  UNROLLED(warp, WG_WARPS) {
    spread(part, *(const float4*)&memory.scores[warp][row][first]);
    UNROLLED(i, 4) s[i] += part[i];
  }
  UNROLLED(i, 4) s[i] = (s[i] + band.bias) * scoring.scale;
  if (scoring.softcap)
    UNROLLED(i, 4) s[i] = soft_cap(scoring, s[i]);
  UNROLLED(i, 4) top = fmaxf(top, s[i] = first + i < count ? s[i] : LOG_ZERO);
  UNROLLED(i, 3) top = fmaxf(top, shuffle_xor(top, 1 << i));
  if (top < band.top + 8) top = band.top;  // weights up to 2^8 spare most tiles the rescaling
  const float decay = exp2_fast(band.top - top);
  auto weigh_two = [&](int i) { return pack<IS_BF16>(exp2_fast(s[i] - top), exp2_fast(s[i + 1] - top)); };
  const uint2 pairs = *(uint2*)&memory.weights[row][first] = {weigh_two(0), weigh_two(2)};
  const float2 low = unpack<IS_BF16>(pairs.x), high = unpack<IS_BF16>(pairs.y);
  band.top = top, band.sum = band.sum * decay + low.x + low.y + high.x + high.y;
  if (!first) memory.factors[row] = decay;
}

template <int KIND>
DEVICE void attend_split(const Sparse& args) {
  constexpr bool IS_BF16 = KIND == EXACT && BF16;
  Memory& memory = *(Memory*)shared_memory();
  const int first_head = 16 * BANDS * blockIdx.x;
  const int warp = warp_index(), lane = lane_index(), index = args.first + blockIdx.y, part = blockIdx.z;
  const Token token = token_of(args, index);
  const float units[2] = {load(args.layer.sides[KEYS].units), load(args.layer.sides[VALUES].units)};
  const int count = list_tokens(memory, args, index, token, KIND, part);
  // In this order unpacking has no bank conflict. Past the end, the last token stands in.
  const int line = 8 * warp + (KIND == CODES ? lane / 4 % 4 * 2 + lane / 16 : lane / 4);
  auto entry = [&](int first) { return memory.list[min(first + line, count - 1)]; };
  Packed<Value, VALUE_BITS, VALUES> latent;
  Packed<Key, KEY_BITS, KEYS> key;
  auto fetch = [&](int first) {
    if (KIND == CODES && first < count) latent.fetch(args.layer, entry(first)), key.fetch(args.layer, entry(first));
  };
  fetch(0);
  if (KIND == CODES) pdl_wait();
  pdl_launch_dependents();  // not earlier, as `sparse_finish` reads the rotated runs without waiting
  Band bands[BANDS];
  UNROLLED(b, BANDS) bands[b] = start_band<KIND>(args, blockIdx.y, first_head + 16 * b, warp);
#pragma unroll 1
  for (int first = 0; first < count; first += TILE) {
    if (KIND == CODES) latent.unpack(memory.tile[line], reciprocal(units[VALUES]));
    if (KIND == CODES) key.unpack(memory.tile[line] + LATENT_DIM, reciprocal(units[KEYS]));
    if (KIND == EXACT) copy_exact(memory.tile[line], args, index, token, entry(first));
    fetch(first + TILE);
    wg_barrier();

    u32 m[4], weights[BANDS][4];
    auto add_product = [&](float (*c)[4], const u32(&a)[4]) {
      UNROLLED(n, 2) mma<IS_BF16>(c[n], a[0], a[1], a[2], a[3], m[2 * n], m[2 * n + 1]);
    };
    UNROLLED(k, TILE / 16) {
      float s[BANDS][2][4] = {};
      UNROLLED(step, OWN + 1) {
        ldmatrix<false>(m, &memory.tile[16 * k + lane / 16 * 8 + lane % 8][channel_of(warp, step) + lane / 8 % 2 * 8]);
        UNROLLED(b, BANDS) add_product(s[b], bands[b].q.a[step]);
      }
      UNROLLED(i, 2 * BANDS) {
        const float (&own)[2][4] = s[i / 2], unit = bands[i / 2].q.unit[i % 2];
        float2* to = (float2*)&memory.scores[warp][8 * i + lane / 4][16 * k] + lane % 4;
        UNROLLED(n, 2) to[4 * n] = {own[n][i % 2 * 2] * unit, own[n][i % 2 * 2 + 1] * unit};
      }
    }
    wg_barrier();
    UNROLLED(b, BANDS) weigh<IS_BF16>(bands[b], memory, b, args.scoring, count - first);
    wg_barrier();

    UNROLLED(b, BANDS) {
      const float decay[2] = {memory.factors[16 * b + lane / 4], memory.factors[16 * b + lane / 4 + 8]};
      if (!ballot(decay[0] != 1 || decay[1] != 1)) continue;
      UNROLLED(i, 8 * OWN) bands[b].output[i / 4][i % 4] *= decay[i / 2 % 2];
    }
    UNROLLED(k, TILE / 16) {
      UNROLLED(b, BANDS) ldmatrix<false>(weights[b], &memory.weights[16 * b + lane % 16][16 * k + lane / 16 * 8]);
      UNROLLED(step, OWN) {
        ldmatrix<true>(m, &memory.tile[16 * k + lane % 16][channel_of(warp, step) + lane / 16 * 8]);
        UNROLLED(b, BANDS) add_product(bands[b].output + 2 * step, weights[b]);
      }
    }
    wg_barrier();
  }

  auto partial = [&](int row) { return partial_of(args, part, blockIdx.y * args.query_heads + first_head + row); };
  UNROLLED(b, BANDS) {
    const int row = 16 * b + threadIdx.x / 8;
    const float half = quad_sum(bands[b].sum), sum = half + shuffle_xor(half, 4);
    if (lane % 8 == 0) memory.factors[row] = count ? reciprocal(sum) : 0;
    if (lane % 8 == 0 && first_head + row < args.query_heads)
      args.lse[partial(row)] = count ? bands[b].top + log2f(sum) : LOG_ZERO;
    sync_warp();
  }
  wg_barrier();
  UNROLLED(i, 2 * BANDS) {
    const int row = 8 * i + lane / 4;
    if (first_head + row >= args.query_heads) return;
    const float (&output)[2 * OWN][4] = bands[i / 2].output, size = memory.factors[row];
    auto both = [&](int n) { return float2{output[n][i % 2 * 2] * size, output[n][i % 2 * 2 + 1] * size}; };
    auto half = [&](int n) { return pack<false>(both(n).x, both(n).y); };
    UNROLLED(n, 2 * OWN) {
      if (KIND == EXACT) args.partials[partial(row)][8 * OWN * warp + 4 * n + lane % 4] = both(n);
      if (KIND == CODES && n % 4 == 0)
        halves_of(args, partial(row))[n] = {half(n), half(n + 1), half(n + 2), half(n + 3)};
    }
  }
}

KERNEL(sparse_attend, WG_THREADS, BANDS == 1 ? 3 : 2, Sparse) {
  blockIdx.z < args.splits ? attend_split<CODES>(args) : attend_split<EXACT>(args);
}

// ---- sparse_finish. Two blocks for each run, then the slices of each band of 16 rows.

DEVICE void finish_band(const Sparse& args, int band, Slice slice) {
  const Side& side = args.layer.sides[VALUES];
  const int last = row_count(args) - 1, t = lane_index() % 4, splits = args.splits;
  const int row[2] = {min(band_row(band, 0), last), min(band_row(band, 1), last)};
  const float *sinks = args.scoring.sink_logits, units = load(side.units);
  float sink[2], unit[2], unused[2] = {}, top[2], of_codes[2] = {};  // weights are in units of 2^top
  UNROLLED(r, 2) top[r] = sink[r] = sinks ? fmaxf(load(sinks + row[r] % args.query_heads) * LOG2E, LOG_ZERO) : LOG_ZERO;
  if (band == 0) prefetch_slice<Value>(side.backward, 0, slice);
  pdl_wait();

  auto lse = [&](int part, int r) { return args.lse[partial_of(args, part, row[r])]; };
  auto weight = [&](float own, int r, bool exists) { return exists & (own != LOG_ZERO) ? exp2_fast(own - top[r]) : 0; };
  in_batches<8>(args.parts, [&](int i, bool) { top[0] = fmaxf(top[0], lse(i, 0)), top[1] = fmaxf(top[1], lse(i, 1)); });
  float2 stored[2 * OWN][2] = {};
  in_batches<3>(splits, [&](int split, bool exists) {
    UNROLLED(r, 2) {
      const float own = weight(lse(split, r), r, exists);
      of_codes[r] += own;
      uint4 words[OWN / 2];
      UNROLLED(i, OWN / 2) words[i] = halves_of(args, partial_of(args, split, row[r]))[4 * i];
      UNROLLED(n, 2 * OWN) {
        const float2 x = unpack<false>(((const u32*)words)[n]);
        stored[n][r].x += own * x.x, stored[n][r].y += own * x.y;
      }
    }
  });
  SharedFp16<Value>& memory = *(SharedFp16<Value>*)shared_memory();
  wg_to_fp16(memory, unit, unused, [&](int n, int r) { return stored[(u32)n % (2 * OWN)][r]; });
  wg_multiply(memory, side.backward, 0, slice, [&](int pair, const float (&y)[2][4]) {
    float x[2][4] = {}, all[2] = {of_codes[0] + weight(sink[0], 0, true), of_codes[1] + weight(sink[1], 1, true)};
    const float2 means[2] = {mean_at<Value>(side, 0, 2 * pair), mean_at<Value>(side, 0, 2 * pair + 1)};
    in_batches<4>(args.parts - splits, [&](int split, bool exists) {
      UNROLLED(i, 4) {
        const int n = i / 2, r = i % 2;
        const float2 part = args.partials[partial_of(args, splits + split, row[r])][8 * pair + 4 * n + t];
        const float own = weight(lse(splits + split, r), r, exists);
        x[n][2 * r] += own * part.x, x[n][2 * r + 1] += own * part.y, all[r] += n ? 0 : own;
      }
    });
    UNROLLED(i, 4) {
      const int n = i / 2, r = i % 2;
      const float size = unit[r] * units * side.backward.unit, share = reciprocal(fmaxf(all[r], TINY));
      const u32 both = pack<BF16>((x[n][2 * r] + y[n][2 * r] * size + of_codes[r] * means[n].x) * share,
                                  (x[n][2 * r + 1] + y[n][2 * r + 1] * size + of_codes[r] * means[n].y) * share);
      if (band_row(band, r) <= last) ((u32*)row_of(args, args.output, row[r]))[8 * pair + 4 * n + t] = both;
    }
  });
}

KERNEL(sparse_finish, WG_THREADS, 3, Sparse) {
  const int run = blockIdx.x, other = run - args.run_count, block = other - args.run_count;
  if (other < 0) return with_shape(run % 2, [&](auto shape) { write_run<TO_POOL>(shape, args, run); });
  if (block < 0) return write_run<TO_WINDOWS>(Value(), args, other);
  finish_band(args, block / args.slices, {block % args.slices, args.slices});
}
