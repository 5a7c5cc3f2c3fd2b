// A decode step's arguments, and how its work is divided (decode.cu has the picture).
// The build also defines SHARE (query heads a KV head), COUNT (new tokens a request), PASSES, SOFTCAP, TEAMS, WARPS
// (of a team), EDGE_WARPS, PAGE_OVERHEAD and START_PAGES.
#pragma once
#include "vectors.cuh"

struct Decode {
  Layer layer;
  Table table;
  Tokens queries, inputs[2], output;
  Scoring scoring;
  float* partials;  // [records, QUERIES, DIM]: normalized, in the model's basis
  float* weights;   // [records, QUERIES]: log2 of each softmax denominator
  const int *rows, *lengths, *exact_from;
  int batch, blocks, window_tiles;
  int ways;  // of `merge`
};

// A request has SHARE·COUNT queries for each KV head, token by token. One pass over its cache serves up to 16.
constexpr int QUERIES = (SHARE * COUNT + PASSES - 1) / PASSES;
constexpr int TILES = (QUERIES + 7) / 8;  // of 8 queries

// Passes are numbered through the batch. A segment is one pass in one KV head.
DEVICE int pass_count(const Decode& args) { return args.batch * PASSES; }
DEVICE int request_of(int pass) { return (u32)pass / PASSES; }
// Which of its request's queries this one is. The last pass may repeat the last query.
DEVICE int query_index(int pass, int query) {
  return min((int)((u32)pass % PASSES) * QUERIES + query, SHARE * COUNT - 1);
}
DEVICE char* query_vector(const Tokens& tokens, int pass, int head, int query) {
  const u32 index = query_index(pass, query);
  return vector_of(tokens, request_of(pass) * COUNT + index / SHARE, head * SHARE + index % SHARE);
}
// Whether this quad's vector r is one of the pass's queries.
DEVICE bool is_query(int r) { return 8 * r < QUERIES && lane_index() / 4 + 8 * r < QUERIES; }

// The position of a request's first new token. A graph's padding may have a shorter length than COUNT.
DEVICE int start_of(const Decode& args, int request) { return max(load(args.lengths + request) - COUNT, 0); }
// Windows.packed_range(...).stop. The range starts at the sink's end.
DEVICE int packed_end(const Decode& args, int request) {
  const int start = start_of(args, request);
  return min(start, max(max(args.layer.sink, start + 1 - args.layer.reach), load(args.exact_from + request)));
}
DEVICE int page_count(const Decode& args, int end) {
  return end > args.layer.sink ? ceil_div(end, PAGE) - (u32)args.layer.sink / PAGE : 0;
}

// ---- The line

// The time for a page, in the line's units. Where heads differ, it is PAGE_OVERHEAD and one for each bit of the widths.
constexpr int USUAL_PAGE = MIXED ? PAGE_OVERHEAD + 4 : 1;
constexpr int SLOWEST_PAGE = MIXED ? PAGE_OVERHEAD + 8 : 1;
constexpr int START_COST = START_PAGES * USUAL_PAGE;  // the time to begin and end a segment

// One page of each of the first `heads` heads.
DEVICE int pages_cost(const Decode& args, int heads) {
  return MIXED ? heads * PAGE_OVERHEAD + bits_before(args.layer, heads, KEYS) : heads;
}
DEVICE int page_cost(const Decode& args, int head) { return pages_cost(args, head + 1) - pages_cost(args, head); }
// A pass's first `heads` segments.
DEVICE int segments_cost(const Decode& args, int pages, int heads) {
  return pages ? heads * START_COST + pages * pages_cost(args, heads) : 0;
}

struct Line {
  int length;
  int before;  // the length of its part before one pass
  int share;   // of each team; no less than a page, so that no team within a segment goes without one
};
DEVICE Line measure_line(const Decode& args, int pass) {
  Line line = {};
#pragma unroll 1
  for (int first = 0; first < pass_count(args); first += 32) {
    const int own = first + lane_index();
    const int pages = own < pass_count(args) ? page_count(args, packed_end(args, request_of(own))) : 0;
    const int cost = segments_cost(args, pages, args.layer.heads);
    line.length += warp_sum(cost);
    line.before += warp_sum(own < pass ? cost : 0);
  }
  line.share = max(SLOWEST_PAGE, ceil_div(line.length, args.blocks * TEAMS));
  return line;
}

// ---- Records: the partial results

DEVICE int window_record(const Decode& args, int segment, int tile) { return segment * args.window_tiles + tile; }
// They follow those of the windows. Along the line, each new piece has a later segment, a later team or both, so the
// sum of the two numbers is its own.
DEVICE int history_record(const Decode& args, int segment, int team) {
  return window_record(args, pass_count(args) * args.layer.heads, 0) + segment + team;
}
DEVICE float* partial_of(const Decode& args, int record, int query) {
  return args.partials + ((i64)record * QUERIES + query) * DIM;
}
