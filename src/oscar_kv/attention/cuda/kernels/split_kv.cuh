// A decode step's arguments and its split-KV schedule (decode.cu has the picture).
// The macros GQA_GROUP, QUERY_LEN, PASSES and so on come from variant.py's Decode and WideDecode.
#pragma once
#include "vectors.cuh"

// The first and the last split with pages of a segment. The splits write it, for `decode_combine`.
struct SplitRange {
  int first, last;
};
struct Decode {
  Layer layer;
  BlockTable block_table;
  Tokens queries, inputs[2], output;  // the inputs are the new keys and values
  Scoring scoring;
  float* partials;     // [partials, QUERIES, VALUE_DIM]: normalized; in the stored basis only for WIDE history
  float* lse;          // [partials, QUERIES]: log2 of each softmax denominator
  SplitRange* ranges;  // [segments]
  int* tiles_taken;    // of the windows, by all blocks; 0 between steps
  const int *request_slots, *seq_lens, *exact_from;  // [batch], as in DecodeBatch
  int batch, blocks;                                 // requests; the grid of `decode_attend`
  int window_tiles, window_tile;                     // tiles in one head's windows; positions in each, a multiple of 16
  int ways;                                          // subgroups of `decode_combine` that share a query
  int slices;                                        // blocks that share a rotation
  char* rotated;                                     // scratch that `decode_rotate` fills
};

// A request has GQA_GROUP·QUERY_LEN queries in each KV head, token-major. One pass over its cache serves QUERIES.
constexpr int QUERIES = (GQA_GROUP * QUERY_LEN + PASSES - 1) / PASSES;
constexpr int TILES = (QUERIES + 7) / 8;    // mma tiles of 8 queries
constexpr int BANDS = (QUERIES + 15) / 16;  // mma tiles of 16

// A request is one pass, unless its queries need more. Segment pass·heads + head is one pass in one KV head.
DEVICE int pass_count(const Decode& args) { return args.batch * PASSES; }
DEVICE int segment_count(const Decode& args) { return pass_count(args) * args.layer.heads; }
DEVICE int pass_of(const Decode& args, int segment) { return (u32)segment / (u32)args.layer.heads; }
DEVICE int head_of(const Decode& args, int segment) { return (u32)segment % (u32)args.layer.heads; }
DEVICE int request_of(int pass) { return (u32)pass / PASSES; }
// The index of a pass's query among its request's. The last pass is padded by repeating the last query.
DEVICE int query_index(int pass, int query) {
  return min((int)((u32)pass % PASSES) * QUERIES + query, GQA_GROUP * QUERY_LEN - 1);
}
DEVICE bool is_wanted(int pass, int query) {
  return query < QUERIES && pass % PASSES * QUERIES + query < GQA_GROUP * QUERY_LEN;
}
DEVICE char* query_vector(const Tokens& tokens, int pass, int head, int query) {
  const u32 index = query_index(pass, query);
  return vector_of(tokens, request_of(pass) * QUERY_LEN + index / GQA_GROUP, head * GQA_GROUP + index % GQA_GROUP);
}
// Whether this quad's vector r is a real query, when the warp's vectors begin at query `first`.
DEVICE bool is_query(int r, int first = 0) { return 8 * r < QUERIES && first + lane_index() / 4 + 8 * r < QUERIES; }

DEVICE bool is_padding(const Decode& args, int request) { return load(args.seq_lens + request) < QUERY_LEN; }
// The position of a request's first new token.
DEVICE int start_of(const Decode& args, int request) { return max(load(args.seq_lens + request) - QUERY_LEN, 0); }
// Where the packed history ends: Windows.packed_range(...).stop. It begins at the end of the sink.
DEVICE int packed_end(const Decode& args, int request) {
  const int start = start_of(args, request);
  return min(start, max(max(args.layer.sink, start + 1 - args.layer.recent_len), load(args.exact_from + request)));
}
DEVICE int page_count(const Decode& args, int end) {
  return end > args.layer.sink ? ceil_div(end, PAGE) - (u32)args.layer.sink / PAGE : 0;
}

