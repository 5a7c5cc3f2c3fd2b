// A decode step's arguments, and how its packed history is divided among blocks.
// The build also defines QUERIES (query heads a KV head), SOFTCAP, WARPS, STAGES and EDGE_WARPS.
#pragma once
#include "rows.cuh"

constexpr int WINDOW_TILE = 16 * EDGE_WARPS;  // exact tokens in one partial result
constexpr int START_COST = 32;                // pages that a block could read in the time it takes to begin and end a segment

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

// A segment is one request's history in one KV head. All segments lie on one line of pages, which is cut evenly, so
// ragged batches balance under a fixed grid. START_COST empty pages before each stand for the time to begin it.
DEVICE int segment_cost(const Step& a, int end) {
  return end > a.layer.sink ? (u32)(end + PAGE - 1) / PAGE - (u32)a.layer.sink / PAGE + START_COST : 0;
}
// The length of the line, and of its part before one request.
struct Line {
  int length, before;
};
DEVICE Line measure_line(const Step& a, int request) {
  Line line = {};
#pragma unroll 1
  for (int first = 0; first < a.batch; first += 32) {
    const int own = first + lane_index(), cost = own < a.batch ? segment_cost(a, packed_end(a, own)) * a.layer.heads : 0;
    line.length += warp_sum(cost), line.before += warp_sum(own < request ? cost : 0);
  }
  return line;
}
DEVICE int block_share(const Step& a, int line) { return max(1, (int)((u32)(line + a.blocks - 1) / (u32)a.blocks)); }

// Records of the windows come first. A block and a segment meet at most once, and no two meetings have the same sum.
DEVICE int window_record(const Step& a, int segment, int tile) { return segment * a.window_tiles + tile; }
DEVICE int history_record(const Step& a, int segment, int block) {
  return a.batch * a.layer.heads * a.window_tiles + segment + block;
}
