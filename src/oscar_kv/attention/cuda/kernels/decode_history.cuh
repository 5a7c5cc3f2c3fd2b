// One split's attention over the packed history: rotate the queries, run the mainloop, combine its warps, rotate back.
#pragma once
#include "combiner.cuh"
#include "decode_mainloop.cuh"

constexpr int SPLIT_THREADS = WARPS * 32;
constexpr int PADDING = 4;  // floats, so that neighbouring vectors begin in different banks

struct WarpResult {
  float sums[QUERIES][VALUE_DIM + PADDING];
  float reference[QUERIES], row_sum[QUERIES];
};
union alignas(128) WarpMemory {
  char pipeline[PIPELINE_BYTES];
  WarpResult result;
};
struct HistoryMemory {
  WarpMemory warps[WARPS];
  union {
    float queries[QUERIES][KEY_DIM + PADDING], combined[QUERIES][VALUE_DIM + PADDING];
  };
  float unit[16], bias[16];
  i64 mbarriers[WARPS][STAGES];
};

DEVICE int split_in_block() { return BLOCK_SPLITS == 1 ? 0 : warp_index() / WARPS; }
DEVICE int split_index() { return blockIdx.x * BLOCK_SPLITS + split_in_block(); }
DEVICE int split_warp() { return warp_index() - split_in_block() * WARPS; }
DEVICE void split_barrier() {
  if (WARPS == 1)
    sync_warp();
  else
    barrier<SPLIT_THREADS>(2 + split_in_block());
}
// The 16 columns of a matrix that a warp takes at `turn`. Splits begin at different ones, so they fill L1 for each other.
template <class S>
DEVICE int pair_at(int turn) {
  return BLOCK_SPLITS == 1 ? turn : (u32)(turn + split_in_block() * WARPS) % S::PAIRS;
}

// Rotate the queries into the stored basis, 16 channels a warp at a time. `columns` is preloaded for the first 16.
DEVICE void rotate_queries(const Decode& args, HistoryMemory& memory, const Vectors<Key>& x, Columns<Key> columns,
                           int head) {
  const int warp = split_warp(), g = lane_index() / 4, t = lane_index() % 4;
  if (warp == WARPS - 1) {
    UNROLLED(r, TILES) {
      const float dot = dot_with_mean<Key>(x, r, args.layer.sides[KEYS], head);
      if (t == 0) memory.bias[g + 8 * r] = dot * args.scoring.scale;
    }
  }
  if (warp >= Key::PAIRS) return;
  const auto input = to_fp16(x);
  if (warp == 0 && t == 0) {
    const float unit = args.layer.sides[KEYS].query.unit * MATRIX_GAIN * 0x1p24f * args.scoring.scale;
    UNROLLED(r, TILES) memory.unit[g + 8 * r] = fmaxf(input.unit[r] * unit, TINY);
  }
#pragma unroll 1
  for (int turn = warp; turn < Key::PAIRS; turn += WARPS) {
    const int pair = pair_at<Key>(turn);
    if (turn > warp) columns = load_columns<Key>(args.layer.sides[KEYS].query, head, pair);
    float y[2][4];
    multiply(y[0], y[1], input, columns);
    UNROLLED(r, TILES) {
      if (!is_query(r)) continue;
      float2* to = (float2*)&memory.queries[g + 8 * r][16 * pair + 2 * t];
      UNROLLED(half, 2) to[4 * half] = {y[half][2 * r] / MATRIX_GAIN, y[half][2 * r + 1] / MATRIX_GAIN};
    }
  }
}

template <class Keys>
DEVICE void read_queries(Keys, Queries& q, const HistoryMemory& memory) {
  const int g = lane_index() / 4, t = lane_index() % 4;
  UNROLLED(tile, TILES) {
    float sum[Key::GROUPS] = {};  // of the queries as rounded to fp16, so that the codes' offset cancels exactly
    UNROLLED(p, Keys::PRODUCTS) {
      float4 x = {};
      if (is_query(tile) && 16 * Keys::plane(p) + 4 * t < Keys::BYTES)
        x = *(const float4*)&memory.queries[g + 8 * tile][Keys::channel(p) + 4 * t];
      const float shrink = Keys::shrink(p);
      u32(&b)[2] = q.b[tile][p];
      b[0] = pack<false>(x.x * shrink, x.z * shrink);  // in the codes' order: bytes 0 and 2, then 1 and 3
      b[1] = pack<false>(x.y * shrink, x.w * shrink);
      const float2 even = unpack<false>(b[0]), odd = unpack<false>(b[1]);
      sum[Keys::group(p)] += (even.x + even.y + odd.x + odd.y) * (0x1p-24f / shrink);
    }
    UNROLLED(group, Key::GROUPS) {
      const float whole = quad_sum(sum[group]);
      UNROLLED(c, 2) q.sum[tile][group][c] = shuffle(whole, 4 * (2 * t + c));
    }
    UNROLLED(c, 2) {
      q.unit[tile][c] = memory.unit[8 * tile + 2 * t + c];
      q.bias[tile][c] = memory.bias[8 * tile + 2 * t + c];
    }
  }
}

