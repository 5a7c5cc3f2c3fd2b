// One split's attention over the packed history: rotate the queries, run the mainloop, combine its warps, rotate back.
#pragma once
#include "combiner.cuh"
#include "decode_mainloop.cuh"
#include "warp_group.cuh"

constexpr int SPLIT_THREADS = WARPS * 32;
constexpr int PADDING = 4;  // floats, so that neighbouring vectors begin in different banks

// A query in the stored basis. `unit` and `bias` are as in `Queries`.
struct alignas(16) RotatedQuery {
  float channels[KEY_DIM], unit, bias;
};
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
  RotatedQuery queries[ROTATED ? 1 : QUERIES];
  float combined[QUERIES][VALUE_DIM + PADDING];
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

// Rotate the first `count` of 16 queries into the stored basis, 16 channels a warp at a time. This is `warp` of SHARING.
// `columns` is preloaded for its first 16.
template <int SHARING>
DEVICE void rotate_queries(const Decode& args, RotatedQuery* rotated, int count, const Vectors<Key>& x,
                           Columns<Key> columns, int head, int warp) {
  const int g = lane_index() / 4, t = lane_index() % 4;
  auto exists = [&](int r) { return 8 * r < count && g + 8 * r < count; };
  if (warp == SHARING - 1) {
    UNROLLED(r, 2) {
      if (8 * r >= count) break;
      const float dot = dot_with_mean<Key>(x, r, args.layer.sides[KEYS], head);
      if (t == 0 && exists(r)) rotated[g + 8 * r].bias = dot * args.scoring.scale;
    }
  }
  if (warp >= Key::PAIRS) return;
  const auto input = to_fp16(x);
  const float unit = args.layer.sides[KEYS].query.unit * MATRIX_GAIN * 0x1p24f * args.scoring.scale;
  UNROLLED(r, 2) {
    if (warp == 0 && t == 0 && exists(r)) rotated[g + 8 * r].unit = fmaxf(input.unit[r] * unit, TINY);
  }
  for (int pair = warp; pair < Key::PAIRS; pair += SHARING) {
    if (pair > warp) columns = load_columns<Key>(args.layer.sides[KEYS].query, head, pair);
    float y[2][4];
    multiply(y[0], y[1], input, columns);
    UNROLLED(r, 2) {
      if (!exists(r)) continue;
      float2* to = (float2*)&rotated[g + 8 * r].channels[16 * pair + 2 * t];
      UNROLLED(half, 2) to[4 * half] = {y[half][2 * r] / MATRIX_GAIN, y[half][2 * r + 1] / MATRIX_GAIN};
    }
  }
}

#if ROTATED
// With many segments the queries are rotated beforehand, 16 a block, so that a chunk need not wait for a matrix.
// `rotated` is [KV heads, passes, QUERIES], and the grid (tiles of 16 of a head's queries, KV heads).
DEVICE RotatedQuery* rotated_queries(const Decode& args, int pass, int head) {
  return (RotatedQuery*)args.rotated + (head * pass_count(args) + pass) * QUERIES;
}
KERNEL(decode_rotate, 128, 4, Decode) {
  const int head = blockIdx.y, first = 16 * blockIdx.x, count = pass_count(args) * QUERIES - first;
  const Columns<Key> columns = load_columns<Key>(args.layer.sides[KEYS].query, head, warp_index() % Key::PAIRS);
  prefetch_slice<Key>(args.layer.sides[KEYS].query, head, {0, 1});
  if (warp_index() == 0) prefetch_mean<Key>(args.layer.sides[KEYS], head);
  pdl_wait();
  pdl_launch_dependents();
  Vectors<Key> x;
  UNROLLED(r, 2) {
    const u32 own = lane_index() / 4 + 8 * r, index = first + own;
    load_vector(x, r, query_vector(args.queries, index / QUERIES, head, index % QUERIES), own < count);
  }
  rotate_queries<4>(args, rotated_queries(args, 0, head) + first, count, x, columns, head, warp_index());
}
#endif

