// Sparse attention for MLA, in decode and prefill alike: each new token attends to a list of chosen positions. Some of
// those are codes, in the stored basis, and the others are exact. Each kind has partial outputs of its own.
//
//   sparse_rotate   rotate the queries into the stored basis
//   sparse_attend   most blocks: one kind's tokens in a split of one list, for BANDS·16 heads -> a partial
//                   in decode, the first: write 16 new tokens to the pool and the windows
//   sparse_finish   combine the partials of codes, rotate that back, and combine it with the exact ones
//
// A block unpacks TILE tokens at a time into shared memory. Each warp has a quarter of the channels in both products,
// so the warps exchange nothing but their parts of the scores. No loop's length differs within a warp.
#include "warp_group.cuh"
#include "windows.cuh"

enum { CODES, EXACT };
constexpr int TILE = 32;
constexpr int OWN = Value::PAIRS / WG_WARPS;  // pairs of the latent that a warp has, beside at most one of the key
constexpr int ROTATED = QUERY_DIM + 2;        // floats of a rotated query: its channels, then each side's q·mean

struct Sparse {
  Layer layer;
  BlockTable block_table;
  Tokens queries, inputs[2], output;
  Scoring scoring;
  float *partials, *lse;  // [kinds, splits, rows, VALUE_DIM] and [kinds, splits, rows]; a row is a token's query head
  float* rotated;         // [rows, ROTATED]
  const int *request_slots, *seq_lens, *exact_from;  // as in DecodeBatch; in a prefill each token is a request
  const int* starts;                                 // in a prefill: the first position that each token's step adds
  const int* chosen;                                 // [tokens, chosen_count]
  i64 chosen_stride;
  int chosen_count, query_len;
  int first, count;  // the tokens of this launch
  int query_heads, splits, slices, packers;
};

struct Memory {
  u16 tile[TILE][QUERY_DIM + 8];  // [latent, key], padded so that ldmatrix has no bank conflict
  float4 scores[WG_WARPS][BANDS][TILE / 8][32];
  int list[SPLIT];  // slots of codes, or exact positions
  int count;
};
static_assert(MLA && Key::PAIRS <= WG_WARPS && sizeof(Memory) <= SHARED_BYTES, "variant.py reserves so much memory");

// A new token. A graph's padding has a negative position.
struct Token {
  int request_slot, position, start, exact_from;
};
DEVICE Token token_of(const Sparse& args, int index) {
  const int request = index / args.query_len, first = load(args.seq_lens + request) - args.query_len;
  return {load(args.request_slots + request), first + index % args.query_len,
          args.starts ? load(args.starts + request) : first, load(args.exact_from + request)};
}

DEVICE int row_count(const Sparse& args) { return args.count * args.query_heads; }
// This quad's row r in the block's band. Past the end, the last row is computed again and not written.
DEVICE int band_row(int r) { return 16 * blockIdx.x + lane_index() / 4 + 8 * r; }
DEVICE char* row_of(const Sparse& args, const Tokens& tensor, int row) {
  return vector_of(tensor, args.first + row / args.query_heads, row % args.query_heads);
}
DEVICE i64 partial_of(const Sparse& args, int kind, int split, int row) {
  return (i64)(kind * args.splits + split) * row_count(args) + row;
}

// ---- sparse_rotate. Grid: (bands of 16 rows, slices, sides).

template <class S>
DEVICE void rotate_queries(S, const Sparse& args, int side) {
  const Side& codec = args.layer.sides[side];
  const int offset = side == KEYS ? LATENT_DIM : 0, last = row_count(args) - 1, t = lane_index() % 4;
  SharedFp16<S>& memory = *(SharedFp16<S>*)shared_memory();
  float unit[2], dot[2] = {};
  wg_to_fp16(memory, unit, dot, [&](int n, int r) {
    const float2 x = channels_of(row_of(args, args.queries, min(band_row(r), last)) + 2 * offset, n, true);
    const float2 mean = mean_at<S>(codec, 0, n);
    dot[r] += x.x * mean.x + x.y * mean.y;
    return x;
  });
  UNROLLED(r, 2) {
    unit[r] *= codec.query.unit * load(codec.units);
    if (band_row(r) <= last && !t && threadIdx.x < 32 && !blockIdx.y)
      args.rotated[(i64)band_row(r) * ROTATED + QUERY_DIM + side] = dot[r];
  }
  wg_multiply(memory, codec.query, 0, {(int)blockIdx.y, args.slices}, [&](int pair, const float (&y)[2][4]) {
    UNROLLED(r, 2) {
      float2* to = (float2*)(args.rotated + (i64)band_row(r) * ROTATED + offset) + 8 * pair + t;
      UNROLLED(half, 2)
        if (band_row(r) <= last) to[4 * half] = {y[half][2 * r] * unit[r], y[half][2 * r + 1] * unit[r]};
    }
  });
}