// Put this warp's unnormalized output in shared memory, over its idle pipeline, for `combine_warps`.
template <class Values>
DEVICE void keep_result(Values, WarpResult& result, Softmax& state) {
  const int g = lane_index() / 4, t = lane_index() % 4;
  EACH_QUERY(tile, c) {
    const float row_sum = sum_over_tokens(state.row_sum[tile][c]);
    float shift[Value::GROUPS];
    UNROLLED(group, Value::GROUPS) {
      shift[group] = state.shift[tile][group][c] + (CENTRED ? sum_over_tokens(state.shift[tile][group][2 + c]) : 0);
    }
    const int query = 8 * tile + 2 * t + c;
    if (query >= QUERIES) continue;
    if (g == 0) {
      result.reference[query] = state.reference[tile][c];
      result.row_sum[query] = row_sum;
    }
    UNROLLED(p, Values::PRODUCTS) {
      if (16 * Values::plane(p) + 2 * g >= Values::BYTES) continue;
      auto sum = [&](int i) { return unscale(state.sums[tile][p][i], Values::shrink(p), shift[Values::group(p)]); };
      *(float2*)&result.sums[query][Values::channel(p) + 2 * g] = {sum(c), sum(c + 2)};
    }
  }
}

DEVICE void combine_warps(const Decode& args, HistoryMemory& memory, int partial) {
  for (int item = threadIdx.x % SPLIT_THREADS; item < QUERIES * VALUE_DIM / 4; item += SPLIT_THREADS) {
    const int query = item / (VALUE_DIM / 4), channel = item % (VALUE_DIM / 4) * 4;
    Combiner all;
    UNROLLED(warp, WARPS) all.row_max = fmaxf(all.row_max, memory.warps[warp].result.reference[query]);
    UNROLLED(warp, WARPS) {
      const WarpResult& result = memory.warps[warp].result;
      all.add(*(const float4*)&result.sums[query][channel], result.reference[query], result.row_sum[query]);
    }
    *(float4*)&memory.combined[query][channel] = all.mean();
    const float bias = SOFTCAP ? 0 : memory.bias[query];  // a soft cap has added it to the scores already
    if (channel == 0) args.lse[partial * QUERIES + query] = all.row_max + log2f(all.row_sum) + bias;
  }
}

// Rotate the output back to the model's basis, 16 channels a warp at a time, and write it as a partial.
DEVICE void restore_values(const Decode& args, const HistoryMemory& memory, Columns<Value> columns, int head,
                           int partial) {
  const int warp = split_warp(), g = lane_index() / 4, t = lane_index() % 4;
  const Side& side = args.layer.sides[VALUES];
  if (warp >= Value::PAIRS) return;
  auto read_block = [&](float (&to)[4], int block) {
    UNROLLED(r, 2)
      set_pair(to, r, is_query(r) ? *(const float2*)&memory.combined[g + 8 * r][8 * block + 2 * t] : float2{0, 0});
  };
  Fp16Vectors<Value::PAIRS> input = {};
  if (side.backward.fragments) {
    Vectors<Value> x;
    UNROLLED(n, Value::BLOCKS) read_block(x[n], n);
    input = to_fp16(x);
  }
#pragma unroll 1
  for (int turn = warp; turn < Value::PAIRS; turn += WARPS) {
    const int pair = pair_at<Value>(turn);
    const float2 mean[2] = {mean_at<Value>(side, head, 2 * pair), mean_at<Value>(side, head, 2 * pair + 1)};
    float y[2][4];
    if (side.backward.fragments) {
      if (turn > warp) columns = load_columns<Value>(side.backward, head, pair);
      multiply(y[0], y[1], input, columns);
      UNROLLED(i, 8) y[i / 4][i % 4] *= input.unit[i % 4 / 2] * side.backward.unit;
    } else {
      UNROLLED(half, 2) read_block(y[half], 2 * pair + half);
    }
    UNROLLED(r, TILES) {
      if (!is_query(r)) continue;
      float2* to = (float2*)(partial_output(args, partial, g + 8 * r) + 16 * pair + 2 * t);
      UNROLLED(half, 2) to[4 * half] = {y[half][2 * r] + mean[half].x, y[half][2 * r + 1] + mean[half].y};
    }
  }
}

