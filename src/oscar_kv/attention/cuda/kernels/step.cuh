// A decode step's arguments, and how its packed history is divided among blocks.
// The build also defines QUERIES (query heads a KV head), SOFTCAP, WARPS, EDGE_WARPS and PAGE_OVERHEAD.
#pragma once
#include "rows.cuh"

constexpr int WINDOW_TILE = 16 * EDGE_WARPS;  // exact tokens in one partial result
// The time for a page, in the line's units. Where heads differ, it is PAGE_OVERHEAD and one for each bit of the widths.
constexpr int USUAL_PAGE = MIXED ? PAGE_OVERHEAD + 4 : 1, SLOWEST_PAGE = MIXED ? PAGE_OVERHEAD + 8 : 1;
constexpr int START_COST = 32 * USUAL_PAGE;  // the time to begin and end a segment

struct Step {
  Layer layer;
  Table table;
  Tokens queries, inputs[2];
  const int *rows, *lengths, *exact_from;
  const float* sinks;  // or null
  float* partials;     // [records, QUERIES, DIM]: normalized, in the model's basis
  float* weights;      // [records, QUERIES]: log2 of each softmax denominator
  char* output;
  float scale, softcap;  // both times log2(e)
  int batch, blocks, window_tiles;
};

DEVICE float capped(const Step& a, float score) {
  return a.softcap * (1 - 2 * reciprocal(exp2_fast(2 * LOG2E * score * reciprocal(a.softcap)) + 1));
}

// Windows.packed_range(...).stop. The range starts at the sink's end.
DEVICE int packed_end(const Step& a, int request) {
  const int length = load(a.lengths + request);
  return min(length - 1, max(max(a.layer.sink, length - a.layer.ring), load(a.exact_from + request)));
}

// A segment is one request's history in one KV head. All segments lie on one line, each as long as it takes: START_COST,
// then its pages. The line is cut evenly among the blocks, so ragged batches and uneven heads balance under a fixed
// grid. A page goes to the block in whose share it begins.
DEVICE int page_count(const Step& a, int end) {
  return end > a.layer.sink ? (u32)(end + PAGE - 1) / PAGE - (u32)a.layer.sink / PAGE : 0;
}
// One page of each of the first `heads` heads.
DEVICE int pages_cost(const Step& a, int heads) { return MIXED ? heads * PAGE_OVERHEAD + bits_before(a.layer, heads, 0) : heads; }
DEVICE int page_cost(const Step& a, int head) { return pages_cost(a, head + 1) - pages_cost(a, head); }
// A request's first `heads` segments.
DEVICE int segments_cost(const Step& a, int pages, int heads) { return pages ? heads * START_COST + pages * pages_cost(a, heads) : 0; }
// The length of the line, and of its part before one request.
struct Line {
  int length, before;
};
DEVICE Line measure_line(const Step& a, int request) {
  Line line = {};
#pragma unroll 1
  for (int first = 0; first < a.batch; first += 32) {
    const int own = first + lane_index(), cost = own < a.batch ? segments_cost(a, page_count(a, packed_end(a, own)), a.layer.heads) : 0;
    line.length += warp_sum(cost), line.before += warp_sum(own < request ? cost : 0);
  }
  return line;
}
DEVICE int block_share(const Step& a, int line) { return max(1, (int)((u32)(line + a.blocks - 1) / (u32)a.blocks)); }
// No less than a page, so that every block between a segment's first and last has a result for it.
DEVICE int line_share(const Step& a, int line) { return max(SLOWEST_PAGE, block_share(a, line)); }

// Records of the windows come first. A block and a segment meet at most once, and no two meetings have the same sum.
DEVICE int window_record(const Step& a, int segment, int tile) { return segment * a.window_tiles + tile; }
DEVICE int history_record(const Step& a, int segment, int block) {
  return a.batch * a.layer.heads * a.window_tiles + segment + block;
}
