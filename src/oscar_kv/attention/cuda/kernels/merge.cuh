// Put each segment's records under one softmax. In wide.cu these are only the history's, and make another record.
#pragma once
#include "line.cuh"
#include "mixture.cuh"

// A gang of LANES threads has one query, four channels each. Where records are many and queries few, `ways` gangs
// share a query's records. Each loads DEPTH of them at once.
constexpr int MERGE_THREADS = 128;
constexpr int LANES = WIDE ? 8 : VALUE_DIM / 4;
constexpr int GANGS = MERGE_THREADS / LANES;
constexpr int DEPTH = 8;
static_assert(sizeof(Mixture) == 32, "store.py reserves so much shared memory for each thread");

// Block x is the segment, block y some of its queries, and block z their channels.
// A thread has a Mixture of shared memory.
KERNEL(merge, MERGE_THREADS, 1, Decode) {
  const int segment = blockIdx.x, gang = threadIdx.x / LANES;
  const int piece = (WIDE ? blockIdx.z * LANES : 0) + threadIdx.x % LANES;
  const int ways = args.ways, way = gang % ways, query = blockIdx.y * (GANGS / ways) + gang / ways;
  const int pass = segment / args.layer.heads, head = segment % args.layer.heads;
  const bool wanted = gang < GANGS && is_wanted(pass, query);

#if WIDE
  const int pages = page_count(args, packed_end(args, request_of(pass)));
  const Matrix& backward = args.layer.sides[VALUES].backward;
  if (backward.fragments && pass == 0 && blockIdx.y == 0 && threadIdx.x < 32)  // for `restore`
    prefetch(fragments_of<Value>(backward, head) + blockIdx.z * LANES * VALUE_DIM / 2, 8 * LANES * VALUE_DIM);
  await_previous_kernel();
  release_next_kernel();  // only now, as `restore` begins with the windows' records
  const Owners owners = pages ? owners_of(args, segment) : Owners{};
  const int first_team = owners.first, last_team = owners.last;
#else
  const Line line = measure_line(args, pass);
  const int pages = page_count(args, packed_end(args, request_of(pass)));
  const int start = line.before + segments_cost(args, pages, head) + START_COST;
  const int first_team = start / line.share;
  const int last_team = (start + (pages - 1) * page_cost(args, head)) / line.share;
#endif
  const int tiles = WIDE ? 0 : args.window_tiles;
  const int records = tiles + (pages ? last_team + 1 - first_team : 0);

  Mixture own;
  if (!WIDE) {
    if (way == 0) own.start_with_null(args.scoring, head * SHARE + query_index(pass, query) % SHARE);
    await_previous_kernel();
  }
  for (int base = way; wanted && base < records; base += ways * DEPTH) {
    float4 parts[DEPTH];
    float weights[DEPTH];
    UNROLLED(i, DEPTH) {
      const int n = base + i * ways;
      const int record =
          n < tiles ? window_record(args, segment, n) : history_record(args, segment, first_team + n - tiles);
      parts[i] = n < records ? ((const float4*)partial_of(args, record, query))[piece] : float4{0, 0, 0, 0};
      weights[i] = n < records ? args.weights[record * QUERIES + query] : 2 * NOTHING;
    }
    own.add_all(parts, weights);
  }

  Mixture* all = (Mixture*)shared_memory();
  all[threadIdx.x] = own;
  barrier<MERGE_THREADS>(0);
  if (way || !wanted) return;
  UNROLLED(other, GANGS - 1) {
    if (other + 1 >= ways) break;
    const Mixture theirs = all[threadIdx.x + (other + 1) * LANES];
    own.raise(fmaxf(own.most, theirs.most));
    own.add(theirs.sum, theirs.most, theirs.total);
  }
  if (WIDE) {
    ((float4*)partial_of(args, merged_record(args, segment), query))[piece] = own.mean();
    if (piece == 0)
      args.weights[merged_record(args, segment) * QUERIES + query] = own.most + log2f(fmaxf(own.total, TINY));
  } else {
    ((uint2*)query_vector(args.output, pass, head, query))[piece] = own.output();
  }
}