KERNEL(sparse_rotate, WG_THREADS, 3, Sparse) {
  with_shape(blockIdx.z, [&](auto shape) { rotate_queries(shape, args, blockIdx.z); });
}

// ---- sparse_attend

// No query of a decode step reads these codes, nor the ring's entries that they replace.
template <class S>
DEVICE void write_run(S, const Sparse& args, int first, int side) {
  const Layer& layer = args.layer;
  int index[2], slot[2];
  bool used[2];
  UNROLLED(r, 2) {
    const int own = first + lane_index() / 4 + 8 * r;
    const Token token = token_of(args, index[r] = args.first + min(own, args.count - 1));
    const int position = max(token.position, 0);
    used[r] = own < args.count && token.position >= 0;
    slot[r] = slot_of(args.block_table, token.request_slot, position);
    const WindowSlot to(layer, args.block_table, token.request_slot, 0, window_position(layer, position));
    if (warp_index() == r) store_in_window<4>(layer, to, side, 0, vector_of(args.inputs[side], index[r], 0), used[r]);
  }
  Packing<S>& memory = *(Packing<S>*)shared_memory();
  float unit[2];
  wg_rotate(*(SharedFp16<S>*)(&memory + 1), memory.vectors, unit, layer.sides[side], args.inputs[side], 0, index, used,
            {0, 1});
  wg_write_codes(memory, unit, layer, side, 0, used, slot);
}

// Fill `memory.list` with the split's tokens of one kind, in their order, and return how many there are.
DEVICE int list_tokens(Memory& memory, const Sparse& args, int index, const Token& token, int kind, int split) {
  const int size = ceil_div(args.chosen_count, args.splits), count = min(size, args.chosen_count - split * size);
  const int* chosen = args.chosen + index * args.chosen_stride + split * size;
  const int ring_from = max(token.exact_from, token.start + 1 - args.layer.recent_len);
  for (int first = 0; first < count; first += WG_THREADS) {
    const int at = first + threadIdx.x, position = at < count ? load(chosen + at) : -1;
    const bool exact = position < args.layer.sink || position >= ring_from;
    const bool wanted = position >= 0 && position <= token.position && exact == (kind == EXACT);
    memory.list[at] = !wanted ? -1 : exact ? position : slot_of(args.block_table, token.request_slot, position);
  }
  wg_barrier();
  if (warp_index() == 0) {
    int kept = 0;
    for (int first = 0; first < count; first += 32) {
      const int entry = memory.list[first + lane_index()];
      const u32 wanted = ballot(entry >= 0);
      sync_warp();
      if (entry >= 0) memory.list[kept + __popc(wanted & ((1u << lane_index()) - 1))] = entry;
      kept += __popc(wanted);
    }
    if (!lane_index()) memory.count = kept;
  }
  wg_barrier();
  return shuffle(memory.count, 0);
}

// A quad unpacks one side of a slot to fp16, over the side's `units`.
template <class S, int BUILT>
DEVICE void unpack_codes(u16* to, const Layer& layer, int slot, int side) {
  const Widths widths = widths_of(layer, 0);
  char* page = page_of(layer, slot, 0);
  const u32* codes = (const u32*)codes_in(page, widths, slot, side);
  const u16* scales = scales_in(page, widths, slot, side);
  const float shrink = reciprocal(load(layer.sides[side].units));
  const u32 one = pack<false>(1, 1), less = pack<false>(-1024, -1024);
  with_width<S, BUILT>(widths.of(side), [&](auto width) {
    constexpr int BITS = decltype(width)::BITS, BYTES = S::DIM * BITS / 8, TOP = (1 << BITS) - 1;
    UNROLLED(turn, (BYTES + 15) / 16) {
      const int at = min(4 * turn + lane_index() % 4, BYTES / 4 - 1);  // spare lanes repeat the last word
      const u32 word = load(codes + at);
      UNROLLED(field, 8 / BITS) {
        const u16* own = scales + (field * BYTES + 16 * turn) / S::GROUP_SIZE * (1 + CENTRED);
        const float scale = __uint_as_float((u32)load(own) << 16) * shrink;
        const float least = (CENTRED ? __uint_as_float((u32)load(own + 1) << 16) * shrink : 0) - TOP * 0.5f * scale;
        auto pair = [&](u32 picks) {  // below the byte 0x64, a code c is the fp16 number 1024 + c
          const u32 both = permute(word >> field * BITS & TOP * 0x01010101, 0x64, picks);
          return fma_pairs<false>(fma_pairs<false>(both, one, less), pack<false>(scale, scale),
                                  pack<false>(least, least));
        };
        ((uint2*)(to + field * BYTES))[at] = {pair(0x4140), pair(0x4342)};
      }
    }
  });
}

