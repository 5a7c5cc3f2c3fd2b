// A team's share of the packed history: rotate the queries, scan the pages, merge the warps, rotate back.
#pragma once
#include "mixture.cuh"
#include "scan.cuh"

constexpr int TEAM_THREADS = WARPS * 32;
constexpr int PADDED_FLOATS = DIM + 4;  // so that neighbouring vectors begin in different banks

struct WarpResult {
  float sums[QUERIES][PADDED_FLOATS];
  float reference[QUERIES], total[QUERIES];
};
union alignas(128) WarpMemory {
  char ring[RING_BYTES];
  WarpResult result;
};
struct HistoryMemory {
  WarpMemory warps[WARPS];
  union {
    float queries[QUERIES][PADDED_FLOATS], merged[QUERIES][PADDED_FLOATS];
  };
  float unit[16], bias[16];
  i64 signals[WARPS][STAGES];
};

DEVICE int own_team() { return TEAMS == 1 ? 0 : warp_index() / WARPS; }  // within the block
DEVICE int team_index() { return blockIdx.x * TEAMS + own_team(); }
DEVICE int team_warp() { return warp_index() - own_team() * WARPS; }
DEVICE void team_barrier() { barrier<TEAM_THREADS>(2 + own_team()); }

// Each warp turns 16 channels of the queries at a time; `columns` are those of its first turn.
DEVICE void rotate_queries(const Decode& args, HistoryMemory& memory, const Vectors& x, Columns columns, int head) {
  const int warp = team_warp(), g = lane_index() / 4, t = lane_index() % 4;
  if (warp == WARPS - 1) {
    UNROLLED(r, TILES) {
      const float dot = dot_with_mean(x, r, args.layer.sides[KEYS], head);
      if (t == 0) memory.bias[g + 8 * r] = dot * args.scoring.scale;
    }
  }
  if (warp >= PAIRS) return;
  const Narrow input = narrow(x);
  if (warp == 0 && t == 0) {
    const float unit = args.layer.query.unit * MATRIX_GAIN * 0x1p24f * args.scoring.scale;
    UNROLLED(r, TILES) memory.unit[g + 8 * r] = fmaxf(input.unit[r] * unit, TINY);
  }
  for (int pair = warp; pair < PAIRS; pair += WARPS) {
    if (pair > warp) columns = load_columns(args.layer.query, head, pair);
    float y[2][4];
    multiply(y[0], y[1], input, columns);
    UNROLLED(r, TILES) {
      if (!is_query(r)) continue;
      float2* to = (float2*)&memory.queries[g + 8 * r][16 * pair + 2 * t];
      UNROLLED(half, 2) to[4 * half] = {y[half][2 * r] / MATRIX_GAIN, y[half][2 * r + 1] / MATRIX_GAIN};
    }
  }
}

template <class Keys>
DEVICE void read_queries(Keys, Queries& q, const HistoryMemory& memory) {
  const int g = lane_index() / 4, t = lane_index() % 4;
  UNROLLED(tile, TILES) {
    float sum[GROUPS] = {};  // of the rounded queries, so that the codes' offset cancels exactly
    UNROLLED(p, Keys::PRODUCTS) {
      float4 x = {};
      if (is_query(tile) && 16 * Keys::plane(p) + 4 * t < Keys::BYTES)
        x = *(const float4*)&memory.queries[g + 8 * tile][Keys::channel(p) + 4 * t];
      const float shrink = Keys::shrink(p);
      u32(&b)[2] = q.b[tile][p];
      b[0] = pack<false>(x.x * shrink, x.z * shrink);  // as the codes come: bytes 0 and 2, then 1 and 3
      b[1] = pack<false>(x.y * shrink, x.w * shrink);
      const float2 even = unpack<false>(b[0]), odd = unpack<false>(b[1]);
      sum[Keys::group(p)] += (even.x + even.y + odd.x + odd.y) * (0x1p-24f / shrink);
    }
    UNROLLED(group, GROUPS) {
      const float whole = quad_sum(sum[group]);
      UNROLLED(c, 2) q.sum[tile][group][c] = shuffle(whole, 4 * (2 * t + c));
    }
    UNROLLED(c, 2) {
      q.unit[tile][c] = memory.unit[8 * tile + 2 * t + c];
      q.bias[tile][c] = memory.bias[8 * tile + 2 * t + c];
    }
  }
}

