// A decode step, of one token a request or of a few drafts. It is bound by memory, so it reads each code once.
//
// The history of all requests lies on one line, as long as it takes to scan. The line is cut evenly among teams of
// warps, so ragged batches and heads of unequal widths balance under a grid that never changes:
//
//            |<------------ request 0 ------------>|<--- request 1 --->|
//   segments | head 0, narrow | head 1, wide       | head 0 | head 1   |   each: START_COST, then its pages
//   teams    |  0        |  1        |  2        |  3        |  4      |   a page goes where it begins
//   records  |  0        | 1  |  2   |  3        |4|  5     |6|  7     |   a partial result for each piece
//
// Each multiprocessor has one block of `attend`:
//
//   TEAMS × WARPS warps   rotate the queries -> scan the pages, dealt in turn -> rotate back -> a record   history.cuh
//   EDGE_WARPS warps      round and pack the new tokens                                                    edge.cuh
//   then any warp         a tile of the exact windows -> a record                                          windows.cuh
//
// `merge` then puts each segment's records under one softmax, in a fixed order: the same inputs give the same bits.
#include "edge.cuh"
#include "history.cuh"
#include "windows.cuh"

struct AttendMemory {
  HistoryMemory history[TEAMS];
  EdgeMemory edge;
  int window_tiles_taken;
};
static_assert(sizeof(AttendMemory) <= SHARED_BYTES, "variant.py reserves too little shared memory");

constexpr int THREADS = TEAMS * TEAM_THREADS + EDGE_THREADS;

KERNEL(attend, THREADS, 1, Decode) {
  AttendMemory& memory = *(AttendMemory*)shared_memory();
  if (threadIdx.x == 0) memory.window_tiles_taken = 0;
  barrier<THREADS>(0);
  release_next_kernel();
  if (warp_index() < TEAMS * WARPS)
    attend_history(args, memory.history[own_team()]);
  else
    work_at_edge(args, memory.edge);
  attend_windows(args, memory.window_tiles_taken);
}

// A gang of LANES threads has one query, four channels each. Where records are many and queries few, `ways` gangs
// share a query's records. Each loads DEPTH of them at once.
constexpr int MERGE_THREADS = 128;
constexpr int LANES = DIM / 4;
constexpr int GANGS = MERGE_THREADS / LANES;
constexpr int DEPTH = 8;
static_assert(sizeof(Mixture) == 32, "store.py reserves so much shared memory for each thread");

// Block x is the segment, and block y some of its queries. A thread has a Mixture of shared memory.
KERNEL(merge, MERGE_THREADS, 1, Decode) {
  const int segment = blockIdx.x, gang = threadIdx.x / LANES, piece = threadIdx.x % LANES;
  const int ways = args.ways, way = gang % ways, query = blockIdx.y * (GANGS / ways) + gang / ways;
  const int pass = segment / args.layer.heads, head = segment % args.layer.heads;
  const bool wanted = gang < GANGS && query < QUERIES && pass % PASSES * QUERIES + query < SHARE * COUNT;

  // Find the teams in whose shares the segment's first and last pages begin.
  const Line line = measure_line(args, pass);
  const int pages = page_count(args, packed_end(args, request_of(pass)));
  const int start = line.before + segments_cost(args, pages, head) + START_COST;
  const int first_team = start / line.share;
  const int last_team = (start + (pages - 1) * page_cost(args, head)) / line.share;
  const int tiles = args.window_tiles;
  const int records = tiles + (pages ? last_team + 1 - first_team : 0);

  Mixture own;
  if (way == 0) own.start_with_null(args.scoring, head * SHARE + query_index(pass, query) % SHARE);
  await_previous_kernel();
  for (int base = way; wanted && base < records; base += ways * DEPTH) {
    float4 parts[DEPTH];
    float weights[DEPTH], most = own.most;
    UNROLLED(i, DEPTH) {
      const int n = base + i * ways;
      const int record =
          n < tiles ? window_record(args, segment, n) : history_record(args, segment, first_team + n - tiles);
      parts[i] = n < records ? ((const float4*)partial_of(args, record, query))[piece] : float4{0, 0, 0, 0};
      weights[i] = n < records ? args.weights[record * QUERIES + query] : 2 * NOTHING;
    }
    UNROLLED(i, DEPTH) most = fmaxf(most, weights[i]);
    own.raise(most);
    UNROLLED(i, DEPTH) own.add(parts[i], weights[i], 1);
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
  ((uint2*)query_vector(args.output, pass, head, query))[piece] = own.output();
}