// New tokens are quantized in runs of 16. A run's number is (first token / 16·heads + head)·2 + side.
DEVICE int run_count(const Decode& args) { return ceil_div(args.batch * QUERY_LEN, 16) * args.layer.heads * 2; }
// This quad's two tokens of a run.
struct NewTokens {
  int index[2], request_slot[2], position[2];
  bool used[2];

  DEVICE NewTokens(const Decode& args, int first) {
    UNROLLED(r, 2) {
      index[r] = first + lane_index() / 4 + 8 * r;
      const int request = min(index[r] / QUERY_LEN, args.batch - 1);
      used[r] = index[r] < args.batch * QUERY_LEN && !is_padding(args, request);
      request_slot[r] = load(args.request_slots + request);
      position[r] = start_of(args, request) + index[r] % QUERY_LEN;
    }
  }
};

// ---- The split-KV schedule

// A page costs 1, or where the heads' bit widths differ, an overhead plus its bits. MLA counts as having even heads,
// and so do many queries, whose arithmetic is the same at every width.
constexpr bool UNEVEN = MIXED && !MLA && QUERIES <= 8;
constexpr int BIT_COST = KEY_PARTS + VALUE_PARTS;  // of one more bit in both keys and values
constexpr int OVERHEAD_COST = PAGE_OVERHEAD * BIT_COST / 2;
constexpr int USUAL_PAGE = UNEVEN ? OVERHEAD_COST + 2 * BIT_COST : 1;
constexpr int SLOWEST_PAGE = UNEVEN ? OVERHEAD_COST + 4 * BIT_COST : 1;
constexpr int START_COST = START_PAGES * USUAL_PAGE;  // of a segment's prologue and epilogue

// The cost of one page in each of the first `heads` heads.
DEVICE int pages_cost(const Decode& args, int heads) {
  return UNEVEN ? heads * OVERHEAD_COST + bits_before(args.layer, heads, KEYS) : heads;
}
DEVICE int page_cost(const Decode& args, int head) { return pages_cost(args, head + 1) - pages_cost(args, head); }
DEVICE int pages_of(const Decode& args, int pass) {
  const int pages = page_count(args, packed_end(args, min(request_of(pass), args.batch - 1)));
  return pass < pass_count(args) ? pages : 0;
}

// The cost of a pass's first `heads` segments.
DEVICE int segments_cost(const Decode& args, int pages, int heads) {
  return pages ? heads * START_COST + pages * pages_cost(args, heads) : 0;
}

struct SplitSchedule {
  int total_cost;
  int bucket_size;  // the passes are in at most 32 buckets, so that a split finds its first one in two steps
  int bucket_cost;  // of this lane's
  int split_cost;   // at least one page's, so that no split inside a segment is empty
  int splits;
  int packers;  // wide decode: blocks after the splits that quantize new tokens; the rest take the windows
};
DEVICE SplitSchedule make_schedule(const Decode& args) {
  constexpr int AT_ONCE = WIDE ? 1 : 4;
  SplitSchedule schedule = {};
  schedule.bucket_size = 32 * ceil_div(pass_count(args), 32 * 32);
#pragma unroll 1
  for (int first = 0; first < pass_count(args); first += 32 * AT_ONCE) {
    int pages[AT_ONCE];
    UNROLLED(i, AT_ONCE) pages[i] = pages_of(args, first + 32 * i + lane_index());
    UNROLLED(i, AT_ONCE) {
      const int cost = warp_sum(segments_cost(args, pages[i], args.layer.heads));
      schedule.total_cost += cost;
      if ((u32)(first + 32 * i - lane_index() * schedule.bucket_size) < schedule.bucket_size)
        schedule.bucket_cost += cost;
    }
  }
  schedule.splits = args.blocks * BLOCK_SPLITS;
#if WIDE  // Divide the blocks among history, new tokens and windows so that all three end together.
  const int runs = run_count(args), tiles = segment_count(args) * args.window_tiles * BANDS;
  const int windows = tiles * (TILE_PAGES + args.window_tile / 16),
            both = (u32)schedule.total_cost / USUAL_PAGE + windows;
  const int each = (u32)(both + runs * RUN_PAGES) / (u32)(schedule.splits * RUN_PAGES);
  schedule.packers = min(ceil_div(runs, max(each, 1)), schedule.splits / 2);
  schedule.splits -= schedule.packers;
  schedule.splits -= min(min(tiles, schedule.splits - 1), ceil_div(windows, ceil_div(both, schedule.splits)));
#endif
  schedule.split_cost = max(SLOWEST_PAGE, ceil_div(schedule.total_cost, schedule.splits));
  return schedule;
}

