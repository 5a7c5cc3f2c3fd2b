// Split-KV decode for accumulators too large for one warp: MLA, head size 512, or many queries at a smaller size. The
// schedule and the partial outputs are those of decode.cu.
//
// A block is one warp group, and an SM runs several. A rotation matrix is up to 512 KiB, too much for every block to
// read, so small kernels rotate once, before and after:
//
//   decode_rotate    rotate the queries and the new tokens into the stored basis                 warp_group.cuh
//   decode_attend    most blocks: one split of the history -> a partial for each chunk           wide_mainloop.cuh
//                    some: quantize the new tokens and append them to the pool                   warp_group.cuh
//                    the rest: a tile of the windows -> a partial                                decode_windows.cuh
//   decode_combine   a segment's partials of history -> one, still in the stored basis           decode_combine.cuh
//   decode_finish    rotate that back, and combine it with the windows' partials
#include "decode_combine.cuh"
#include "wide_mainloop.cuh"
#include "decode_windows.cuh"

typedef Shape<(KEY_DIM > VALUE_DIM ? KEY_DIM : VALUE_DIM), 16> Widest;
struct RotatedRun {
  float4 vectors[Widest::BLOCKS][32];  // as in Packing
  float unit[16];
};
static_assert(sizeof(RotatedQuery) == 2 * QUERY_DIM + 16 && sizeof(RotatedRun) == 64 * Widest::DIM + 64 &&
                  sizeof(MainloopMemory) <= MAINLOOP_BYTES && sizeof(SharedFp16<Widest>) <= ROTATION_BYTES,
              "variant.py reserves so much memory");

DEVICE RotatedQuery* rotated_queries(const Decode& args, int segment) {
  return (RotatedQuery*)args.rotated + (i64)segment * QUERIES;
}
DEVICE RotatedRun& rotated_run(const Decode& args, int run) {
  return ((RotatedRun*)rotated_queries(args, segment_count(args)))[run];
}

// ---- decode_rotate

template <class S>
DEVICE void rotate_queries(S, const Decode& args, int segment, int first, int side, Slice slice) {
  const int pass = pass_of(args, segment), head = head_of(args, segment), query = first + lane_index() / 4;
  if (WG_WARPS * slice.index >= S::PAIRS) return;
  prefetch_slice<S>(args.layer.sides[side].query, head, slice);
  wg_rotate_queries<S>(
      args, rotated_queries(args, segment) + query, side, head, slice,
      [&](int r) { return query_vector(args.queries, pass, head, query + 8 * r); },
      [&](int r) { return is_query(r, first); });
}

template <class S>
DEVICE void rotate_run(S, const Decode& args, int run, Slice slice) {
  const int side = run % 2, head = run / 2 % args.layer.heads;
  const Side& codec = args.layer.sides[side];
  if (WG_WARPS * slice.index >= S::PAIRS) return;
  prefetch_slice<S>(codec.forward, head, slice);
  const NewTokens tokens(args, run / 2 / args.layer.heads * 16);
  RotatedRun& to = rotated_run(args, run);
  float unit[2];
  wg_rotate(*(SharedFp16<S>*)shared_memory(), to.vectors, unit, codec, args.inputs[side], head, tokens.index,
            tokens.used, slice);
  if (threadIdx.x < 32 && threadIdx.x % 4 == 0 && slice.index == 0)
    UNROLLED(r, 2) to.unit[threadIdx.x / 4 + 8 * r] = unit[r];
}

// The first blocks take slices of the new tokens, and the rest slices of the queries.
KERNEL(decode_rotate, WG_THREADS, 4, Decode) {
  pdl_launch_dependents();
  const int run = blockIdx.x / args.slices, item = run - run_count(args);
  const Slice slice = {(int)blockIdx.x % args.slices, args.slices};
  if (item < 0) return with_shape(run % 2, [&](auto shape) { rotate_run(shape, args, run, slice); });
  const int side = item % SCORED_SIDES, band = item / SCORED_SIDES;
  with_shape(side, [&](auto shape) { rotate_queries(shape, args, band / BANDS, band % BANDS * 16, side, slice); });
}

// ---- decode_attend