// A quad copies one side of an exact token: from the step's inputs if it is new, and else from the windows.
DEVICE void copy_exact(u16* to, const Sparse& args, int index, const Token& token, int position, int side) {
  const Layer& layer = args.layer;
  if (position >= token.start) {
    const uint4* from = (const uint4*)vector_of(args.inputs[side], index - token.position + position, 0);
    for_own_runs<8, 4>(dim_of(side), [&](int at) { ((uint4*)to)[at] = load(from + at); });
  } else {
    const WindowSlot from(layer, args.block_table, token.request_slot, 0, window_position(layer, position));
    load_from_window(layer, from, side, 0, (char*)to);
  }
  sync_warp();
}

// The tile's channel at which this warp's step of q·k begins. Warps that have no part of the key multiply by zeros.
DEVICE int channel_of(int warp, int step) {
  return step < OWN ? 16 * (warp * OWN + step) : LATENT_DIM + 16 * min(warp, Key::PAIRS - 1);
}

// A warp's channels of 16 queries, and the state of their softmax. A score is the warps' sum of a·k·unit, plus bias.
struct Band {
  Fp16Vectors<OWN + 1> q;
  float bias[2], top[2], sum[2], output[2 * OWN][4];
};

template <int KIND>
DEVICE Band start_band(const Sparse& args, int token, int first_head, int warp) {
  Band band = {};
  float x[2 * OWN + 2][4];
  const int t = lane_index() % 4;
  UNROLLED(r, 2) {
    const int row = token * args.query_heads + min(first_head + lane_index() / 4 + 8 * r, args.query_heads - 1);
    const float* rotated = args.rotated + (i64)row * ROTATED;
    UNROLLED(n, 2 * OWN + 2) {
      const int at = channel_of(warp, n / 2) / 2 + n % 2 * 4 + t;
      const bool exists = n < 2 * OWN || warp < Key::PAIRS;
      if (KIND == CODES) set_pair(x[n], r, exists ? load((const float2*)rotated + at) : float2{0, 0});
      if (KIND == EXACT)
        band.q.a[n / 2][n % 2 * 2 + r] = exists ? load((const u32*)row_of(args, args.queries, row) + at) : 0;
    }
    band.bias[r] = KIND == CODES ? load(rotated + QUERY_DIM) + load(rotated + QUERY_DIM + 1) : 0;
    band.q.unit[r] = 1, band.top[r] = LOG_ZERO;
  }
  if (KIND == CODES) band.q = to_fp16(x);
  return band;
}

// Sum the warps' scores of the first `count` tokens, update the softmax, and return its weights as mma fragments.
template <bool IS_BF16>
DEVICE void weigh(u32 (&weights)[TILE / 16][4], Band& band, const Memory& memory, int b, const Scoring& scoring,
                  int count) {
  float s[TILE / 8][4] = {};
  UNROLLED(n, TILE / 8) {
    UNROLLED(warp, WG_WARPS) {
      const float4 part = memory.scores[warp][b][n][lane_index()];
      s[n][0] += part.x, s[n][1] += part.y, s[n][2] += part.z, s[n][3] += part.w;
    }
    UNROLLED(i, 4) s[n][i] = (s[n][i] + band.bias[i / 2]) * scoring.scale;
  }
  if (scoring.softcap) UNROLLED(i, TILE / 2) s[i / 4][i % 4] = soft_cap(scoring, s[i / 4][i % 4]);
  UNROLLED(i, TILE / 2) if (i / 4 * 8 + lane_index() % 4 * 2 + i % 2 >= count) s[i / 4][i % 4] = LOG_ZERO;
  UNROLLED(r, 2) {
    float top = band.top[r];
    UNROLLED(n, TILE / 8) top = fmaxf(top, fmaxf(s[n][2 * r], s[n][2 * r + 1]));
    top = quad_max(top);
    const float decay = exp2_fast(band.top[r] - top);
    band.top[r] = top, band.sum[r] *= decay;
    UNROLLED(n, 2 * OWN) band.output[n][2 * r] *= decay, band.output[n][2 * r + 1] *= decay;
    UNROLLED(n, TILE / 8) {
      const u32 pair = pack<IS_BF16>(exp2_fast(s[n][2 * r] - top), exp2_fast(s[n][2 * r + 1] - top));
      weights[n / 2][n % 2 * 2 + r] = pair;
      band.sum[r] += unpack<IS_BF16>(pair).x + unpack<IS_BF16>(pair).y;
    }
  }
}

