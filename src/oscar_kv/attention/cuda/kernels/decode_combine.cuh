// Merges a segment's partials by their LSE, into the output. Wide decode merges only the history's, into one partial.
#pragma once
#include "split_kv.cuh"
#include "combiner.cuh"

// A subgroup of LANES threads has one query, four channels a thread. Where partials are many and queries few, `ways`
// subgroups share a query's partials. Each loads DEPTH of them at once.
constexpr int COMBINE_THREADS = 128;
constexpr int LANES = WIDE ? 8 : VALUE_DIM / 4;
constexpr int SUBGROUPS = COMBINE_THREADS / LANES;
constexpr int DEPTH = 8;
static_assert(sizeof(Combiner) == 32, "store.py reserves so much shared memory for each thread");

// Grid: (segments, groups of queries, groups of channels). Shared memory: one Combiner a thread.
KERNEL(decode_combine, COMBINE_THREADS, 1, Decode) {
  const int segment = blockIdx.x, subgroup = threadIdx.x / LANES;
  const int piece = (WIDE ? blockIdx.z * LANES : 0) + threadIdx.x % LANES;
  const int ways = args.ways, way = subgroup % ways, query = blockIdx.y * (SUBGROUPS / ways) + subgroup / ways;
  const int pass = pass_of(args, segment), head = head_of(args, segment);
  const bool wanted = subgroup < SUBGROUPS && is_wanted(pass, query);

  const int pages = pages_of(args, pass);
  Combiner own;
#if WIDE
  const Matrix& backward = args.layer.sides[VALUES].backward;
  if (backward.fragments && pass == 0 && blockIdx.y == 0 && threadIdx.x < 32)  // for `decode_finish`
    prefetch(fragments_of<Value>(backward, head) + blockIdx.z * LANES * VALUE_DIM / 2, 8 * LANES * VALUE_DIM);
  pdl_wait();
  pdl_launch_dependents();  // not earlier, as `decode_finish` reads the windows' partials before it waits
#else
  if (way == 0) own.start_with_sink(args.scoring, head * GQA_GROUP + query_index(pass, query) % GQA_GROUP);
  pdl_wait();
  if (segment == 0 && threadIdx.x == 0) *args.tiles_taken = 0;
#endif
  const SplitRange range = args.ranges[segment];  // holds anything if there are no pages
  const int tiles = WIDE ? 0 : args.window_tiles, first_split = range.first;
  const int partials = tiles + (pages ? range.last + 1 - first_split : 0);
  for (int base = way; wanted && base < partials; base += ways * DEPTH) {
    float4 parts[DEPTH];
    float lses[DEPTH];
    UNROLLED(i, DEPTH) {
      const int n = base + i * ways;
      const int partial =
          n < tiles ? window_partial(args, segment, n) : history_partial(args, segment, first_split + n - tiles);
      parts[i] = n < partials ? ((const float4*)partial_output(args, partial, query))[piece] : float4{0, 0, 0, 0};
      lses[i] = n < partials ? args.lse[partial * QUERIES + query] : 2 * LOG_ZERO;
    }
    own.add_all(parts, lses);
  }

  Combiner* all = (Combiner*)shared_memory();
  all[threadIdx.x] = own;
  barrier<COMBINE_THREADS>(0);
  if (way || !wanted) return;
  UNROLLED(other, SUBGROUPS - 1) {
    if (other + 1 >= ways) break;
    const Combiner theirs = all[threadIdx.x + (other + 1) * LANES];
    own.raise(fmaxf(own.row_max, theirs.row_max));
    own.add(theirs.sum, theirs.row_max, theirs.row_sum);
  }
  if (WIDE) {
    ((float4*)partial_output(args, combined_partial(args, segment), query))[piece] = own.mean();
    if (piece == 0)
      args.lse[combined_partial(args, segment) * QUERIES + query] = own.row_max + log2f(fmaxf(own.row_sum, TINY));
  } else {
    ((uint2*)query_vector(args.output, pass, head, query))[piece] = own.output();
  }
}
