// A decode step's arguments, and how its work is divided (decode.cu has the picture).
// The build also defines SHARE (query heads a KV head), COUNT (new tokens a request), PASSES, SOFTCAP, TEAMS (of a
// block), PAGE_OVERHEAD and START_PAGES.
#pragma once
#include "vectors.cuh"

struct Decode {
  Layer layer;
  Table table;
  Tokens queries, inputs[2], output;
  Scoring scoring;
  float* partials;  // [records, QUERIES, VALUE_DIM]: normalized, in the model's basis unless it is WIDE history
  float* weights;   // [records, QUERIES]: log2 of each softmax denominator
  const int *rows, *lengths, *exact_from;
  int batch, blocks, window_tiles;
  int ways;       // of `merge`
  int slices;     // the rest is for wide.cu: blocks that share a rotation,
  char* rotated;  // and what they leave
};

// A request has SHARE·COUNT queries for each KV head, token by token. One pass over its cache serves QUERIES.
constexpr int QUERIES = (SHARE * COUNT + PASSES - 1) / PASSES;
constexpr int TILES = (QUERIES + 7) / 8;    // of 8 queries
constexpr int BANDS = (QUERIES + 15) / 16;  // of 16

// Passes are numbered through the batch. A segment is one pass in one KV head.
DEVICE int pass_count(const Decode& args) { return args.batch * PASSES; }
DEVICE int request_of(int pass) { return (u32)pass / PASSES; }
// Which of its request's queries this one is. The last pass may repeat the last query.
DEVICE int query_index(int pass, int query) {
  return min((int)((u32)pass % PASSES) * QUERIES + query, SHARE * COUNT - 1);
}
DEVICE bool is_wanted(int pass, int query) {
  return query < QUERIES && pass % PASSES * QUERIES + query < SHARE * COUNT;
}
DEVICE char* query_vector(const Tokens& tokens, int pass, int head, int query) {
  const u32 index = query_index(pass, query);
  return vector_of(tokens, request_of(pass) * COUNT + index / SHARE, head * SHARE + index % SHARE);
}
// Whether this quad's vector r is one of the pass's queries, where the warp's begin with number `first`.
DEVICE bool is_query(int r, int first = 0) { return 8 * r < QUERIES && first + lane_index() / 4 + 8 * r < QUERIES; }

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

// The new tokens are packed in runs of sixteen, numbered by their first token, their head and their side.
DEVICE int run_count(const Decode& args) { return ceil_div(args.batch * COUNT, 16) * args.layer.heads * 2; }
// This quad's two tokens of a run.
struct NewTokens {
  int index[2], row[2], position[2];
  bool used[2];

  DEVICE NewTokens(const Decode& args, int first) {
    UNROLLED(r, 2) {
      index[r] = first + lane_index() / 4 + 8 * r;
      used[r] = index[r] < args.batch * COUNT;
      const int request = min(index[r] / COUNT, args.batch - 1);
      row[r] = load(args.rows + request);
      position[r] = start_of(args, request) + index[r] % COUNT;
    }
  }
};

// ---- The line

// The time for a page, in the line's units. Where heads differ, it is an overhead and the bits of the widths.
// A latent has no other head to differ from.
constexpr bool UNEVEN = MIXED && !LATENT;
constexpr int BIT_COST = KEY_PARTS + VALUE_PARTS;  // of one more in both sides
constexpr int OVERHEAD_COST = PAGE_OVERHEAD * BIT_COST / 2;
constexpr int USUAL_PAGE = UNEVEN ? OVERHEAD_COST + 2 * BIT_COST : 1;
constexpr int SLOWEST_PAGE = UNEVEN ? OVERHEAD_COST + 4 * BIT_COST : 1;
constexpr int START_COST = START_PAGES * USUAL_PAGE;  // the time to begin and end a segment