template <int KIND>
DEVICE void attend_split(const Sparse& args, int own_token, int first_head, int split) {
  constexpr bool IS_BF16 = KIND == EXACT && BF16;
  Memory& memory = *(Memory*)shared_memory();
  const int warp = warp_index(), lane = lane_index(), index = args.first + own_token;
  const Token token = token_of(args, index);
  const int count = list_tokens(memory, args, index, token, KIND, split);
  Band bands[BANDS];
  UNROLLED(b, BANDS) bands[b] = start_band<KIND>(args, own_token, first_head + 16 * b, warp);
#pragma unroll 1
  for (int first = 0; first < count; first += TILE) {
    // In this order a half-warp's stores have no bank conflict. Past the end, the last token stands in.
    const int line = 8 * warp + lane / 4 % 4 * 2 + lane / 16, entry = memory.list[min(first + line, count - 1)];
    if (KIND == CODES) {
      unpack_codes<Value, VALUE_BITS>(memory.tile[line], args.layer, entry, VALUES);
      unpack_codes<Key, KEY_BITS>(memory.tile[line] + LATENT_DIM, args.layer, entry, KEYS);
    } else {
      copy_exact(memory.tile[line], args, index, token, entry, VALUES);
      copy_exact(memory.tile[line] + LATENT_DIM, args, index, token, entry, KEYS);
    }
    wg_barrier();

    u32 m[4], weights[BANDS][TILE / 16][4];
    UNROLLED(k, TILE / 16) {
      float s[BANDS][2][4] = {};
      UNROLLED(step, OWN + 1) {
        ldmatrix<false>(m, &memory.tile[16 * k + lane / 16 * 8 + lane % 8][channel_of(warp, step) + lane / 8 % 2 * 8]);
        UNROLLED(b, BANDS) {
          const u32(&a)[4] = bands[b].q.a[step];
          UNROLLED(n, 2) mma<IS_BF16>(s[b][n], a[0], a[1], a[2], a[3], m[2 * n], m[2 * n + 1]);
        }
      }
      UNROLLED(b, BANDS) {
        const float (&unit)[2] = bands[b].q.unit;
        UNROLLED(n, 2) {
          const float (&own)[4] = s[b][n];
          memory.scores[warp][b][2 * k + n][lane] = {own[0] * unit[0], own[1] * unit[0], own[2] * unit[1],
                                                     own[3] * unit[1]};
        }
      }
    }
    wg_barrier();

    UNROLLED(b, BANDS) weigh<IS_BF16>(weights[b], bands[b], memory, b, args.scoring, count - first);
    UNROLLED(k, TILE / 16) {
      UNROLLED(step, OWN) {
        ldmatrix<true>(m, &memory.tile[16 * k + lane % 16][channel_of(warp, step) + lane / 16 * 8]);
        UNROLLED(b, BANDS) {
          const u32(&a)[4] = weights[b][k];
          UNROLLED(n, 2) mma<IS_BF16>(bands[b].output[2 * step + n], a[0], a[1], a[2], a[3], m[2 * n], m[2 * n + 1]);
        }
      }
    }
    wg_barrier();
  }

  const float unit = KIND == CODES ? load(args.layer.sides[VALUES].units) : 1;
  UNROLLED(b, BANDS) {
    UNROLLED(r, 2) {
      const int head = first_head + 16 * b + lane / 4 + 8 * r;
      const float sum = quad_sum(bands[b].sum[r]), size = count ? unit * reciprocal(sum) : 0;
      const i64 partial = partial_of(args, KIND, split, own_token * args.query_heads + head);
      float2* to = (float2*)(args.partials + partial * VALUE_DIM) + 8 * OWN * warp + lane % 4;
      if (head < args.query_heads) {
        UNROLLED(n, 2 * OWN) to[4 * n] = {bands[b].output[n][2 * r] * size, bands[b].output[n][2 * r + 1] * size};
        if (!warp && lane % 4 == 0) args.lse[partial] = count ? bands[b].top[r] + log2f(sum) : LOG_ZERO;
      }
      sync_warp();
    }
  }
}