template <class Keys>
DEVICE void read_queries(Keys, Queries& q, const RotatedQuery* rotated) {
  const int g = lane_index() / 4, t = lane_index() % 4;
  UNROLLED(tile, TILES) {
    float sum[Key::GROUPS] = {};  // of the queries as rounded to fp16, so that the codes' offset cancels exactly
    UNROLLED(p, Keys::PRODUCTS) {
      float4 x = {};
      if (is_query(tile) && 16 * Keys::plane(p) + 4 * t < Keys::BYTES)
        x = *(const float4*)&rotated[g + 8 * tile].channels[Keys::channel(p) + 4 * t];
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
      const RotatedQuery& own = rotated[min(8 * tile + 2 * t + c, QUERIES - 1)];
      q.unit[tile][c] = own.unit, q.bias[tile][c] = own.bias;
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

// Merge the warps' results. Where values are folded, that is the partial; else `restore_values` follows.
DEVICE void combine_warps(const Decode& args, HistoryMemory& memory, const RotatedQuery* rotated, int head, int partial) {
  const Side& side = args.layer.sides[VALUES];
  UNROLLED(iter, (QUERIES * VALUE_DIM / 4 + SPLIT_THREADS - 1) / SPLIT_THREADS) {
    const int item = iter * SPLIT_THREADS + threadIdx.x % SPLIT_THREADS;
    if (item >= QUERIES * VALUE_DIM / 4) break;
    const int query = item / (VALUE_DIM / 4), channel = item % (VALUE_DIM / 4) * 4;
    const bool is_final = !side.backward.fragments;
    const float4 mean = is_final && side.mean ? load((const float4*)(side.mean + head * VALUE_DIM + channel)) : float4{};
    const float bias = SOFTCAP ? 0 : rotated[query].bias;  // a soft cap has added it to the scores already
    Combiner all;
    UNROLLED(warp, WARPS) all.row_max = fmaxf(all.row_max, memory.warps[warp].result.reference[query]);
    UNROLLED(warp, WARPS) {
      const WarpResult& result = memory.warps[warp].result;
      all.add(*(const float4*)&result.sums[query][channel], result.reference[query], result.row_sum[query]);
    }
    const float4 x = all.mean();
    float* to = is_final ? partial_output(args, partial, query) : memory.combined[query];
    *(float4*)(to + channel) = {x.x + mean.x, x.y + mean.y, x.z + mean.z, x.w + mean.w};
    if (channel == 0) args.lse[partial * QUERIES + query] = all.row_max + log2f(all.row_sum) + bias;
  }
}

// Rotate the output back to the model's basis, 16 channels a warp at a time, and write it as a partial.
DEVICE void restore_values(const Decode& args, const HistoryMemory& memory, Columns<Value> columns, int head,
                           int partial) {
  const int warp = split_warp(), g = lane_index() / 4, t = lane_index() % 4;
  const Side& side = args.layer.sides[VALUES];
  if (warp >= Value::PAIRS) return;
  Vectors<Value> x;
  UNROLLED(n, Value::BLOCKS) {
    UNROLLED(r, 2) set_pair(x[n], r, is_query(r) ? *(const float2*)&memory.combined[g + 8 * r][8 * n + 2 * t] : float2{0, 0});
  }
  const auto input = to_fp16(x);
  for (int pair = warp; pair < Value::PAIRS; pair += WARPS) {
    const float2 mean[2] = {mean_at<Value>(side, head, 2 * pair), mean_at<Value>(side, head, 2 * pair + 1)};
    float y[2][4];
    if (pair > warp) columns = load_columns<Value>(side.backward, head, pair);
    multiply(y[0], y[1], input, columns);
    UNROLLED(i, 8) y[i / 4][i % 4] *= input.unit[i % 4 / 2] * side.backward.unit;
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

  const Matrix& backward = layer.sides[VALUES].backward;
#if ROTATED
  const RotatedQuery* rotated = rotated_queries(args, chunk.pass, head);
#else  // Issue the prologue's loads first, so that they do not queue behind the pages.
  RotatedQuery* rotated = memory.queries;
  Columns<Key> columns = {};
  if (warp < Key::PAIRS) columns = load_columns<Key>(layer.sides[KEYS].query, head, warp);
  Vectors<Key> x;
  UNROLLED(r, 2) load_vector(x, r, query_vector(args.queries, chunk.pass, head, lane / 4 + 8 * r), is_query(r));
  if (warp == WARPS - 1) {
    prefetch_mean<Key>(layer.sides[KEYS], head);
    prefetch_mean<Value>(layer.sides[VALUES], head);
  }
#endif
  UNROLLED(stage, STAGES) {
    if (stage < stages) fetch(stage, stage);
  }
#if ROTATED
  pdl_wait();
#else
  if (warp == 0) prefetch_matrix<Value>(backward, head);
  rotate_queries<WARPS>(args, rotated, QUERIES, x, columns, head, warp);
  split_barrier();
#endif
  Queries q = {};
  with_keys(layout.widths, [&](auto keys) { read_queries(keys, q, rotated); });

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
  if (warp < Value::PAIRS && backward.fragments) back = load_columns<Value>(backward, head, warp);
  with_values(layout.widths, [&](auto values) { keep_result(values, memory.warps[warp].result, state); });
  split_barrier();
  combine_warps(args, memory, rotated, head, partial);
  if (!backward.fragments) return;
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