// Pages [first, last) of one segment, whose packed history ends before position `end`.
struct KvChunk {
  int pass, head, request_slot, end, first, last;
  DEVICE int segment(const Decode& args) const { return pass * args.layer.heads + head; }
};

// The inclusive prefix sum of `x` over the warp.
DEVICE int running_sum(int x) {
  UNROLLED(i, 5) {
    const int below = shuffle(x, (lane_index() - (1 << i)) & 31);
    if (lane_index() >= 1 << i) x += below;
  }
  return x;
}

// Call `attend(chunk, more)` for each chunk of a split. `more` says whether another may follow.
template <class Attend>
DEVICE void for_each_chunk(const Decode& args, const SplitSchedule& schedule, int split, Attend attend) {
  const int lane = lane_index();
  const int end = min(schedule.total_cost, (split + 1) * schedule.split_cost);
  int at = split * schedule.split_cost;

  // Each lane looks at one of 32 passes, from `passes` on. `base` is the cost of all earlier ones.
  int passes = 0, base = 0;
  if (pass_count(args) > 32) {
    const bool is_before = running_sum(schedule.bucket_cost) <= at;
    passes = __popc(ballot(is_before)) * schedule.bucket_size;
    base = warp_sum(is_before ? schedule.bucket_cost : 0);
  }
  while (at < end) {
    const int request = min(request_of(passes + lane), args.batch - 1);
    const int request_slot = load(args.request_slots + request);
    const int stop = packed_end(args, request), own_pages = pages_of(args, passes + lane);
    const int length = segments_cost(args, own_pages, args.layer.heads);
    const int running = running_sum(length);
    const int owner = __popc(ballot(base + running <= at));  // the lane whose pass has `at`
    if (owner == 32) {
      base += warp_sum(length);
      passes += 32;
      continue;
    }
    const int pages = shuffle(own_pages, owner);
    const int before = base + shuffle(running - length, owner);
    int head = UNEVEN ? 0 : (u32)(at - before) / (u32)segments_cost(args, pages, 1);
    while (UNEVEN && before + segments_cost(args, pages, head + 1) <= at) head++;

    const int cost = page_cost(args, head);
    const int start = before + segments_cost(args, pages, head) + START_COST;
    auto page_from = [&](int point) { return ceil_div(max(point - start, 0), cost); };
    const int first = page_from(at);
    at = min(end, start + pages * cost);
    const int last = page_from(at), skipped = (u32)args.layer.sink / PAGE;
    if (first >= last) continue;
    const KvChunk chunk = {passes + owner,  head,          shuffle(request_slot, owner), shuffle(stop, owner),
                           skipped + first, skipped + last};
    if (thread_index() % (32 * WARPS) == 0) {
      if (first == 0) args.ranges[chunk.segment(args)].first = split;
      if (last == pages) args.ranges[chunk.segment(args)].last = split;
    }
    attend(chunk, at < end);
  }
}

// ---- Indices of the partial outputs: the windows' tiles, then the history's chunks

DEVICE int window_partial(const Decode& args, int segment, int tile) { return segment * args.window_tiles + tile; }
// A chunk's index is segment + split. That is unique, as one or both grow from each chunk to the next.
DEVICE int history_partial(const Decode& args, int segment, int split) {
  return window_partial(args, segment_count(args), 0) + segment + split;
}
// Wide decode combines each segment's history into one more partial.
DEVICE int combined_partial(const Decode& args, int segment) {
  return history_partial(args, segment_count(args), args.blocks * BLOCK_SPLITS) + segment;
}
DEVICE float* partial_output(const Decode& args, int partial, int query) {
  return args.partials + ((i64)partial * QUERIES + query) * VALUE_DIM;
}