KERNEL(sparse_attend, WG_THREADS, BANDS == 1 ? 3 : 2, Sparse) {
  const int block = blockIdx.x - args.packers, side = blockIdx.x % 2;
  if (block < 0) return with_shape(side, [&](auto shape) { write_run(shape, args, blockIdx.x / 2 * 16, side); });
  const int groups = ceil_div(args.query_heads, 16 * BANDS), group = block % groups, rest = block / groups;
  const int token = rest % args.count, part = rest / args.count;
  if (part < args.splits)
    attend_split<CODES>(args, token, 16 * BANDS * group, part);
  else
    attend_split<EXACT>(args, token, 16 * BANDS * group, part - args.splits);
}

// ---- sparse_finish. Grid: (bands of 16 rows, slices).

KERNEL(sparse_finish, WG_THREADS, 3, Sparse) {
  const Side& side = args.layer.sides[VALUES];
  const int last = row_count(args) - 1, t = lane_index() % 4;
  int row[2] = {};
  float lse[2] = {}, of_codes[2] = {};  // of all partials together, and the share of the codes in it
  auto share = [&](int kind, int split, int r) {
    const float own = load(args.lse + partial_of(args, kind, split, row[r]));
    return own == LOG_ZERO ? 0 : exp2_fast(own - lse[r]);
  };
  UNROLLED(r, 2) {
    row[r] = min(band_row(r), last);
    const float* sinks = args.scoring.sink_logits;
    lse[r] = sinks ? load(sinks + row[r] % args.query_heads) * LOG2E : LOG_ZERO;
    for (int part = 0; part < 2 * args.splits; part++) {
      const float own = load(args.lse + partial_of(args, 0, part, row[r]));
      lse[r] = fmaxf(lse[r], own) + log2f(1 + exp2_fast(-fabsf(lse[r] - own)));
    }
    for (int split = 0; split < args.splits; split++) of_codes[r] += share(CODES, split, r);
  }
  // Add this lane's channels of one kind's partials, in the blocks from `first` on, to x [blocks][4].
  auto add = [&](auto& x, int kind, int first) {
    for (int split = 0; split < args.splits; split++) {
      UNROLLED(r, 2) {
        const float2* from = (const float2*)(args.partials + partial_of(args, kind, split, row[r]) * VALUE_DIM) + t;
        const float weight = share(kind, split, r);
        UNROLLED(n, sizeof(x) / 16) {
          const float2 part = load(from + 4 * (first + n));
          x[n][2 * r] += weight * part.x, x[n][2 * r + 1] += weight * part.y;
        }
      }
    }
  };
  float stored[2 * OWN][4] = {}, unit[2], unused[2] = {};
  add(stored, CODES, 2 * OWN * warp_index());
  SharedFp16<Value>& memory = *(SharedFp16<Value>*)shared_memory();
  wg_to_fp16(memory, unit, unused, [&](int n, int r) {
    return float2{stored[(u32)n % (2 * OWN)][2 * r], stored[(u32)n % (2 * OWN)][2 * r + 1]};
  });
  wg_multiply(memory, side.backward, 0, {(int)blockIdx.y, args.slices}, [&](int pair, const float (&y)[2][4]) {
    float x[2][4];
    UNROLLED(n, 2) {
      const float2 mean = mean_at<Value>(side, 0, 2 * pair + n);
      UNROLLED(i, 4) x[n][i] = y[n][i] * unit[i / 2] * side.backward.unit + of_codes[i / 2] * (i % 2 ? mean.y : mean.x);
    }
    add(x, EXACT, 2 * pair);
    UNROLLED(r, 2) {
      u32* to = (u32*)row_of(args, args.output, row[r]) + 8 * pair + t;
      UNROLLED(n, 2)
        if (band_row(r) <= last) to[4 * n] = pack<BF16>(x[n][2 * r], x[n][2 * r + 1]);
    }
  });
}