template <class S>
DEVICE void pack_run(S, const Decode& args, int run) {
  const int side = run % 2, head = run / 2 % args.layer.heads;
  if (ROUNDING == FEEDBACK && warp_index() == 0) {
    const Feedback feedback = feedback_of<S>(args.layer.sides[side], head);
    prefetch(feedback.diagonal, DIAGONAL<S> * 16);
    prefetch(feedback.triangle, TRIANGLE<S> * 16);
  }
  const NewTokens tokens(args, run / 2 / args.layer.heads * 16);
  int slot[2];
  UNROLLED(r, 2) slot[r] = slot_of(args.block_table, tokens.request_slot[r], tokens.position[r]);
  pdl_wait();
  const RotatedRun& from = rotated_run(args, run);
  Packing<S>& memory = *(Packing<S>*)shared_memory();
  UNROLLED(i, S::BLOCKS * 32 / WG_THREADS + (S::BLOCKS % WG_WARPS > 0)) {
    const int n = WG_WARPS * i + threadIdx.x / 32;
    if (n < S::BLOCKS) cp_async_16(&memory.vectors[n][lane_index()], &from.vectors[n][lane_index()]);
  }
  cp_async_commit();
  const float unit[2] = {from.unit[lane_index() / 4], from.unit[lane_index() / 4 + 8]};
  cp_async_wait<0>();
  wg_write_codes(memory, unit, args.layer, side, head, tokens.used, slot);
  wg_barrier();
}

// Attend over one chunk and write its partial. Pages are double-buffered, behind the MainloopMemory.
DEVICE void attend_chunk(const Decode& args, const KvChunk& chunk) {
  MainloopMemory& memory = *(MainloopMemory*)shared_memory();
  const Layer& layer = args.layer;
  const PageLayout layout = {widths_of(layer, chunk.head)};
  const u32 segment = chunk.segment(args), iters = chunk.last - chunk.first;
  auto stage = [&](u32 iter) { return shared_memory() + MAINLOOP_BYTES + iter % 2 * layout.bytes(); };
  auto look_up = [&](u32 iter) {
    const int slot = slot_of(args.block_table, chunk.request_slot, (chunk.first + min(iter, iters - 1)) * PAGE);
    memory.pages[iter % WG_THREADS] = page_of(layer, slot, chunk.head);
  };
  auto fetch = [&](u32 iter) {
    if (iter < iters) copy_page<WG_THREADS>(stage(iter), memory.pages[iter % WG_THREADS], layout);
    cp_async_commit();
  };
  look_up(thread_index());
  wg_barrier();
  fetch(0);

  pdl_wait();
  fetch_queries(memory, rotated_queries(args, segment), layout.widths);
  if (USE_WGMMA) fence_async();

  WarpSoftmax state;
#pragma unroll 1
  for (u32 iter = 0; iter < iters; iter++) {
    cp_async_wait<0>();
    wg_barrier();
    if (iter % 64 == 63 && thread_index() < 64) look_up(iter + 65 + thread_index());
    fetch(iter + 1);
    const int position = (chunk.first + iter) * PAGE;
    attend_page(state, memory, args.scoring, layout, stage(iter), layer.sink - position, chunk.end - position);
  }
  const int partial = history_partial(args, segment, blockIdx.x);
  with_values(layout.widths, [&](auto codes) { write_partial(codes, args, memory, state, partial); });
  wg_barrier();
}

KERNEL(decode_attend, WG_THREADS, BLOCKS_PER_SM, Decode) {
  pdl_launch_dependents();
  const SplitSchedule schedule = make_schedule(args);
  const int packer = blockIdx.x - schedule.splits, window_worker = packer - schedule.packers;
  if (packer < 0) {
    for_each_chunk(args, schedule, blockIdx.x, [&](const KvChunk& chunk, bool) { attend_chunk(args, chunk); });
  } else if (window_worker < 0) {
    for (int run = packer; run < run_count(args); run += schedule.packers)
      with_shape(run % 2, [&](auto shape) { pack_run(shape, args, run); });
  } else {
    const int items = segment_count(args) * args.window_tiles * BANDS;
    for (int item = window_worker; item < items; item += args.blocks - schedule.splits - schedule.packers) {
      const int tile = item / BANDS;
      attend_window_tile(args, tile / args.window_tiles, tile % args.window_tiles, item % BANDS * 16,
                         (SharedScores*)shared_memory());
    }
  }
}