// The sum over the eight lanes that hold the same queries.
DEVICE float sum_over_tokens(float x) {
  UNROLLED(i, 3) x += shuffle_xor(x, 4 << i);
  return x;
}

template <class Values>
DEVICE void keep_result(Values, WarpResult& result, Softmax& state) {
  const int g = lane_index() / 4, t = lane_index() % 4;
  EACH_QUERY(tile, c) {
    const float total = sum_over_tokens(state.total[tile][c]);
    float shift[GROUPS];
    UNROLLED(group, GROUPS) {
      shift[group] = state.shift[tile][group][c] + (CENTRED ? sum_over_tokens(state.shift[tile][group][2 + c]) : 0);
    }
    const int query = 8 * tile + 2 * t + c;
    if (query >= QUERIES) continue;
    if (g == 0) {
      result.reference[query] = state.reference[tile][c];
      result.total[query] = total;
    }
    UNROLLED(p, Values::PRODUCTS) {
      if (16 * Values::plane(p) + 2 * g >= Values::BYTES) continue;
      // Codes counted 2^-133 times their value. That is no float, so it is undone in two steps.
      auto sum = [&](int i) {
        return fmaf(state.sums[tile][p][i] * 0x1p64f, 0x1p69f * Values::shrink(p), shift[Values::group(p)]);
      };
      *(float2*)&result.sums[query][Values::channel(p) + 2 * g] = {sum(c), sum(c + 2)};
    }
  }
}

DEVICE void merge_warps(const Decode& args, HistoryMemory& memory, int record) {
  for (int item = threadIdx.x % TEAM_THREADS; item < QUERIES * DIM / 4; item += TEAM_THREADS) {
    const int query = item / (DIM / 4), channel = item % (DIM / 4) * 4;
    Mixture all;
    UNROLLED(warp, WARPS) all.most = fmaxf(all.most, memory.warps[warp].result.reference[query]);
    UNROLLED(warp, WARPS) {
      const WarpResult& result = memory.warps[warp].result;
      all.add(*(const float4*)&result.sums[query][channel], result.reference[query], result.total[query]);
    }
    *(float4*)&memory.merged[query][channel] = all.mean();
    const float bias = SOFTCAP ? 0 : memory.bias[query];  // under a cap it is in the scores already
    if (channel == 0) args.weights[record * QUERIES + query] = all.most + log2f(all.total) + bias;
  }
}

// Like `rotate_queries`, 16 channels a warp at a time.
DEVICE void restore_values(const Decode& args, const HistoryMemory& memory, Columns columns, int head, int record) {
  const int warp = team_warp(), g = lane_index() / 4, t = lane_index() % 4;
  const Side& side = args.layer.sides[VALUES];
  if (warp >= PAIRS) return;
  auto read_block = [&](float (&to)[4], int block) {
    UNROLLED(r, 2)
      set_pair(to, r, is_query(r) ? *(const float2*)&memory.merged[g + 8 * r][8 * block + 2 * t] : float2{0, 0});
  };
  Narrow input = {};
  if (side.backward.fragments) {
    Vectors x;
    UNROLLED(n, BLOCKS) read_block(x[n], n);
    input = narrow(x);
  }
  for (int pair = warp; pair < PAIRS; pair += WARPS) {
    const float2 mean[2] = {mean_at(side, head, 2 * pair), mean_at(side, head, 2 * pair + 1)};
    float y[2][4];
    if (side.backward.fragments) {
      if (pair > warp) columns = load_columns(side.backward, head, pair);
      multiply(y[0], y[1], input, columns);
      UNROLLED(i, 8) y[i / 4][i % 4] *= input.unit[i % 4 / 2] * side.backward.unit;
    } else {
      UNROLLED(half, 2) read_block(y[half], 2 * pair + half);
    }
    UNROLLED(r, TILES) {
      if (!is_query(r)) continue;
      float2* to = (float2*)(partial_of(args, record, g + 8 * r) + 16 * pair + 2 * t);
      UNROLLED(half, 2) to[4 * half] = {y[half][2 * r] + mean[half].x, y[half][2 * r + 1] + mean[half].y};
    }
  }
}

// Pages `first` to `last` (exclusive) of one segment, whose history stops before position `end`.
struct Piece {
  int pass, head, row, end, first, last;
};