// One page of each of the first `heads` heads.
DEVICE int pages_cost(const Decode& args, int heads) {
  return UNEVEN ? heads * OVERHEAD_COST + bits_before(args.layer, heads, KEYS) : heads;
}
DEVICE int page_cost(const Decode& args, int head) { return pages_cost(args, head + 1) - pages_cost(args, head); }
// A pass's first `heads` segments.
DEVICE int segments_cost(const Decode& args, int pages, int heads) {
  return pages ? heads * START_COST + pages * pages_cost(args, heads) : 0;
}

struct Line {
  int length;
  int before;   // the length of its part before one pass
  int share;    // of each team; no less than a page, so that no team within a segment goes without one
  int teams;    // that share it
  int packers;  // in wide.cu, the teams after those; any others take the windows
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
  line.teams = args.blocks * TEAMS;
#if WIDE  // Each kind of work gets as many teams as let it end with the others.
  const int runs = run_count(args), tiles = pass_count(args) * args.layer.heads * args.window_tiles * BANDS;
  const int windows = tiles * TILE_PAGES, both = (u32)line.length / USUAL_PAGE + windows;
  const int each = (u32)(both + runs * RUN_PAGES) / (u32)(line.teams * RUN_PAGES);
  line.packers = min(ceil_div(runs, max(each, 1)), line.teams / 2);
  line.teams -= line.packers;
  line.teams -= min(min(tiles, line.teams - 1), ceil_div(windows, ceil_div(both, line.teams)));
#endif
  line.share = max(SLOWEST_PAGE, ceil_div(line.length, line.teams));
  return line;
}

// Pages `first` to `last` (exclusive) of one segment, whose history stops before position `end`.
struct Piece {
  int pass, head, row, end, first, last;
};

// The sum of `x` over this lane and those before it.
DEVICE int running_sum(int x) {
  UNROLLED(i, 5) {
    const int below = shuffle(x, (lane_index() - (1 << i)) & 31);
    if (lane_index() >= 1 << i) x += below;
  }
  return x;
}

// Walk along a team's share of the line. `attend` gets each piece of a segment in it, and whether more may follow.
template <class Attend>
DEVICE void walk_line(const Decode& args, const Line& line, int team, Attend attend) {
  const int lane = lane_index();
  const int end = min(line.length, (team + 1) * line.share);

  // Each lane looks at one of 32 passes, from `passes` on, whose part of the line starts at `base`.
  int passes = 0, base = 0;
  for (int at = team * line.share; at < end;) {
    const int request = min(request_of(passes + lane), args.batch - 1);
    const int row = load(args.rows + request);
    const int stop = packed_end(args, request);
    const int own_pages = passes + lane < pass_count(args) ? page_count(args, stop) : 0;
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
    auto page_from = [&](int point) {
      return (int)((u32)args.layer.sink / PAGE) + ceil_div(max(point - start, 0), cost);
    };
    const int first = page_from(at);
    at = min(end, start + pages * cost);
    const int last = page_from(at);
    if (first >= last) continue;
    attend(Piece{passes + owner, head, shuffle(row, owner), shuffle(stop, owner), first, last}, at < end);
  }
}

// ---- Records: the partial results

DEVICE int window_record(const Decode& args, int segment, int tile) { return segment * args.window_tiles + tile; }
// They follow those of the windows. Along the line, each new piece has a later segment, a later team or both, so the
// sum of the two numbers is its own.
DEVICE int history_record(const Decode& args, int segment, int team) {
  return window_record(args, pass_count(args) * args.layer.heads, 0) + segment + team;
}
// The teams in whose shares a segment's first and last pages begin. In wide.cu they say so, at the start of `rotated`:
// its `merge` has too many blocks for each to measure the line.
struct alignas(16) Owners {
  int first, last;
};
DEVICE Owners& owners_of(const Decode& args, int segment) { return ((Owners*)args.rotated)[segment]; }
// In wide.cu, each segment's history is merged into one more.
DEVICE int merged_record(const Decode& args, int segment) {
  return history_record(args, pass_count(args) * args.layer.heads, args.blocks * TEAMS) + segment;
}
DEVICE float* partial_of(const Decode& args, int record, int query) {
  return args.partials + ((i64)record * QUERIES + query) * VALUE_DIM;
}