// ---- decode_finish

// This lane's two channels of block n of one query's partial output.
DEVICE float2 channels_of(const Decode& args, int partial, int query, int n) {
  return ((const float2*)partial_output(args, partial, query))[4 * n + lane_index() % 4];
}

// Combine the attention sinks and the windows' partials, for 16 channels of this quad's queries from `first` on.
DEVICE void combine_windows(Combiner (&all)[BAND_TILES], const Decode& args, int segment, int first, int pair) {
  constexpr int DEPTH = 6;  // partials that are loaded at once
  const int pass = pass_of(args, segment), head = head_of(args, segment);
  UNROLLED(r, BAND_TILES) {
    all[r] = {};
    all[r].start_with_sink(args.scoring, head * GQA_GROUP + query_index(pass, first + 8 * r) % GQA_GROUP);
  }
  for (int base = 0; base < args.window_tiles; base += DEPTH) {
    float4 parts[BAND_TILES][DEPTH];
    float lses[BAND_TILES][DEPTH];
    UNROLLED(r, BAND_TILES) {
      UNROLLED(i, DEPTH) {
        const int partial = window_partial(args, segment, base + i), query = first + 8 * r;
        const bool exists = is_wanted(pass, query) && base + i < args.window_tiles;
        float2 both[2];
        UNROLLED(half, 2) both[half] = exists ? channels_of(args, partial, query, 2 * pair + half) : float2{0, 0};
        parts[r][i] = {both[0].x, both[0].y, both[1].x, both[1].y};
        lses[r][i] = exists ? args.lse[partial * QUERIES + query] : 2 * LOG_ZERO;
      }
    }
    UNROLLED(r, BAND_TILES) all[r].add_all(parts[r], lses[r]);
  }
}

// Grid: (segments, bands of 16 queries, slices).
KERNEL(decode_finish, WG_THREADS, 3, Decode) {
  const int segment = blockIdx.x, pass = pass_of(args, segment), head = head_of(args, segment);
  const int first = 16 * blockIdx.y + lane_index() / 4, combined = combined_partial(args, segment);
  const Side& side = args.layer.sides[VALUES];
  const Slice slice = {(int)blockIdx.z, args.slices};
  const int first_pair = WG_WARPS * slice.index + warp_index();
  prefetch_slice<Value>(side.backward, head, slice);
  if (warp_index() == 0) prefetch_mean<Value>(side, head);
  Combiner all[BAND_TILES];
  combine_windows(all, args, segment, first, first_pair);
  pdl_wait();

  auto wanted = [&](int r) { return r < BAND_TILES && is_wanted(pass, first + 8 * r); };
  float lses[BAND_TILES], unit[2], unused[2] = {};
  UNROLLED(r, BAND_TILES) lses[r] = wanted(r) ? args.lse[combined * QUERIES + first + 8 * r] : LOG_ZERO;
  SharedFp16<Value>& memory = *(SharedFp16<Value>*)shared_memory();
  wg_to_fp16(memory, unit, unused,
             [&](int n, int r) { return wanted(r) ? channels_of(args, combined, first + 8 * r, n) : float2{0, 0}; });
  wg_multiply(memory, side.backward, head, slice, [&](int pair, const float (&y)[2][4]) {
    const float2 low = mean_at<Value>(side, head, 2 * pair), high = mean_at<Value>(side, head, 2 * pair + 1);
    if (pair != first_pair) combine_windows(all, args, segment, first, pair);
    UNROLLED(r, BAND_TILES) {
      const float size = unit[r] * side.backward.unit;
      const float4 history = {fmaf(y[0][2 * r], size, low.x), fmaf(y[0][2 * r + 1], size, low.y),
                              fmaf(y[1][2 * r], size, high.x), fmaf(y[1][2 * r + 1], size, high.y)};
      all[r].add_all<1>({history}, {lses[r]});
      if (!wanted(r)) continue;
      u32* to = (u32*)query_vector(args.output, pass, head, first + 8 * r) + 8 * pair + lane_index() % 4;
      const uint2 output = all[r].output();
      to[0] = output.x;
      to[4] = output.y;
    }
  });
}