// The pages are dealt to the warps in turn.
DEVICE void attend_piece(const Decode& args, HistoryMemory& memory, Ring& ring, const Piece& piece) {
  const int warp = team_warp(), lane = lane_index(), head = piece.head;
  const Layer& layer = args.layer;
  const Stage shape = {widths_of(layer, head)};
  const int stages = shape.count();
  const int turns = ceil_div(piece.last - piece.first - warp, WARPS);
  auto position = [&](int turn) { return (piece.first + warp + turn * WARPS) * PAGE; };
  auto look_up = [&](int turn) {
    return turn + lane < turns ? slot_of(args.table, piece.row, position(turn + lane)) : 0;
  };
  int slots = look_up(0);  // of 32 turns, one a lane
  auto fetch = [&](int turn, int stage) {
    ring.fetch(shape, stage, page_of(layer, shuffle(slots, turn % 32), head), turn < turns);
    if (turn % 32 == 31) slots = look_up(turn + 1);
  };

  // All that the start needs is asked for at once, before the pages crowd the memory system.
  const Matrix& backward = layer.sides[VALUES].backward;
  Columns columns = {};
  if (warp < PAIRS) columns = load_columns(layer.query, head, warp);
  Vectors x;
  UNROLLED(r, 2) load_vector(x, r, query_vector(args.queries, piece.pass, head, lane / 4 + 8 * r), is_query(r));
  if (warp == WARPS - 1)
    UNROLLED(side, 2) prefetch_mean(layer.sides[side], head);
  UNROLLED(stage, STAGES) {
    if (stage < stages) fetch(stage, stage);
  }
  if (warp == 0) prefetch_matrix(backward, head);
  rotate_queries(args, memory, x, columns, head);
  team_barrier();
  Queries q = {};
  with_planes<KEY_BITS>(shape.widths.key, [&](auto keys) { read_queries(keys, q, memory); });

  Softmax state = {};
  EACH_QUERY(tile, c) state.reference[tile][c] = NOTHING;
  for (int turn = 0, stage = 0; turn < turns; turn++) {
    const char* page = ring.await(shape, stage);
    scan_page(state, args.scoring, shape, page, q, layer.sink - position(turn), piece.end - position(turn));
    sync_warp();
    fetch(turn + stages, stage);
    stage = stage + 1 < stages ? stage + 1 : 0;
  }

  const int record = history_record(args, piece.pass * layer.heads + head, team_index());
  columns = {};
  if (warp < PAIRS && backward.fragments) columns = load_columns(backward, head, warp);
  with_planes<VALUE_BITS>(shape.widths.value,
                          [&](auto values) { keep_result(values, memory.warps[warp].result, state); });
  team_barrier();
  merge_warps(args, memory, record);
  team_barrier();
  restore_values(args, memory, columns, head, record);
}

// The sum of `x` over this lane and those before it.
DEVICE int running_sum(int x) {
  UNROLLED(i, 5) {
    const int below = shuffle(x, (lane_index() - (1 << i)) & 31);
    if (lane_index() >= 1 << i) x += below;
  }
  return x;
}

// Walk along this team's share of the line, and attend over each piece of a segment in it.
DEVICE void attend_history(const Decode& args, HistoryMemory& memory) {
  const int warp = team_warp(), lane = lane_index();
  Ring ring(memory.warps[warp].ring, memory.signals[warp]);
  const Line line = measure_line(args, 0);
  const int end = min(line.length, (team_index() + 1) * line.share);

  // Each lane looks at one of 32 passes, from `passes` on, whose part of the line starts at `base`.
  int passes = 0, base = 0;
  for (int at = team_index() * line.share; at < end;) {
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
    int head = MIXED ? 0 : (u32)(at - before) / (u32)segments_cost(args, pages, 1);
    while (MIXED && before + segments_cost(args, pages, head + 1) <= at) head++;

    const int cost = page_cost(args, head);
    const int start = before + segments_cost(args, pages, head) + START_COST;
    auto page_from = [&](int point) {
      return (int)((u32)args.layer.sink / PAGE) + ceil_div(max(point - start, 0), cost);
    };
    const int first = page_from(at);
    at = min(end, start + pages * cost);
    const int last = page_from(at);
    if (first >= last) continue;
    attend_piece(args, memory, ring, {passes + owner, head, shuffle(row, owner), shuffle(stop, owner), first, last});
    if (at < end) {
      team_barrier();
      ring.reclaim();
    }
  }
}