// Attend over one chunk and write its partial. Its pages go to the split's warps round-robin. There is no producer
// warp: each loads its own pages (decode_pipeline.cuh) for `attend_page` (decode_mainloop.cuh).
DEVICE void attend_chunk(const Decode& args, HistoryMemory& memory, PagePipeline& pipeline, const KvChunk& chunk) {
  const int warp = split_warp(), lane = lane_index(), head = chunk.head;
  const Layer& layer = args.layer;
  const PageLayout layout = {widths_of(layer, head)};
  const int stages = stages_of(layout);
  const int iters = ceil_div(chunk.last - chunk.first - warp, WARPS);
  auto position = [&](int iter) { return (chunk.first + warp + iter * WARPS) * PAGE; };
  auto look_up = [&](int iter) {
    return iter + lane < iters ? slot_of(args.block_table, chunk.request_slot, position(iter + lane)) : 0;
  };
  int slots = look_up(0);  // block table entries for 32 iterations, one a lane
  auto fetch = [&](int iter, int stage) {
    pipeline.fetch(layout, stage, page_of(layer, shuffle(slots, iter % 32), head), iter < iters);
    if (iter % 32 == 31) slots = look_up(iter + 1);
  };

  // Issue the prologue's loads first, so that they do not queue behind the pages.
  const Matrix& backward = layer.sides[VALUES].backward;
  Columns<Key> columns = {};
  if (warp < Key::PAIRS) columns = load_columns<Key>(layer.sides[KEYS].query, head, pair_at<Key>(warp));
  Vectors<Key> x;
  UNROLLED(r, 2) load_vector(x, r, query_vector(args.queries, chunk.pass, head, lane / 4 + 8 * r), is_query(r));
  if (warp_index() == WARPS - 1) {
    prefetch_mean<Key>(layer.sides[KEYS], head);
    prefetch_mean<Value>(layer.sides[VALUES], head);
  }
  UNROLLED(stage, STAGES) {
    if (stage < stages) fetch(stage, stage);
  }
  if (warp_index() == 0) prefetch_matrix<Value>(backward, head);
  rotate_queries(args, memory, x, columns, head);
  split_barrier();
  Queries q = {};
  with_keys(layout.widths, [&](auto keys) { read_queries(keys, q, memory); });

  Softmax state = {};
  EACH_QUERY(tile, c) state.reference[tile][c] = LOG_ZERO;
  for (int iter = 0, stage = 0; iter < iters; iter++) {
    const char* page = pipeline.await(layout, stage);
    attend_page(state, args.scoring, layout, page, q, layer.sink - position(iter), chunk.end - position(iter));
    sync_warp();
    fetch(iter + stages, stage);
    stage = stage + 1 < stages ? stage + 1 : 0;
  }

  const int partial = history_partial(args, chunk.segment(args), split_index());
  Columns<Value> back = {};
  if (warp < Value::PAIRS && backward.fragments) back = load_columns<Value>(backward, head, pair_at<Value>(warp));
  with_values(layout.widths, [&](auto values) { keep_result(values, memory.warps[warp].result, state); });
  split_barrier();
  combine_warps(args, memory, partial);
  split_barrier();
  restore_values(args, memory, back, head, partial);
}

DEVICE void attend_history(const Decode& args, HistoryMemory& memory) {
  PagePipeline pipeline(memory.warps[split_warp()].pipeline, memory.mbarriers[split_warp()]);
  for_each_chunk(args, make_schedule(args), split_index(), [&](const KvChunk& chunk, bool more) {
    attend_chunk(args, memory, pipeline, chunk);
    if (more) {
      split_barrier();
      pipeline.reclaim();
    }
  });
}
