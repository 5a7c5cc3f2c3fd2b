// A block's share of the packed history: rotate the queries, scan the pages, merge the warps, rotate back.
#pragma once
#include "scan.cuh"

constexpr int HISTORY_THREADS = WARPS * 32, ROW_FLOATS = DIM + 4;

struct WarpResult {
  float sums[QUERIES][ROW_FLOATS];
  float reference[QUERIES], total[QUERIES];
};
union alignas(128) WarpMemory {
  char ring[RING_BYTES];
  WarpResult result;
};
struct HistoryMemory {
  WarpMemory warps[WARPS];
  union {
    float queries[QUERIES][ROW_FLOATS], merged[QUERIES][ROW_FLOATS];
  };
  float unit[16], bias[16];
  i64 signals[WARPS][STAGES];
};

DEVICE void history_barrier() { barrier<1, HISTORY_THREADS>(); }
DEVICE bool is_query(int r) { return 8 * r < QUERIES && lane_index() / 4 + 8 * r < QUERIES; }

// Each warp turns 16 channels of the queries at a time; `columns` are those of its first turn.
DEVICE void rotate_queries(const Step& a, HistoryMemory& memory, const Rows& x, Columns columns, int head) {
  const int warp = warp_index(), g = lane_index() / 4, t = lane_index() % 4;
  if (warp == WARPS - 1) UNROLLED(r, TILES) {  // the keys' mean adds the same to every score of a head
    const float dot = dot_with_mean(x, r, a.layer.sides[0], head);
    if (t == 0) memory.bias[g + 8 * r] = dot * a.scale;
  }
  if (warp >= PAIRS) return;
  const Narrow input = narrow(x);
  if (warp == 0 && t == 0) UNROLLED(r, TILES)
    memory.unit[g + 8 * r] = fmaxf(input.unit[r] * (a.layer.query.unit * MATRIX_GAIN * 16777216.f * a.scale), TINY);
  for (int pair = warp; pair < PAIRS; pair += WARPS) {
    if (pair > warp) columns = load_columns(a.layer.query, head, pair);
    float y[2][4];
    multiply(y[0], y[1], input, columns);
    UNROLLED(half, 2) UNROLLED(r, 2) if (is_query(r))
      *(float2*)&memory.queries[g + 8 * r][16 * pair + 8 * half + 2 * t] = {y[half][2 * r] / MATRIX_GAIN, y[half][2 * r + 1] / MATRIX_GAIN};
  }
}

template <class Keys> DEVICE void read_queries(Queries& q, const HistoryMemory& memory) {
  const int g = lane_index() / 4, t = lane_index() % 4;
  UNROLLED(tile, TILES) {
    float sum[GROUPS] = {};  // of the rounded queries, so that the codes' offset cancels exactly
    UNROLLED(plane, Keys::COUNT) UNROLLED(field, Keys::FIELDS) {
      float4 x = {};
      if (is_query(tile) && 16 * plane + 4 * t < Keys::BYTES)
        x = *(const float4*)&memory.queries[g + 8 * tile][Keys::channel(plane, field) + 4 * t];
      const float shrink = Keys::shrink(field);
      u32 (&b)[2] = q.b[tile][Keys::product(plane, field)];
      b[0] = pack<false>(x.x * shrink, x.z * shrink), b[1] = pack<false>(x.y * shrink, x.w * shrink);
      const float2 even = unpack<false>(b[0]), odd = unpack<false>(b[1]);
      sum[Keys::group(plane, field)] += (even.x + even.y + odd.x + odd.y) * (1 / shrink / 16777216.f);
    }
    UNROLLED(group, GROUPS) {
      const float whole = quad_sum(sum[group]);
      UNROLLED(c, 2) q.sum[tile][group][c] = shuffle(whole, 4 * (2 * t + c));
    }
    UNROLLED(c, 2) q.unit[tile][c] = memory.unit[8 * tile + 2 * t + c], q.bias[tile][c] = memory.bias[8 * tile + 2 * t + c];
  }
}

template <class Values> DEVICE void keep_result(WarpResult& result, Softmax& state) {
  const int g = lane_index() / 4, t = lane_index() % 4;
  UNROLLED(tile, TILES) UNROLLED(c, 2) {
    UNROLLED(i, 3) {
      state.total[tile][c] += shuffle_xor(state.total[tile][c], 4 << i);
      if (CENTRED) UNROLLED(group, GROUPS) state.shift[tile][group][2 + c] += shuffle_xor(state.shift[tile][group][2 + c], 4 << i);
    }
    const int query = 8 * tile + 2 * t + c;
    if (query >= QUERIES) continue;
    if (g == 0) result.reference[query] = state.reference[tile][c], result.total[query] = state.total[tile][c];
    UNROLLED(plane, Values::COUNT) UNROLLED(field, Values::FIELDS) if (16 * plane + 2 * g < Values::BYTES) {
      const float (&sums)[4] = state.sums[tile][Values::product(plane, field)];
      const float (&shifts)[4] = state.shift[tile][Values::group(plane, field)];
      const float shift = shifts[c] + shifts[2 + c], rest = 0x1p69f * Values::shrink(field);
      *(float2*)&result.sums[query][Values::channel(plane, field) + 2 * g] = {
          fmaf(sums[c] * 0x1p64f, rest, shift), fmaf(sums[c + 2] * 0x1p64f, rest, shift)};  // 2^133 is no float
    }
  }
}

DEVICE void merge_warps(const Step& a, HistoryMemory& memory, int record) {
  for (int item = threadIdx.x; item < QUERIES * DIM / 4; item += HISTORY_THREADS) {
    const int query = item / (DIM / 4), channel = item % (DIM / 4) * 4;
    float most = NOTHING, total = 0;
    float4 sum = {};
    UNROLLED(warp, WARPS) most = fmaxf(most, memory.warps[warp].result.reference[query]);
    UNROLLED(warp, WARPS) {
      const WarpResult& result = memory.warps[warp].result;
      const float weight = exp2_fast(result.reference[query] - most);
      const float4 part = *(const float4*)&result.sums[query][channel];
      total += weight * result.total[query];
      sum = {sum.x + weight * part.x, sum.y + weight * part.y, sum.z + weight * part.z, sum.w + weight * part.w};
    }
    const float share = reciprocal(total);
    *(float4*)&memory.merged[query][channel] = {sum.x * share, sum.y * share, sum.z * share, sum.w * share};
    if (channel == 0) a.weights[record * QUERIES + query] = most + log2f(total) + (SOFTCAP ? 0 : memory.bias[query]);
  }
}

DEVICE void restore_values(const Step& a, const HistoryMemory& memory, Columns columns, int head, int record) {
  const int warp = warp_index(), g = lane_index() / 4, t = lane_index() % 4;
  const Side& side = a.layer.sides[1];
  if (warp >= PAIRS) return;
  auto merged = [&](int block, int r) { return is_query(r) ? *(const float2*)&memory.merged[g + 8 * r][8 * block + 2 * t] : float2{0, 0}; };
  Narrow input = {};
  if (side.backward.fragments) {
    Rows x;
    UNROLLED(n, BLOCKS) UNROLLED(r, 2) x[n][2 * r] = merged(n, r).x, x[n][2 * r + 1] = merged(n, r).y;
    input = narrow(x);
  }
  for (int pair = warp; pair < PAIRS; pair += WARPS) {
    const float2 mean[2] = {mean_at(side, head, 2 * pair), mean_at(side, head, 2 * pair + 1)};
    float y[2][4];
    if (side.backward.fragments) {
      if (pair > warp) columns = load_columns(side.backward, head, pair);
      multiply(y[0], y[1], input, columns);
      UNROLLED(half, 2) UNROLLED(i, 4) y[half][i] *= input.unit[i / 2] * side.backward.unit;
    } else {
      UNROLLED(half, 2) UNROLLED(r, 2) y[half][2 * r] = merged(2 * pair + half, r).x, y[half][2 * r + 1] = merged(2 * pair + half, r).y;
    }
    UNROLLED(half, 2) UNROLLED(r, 2) if (is_query(r))
      *(float2*)(a.partials + ((i64)record * QUERIES + g + 8 * r) * DIM + 16 * pair + 8 * half + 2 * t) = {
          y[half][2 * r] + mean[half].x, y[half][2 * r + 1] + mean[half].y};
  }
}

// Pages `first` to `last` (exclusive) of one segment, whose history stops before position `end`.
struct Pages {
  int request, head, row, end, first, last;
};

// The pages are dealt to the warps in turn.
DEVICE void attend_pages(const Step& a, HistoryMemory& memory, Ring& ring, const Pages& pages) {
  const int warp = warp_index(), request = pages.request, head = pages.head, row = pages.row, end = pages.end, first = pages.first;
  const int turns = (u32)(pages.last - first - warp + WARPS - 1) / WARPS;
  const Stage shape = {widths_of(a.layer, head)};
  const int stages = shape.count();
  auto position = [&](int turn) { return (first + warp + turn * WARPS) * PAGE; };
  auto look_up = [&](int turn) { return turn + lane_index() < turns ? slot_of(a.table, row, position(turn + lane_index())) : 0; };
  int slots = look_up(0);  // of 32 turns, one a lane
  auto fetch = [&](int turn, int stage) {
    ring.fetch(shape, stage, page_of(a.layer, shuffle(slots, turn % 32), head), turn < turns);
    if (turn % 32 == 31) slots = look_up(turn + 1);
  };

  // All that the start needs is asked for at once, before the pages crowd the memory system.
  const Side* sides = a.layer.sides;
  Rows x;
  Columns columns = {};
  if (warp < PAIRS) columns = load_columns(a.layer.query, head, warp);
  UNROLLED(r, 2) load_row(x, r, row_of(a.queries, request, head * QUERIES + lane_index() / 4 + 8 * r), is_query(r));
  if (warp == WARPS - 1) UNROLLED(side, 2) if (sides[side].mean) prefetch(sides[side].mean + head * DIM, DIM * 4);
  UNROLLED(stage, STAGES) if (stage < stages) fetch(stage, stage);
  if (warp == 0 && sides[1].backward.fragments) prefetch(columns_at(sides[1].backward.fragments, head, 0) - lane_index(), DIM * DIM * 2);
  rotate_queries(a, memory, x, columns, head);
  history_barrier();
  Queries q = {};
  with_width<KEY_BITS>(shape.widths.key, [&](auto width) { read_queries<Planes<decltype(width)::BITS>>(q, memory); });

  Softmax state = {};
  UNROLLED(tile, TILES) UNROLLED(c, 2) state.reference[tile][c] = NOTHING;
  for (int turn = 0, stage = 0; turn < turns; turn++, stage = stage + 1 < stages ? stage + 1 : 0) {
    scan_page(state, a, shape, ring.await(shape, stage), q, a.layer.sink - position(turn), end - position(turn));
    sync_warp();
    fetch(turn + stages, stage);
  }

  const int record = history_record(a, request * a.layer.heads + head, blockIdx.x);
  const Matrix& backward = a.layer.sides[1].backward;
  columns = {};
  if (warp < PAIRS && backward.fragments) columns = load_columns(backward, head, warp);
  with_width<VALUE_BITS>(shape.widths.value, [&](auto width) { keep_result<Planes<decltype(width)::BITS>>(memory.warps[warp].result, state); });
  history_barrier();
  merge_warps(a, memory, record);
  history_barrier();
  restore_values(a, memory, columns, head, record);
}

DEVICE void attend_history(const Step& a, HistoryMemory& memory) {
  const int warp = warp_index(), lane = lane_index();
  Ring ring(memory.warps[warp].ring, memory.signals[warp]);
  const int line = measure_line(a, 0).length, share = line_share(a, line), end = min(line, ((int)blockIdx.x + 1) * share);

  // Each lane looks at one of 32 requests, from `requests` on, whose part of the line starts at `base`.
  for (int at = blockIdx.x * share, requests = 0, base = 0; at < end;) {
    const int request = min(requests + lane, a.batch - 1), row = load(a.rows + request), stop = packed_end(a, request);
    const int own_pages = requests + lane < a.batch ? page_count(a, stop) : 0, span = segments_cost(a, own_pages, a.layer.heads);
    int running = span;
    UNROLLED(i, 5) {
      const int below = shuffle(running, (lane - (1 << i)) & 31);
      if (lane >= 1 << i) running += below;
    }
    const int owner = __popc(ballot(base + running <= at));
    if (owner == 32) {
      base += warp_sum(span), requests += 32;
      continue;
    }
    const int pages = shuffle(own_pages, owner), before = base + shuffle(running - span, owner);
    int head = MIXED ? 0 : (u32)(at - before) / (u32)segments_cost(a, pages, 1);
    while (MIXED && before + segments_cost(a, pages, head + 1) <= at) head++;
    const int cost = page_cost(a, head), start = before + segments_cost(a, pages, head) + START_COST;
    auto page_from = [&](int place) { return (int)((u32)a.layer.sink / PAGE + (u32)(max(place - start, 0) + cost - 1) / (u32)cost); };
    const int first = page_from(at);
    at = min(end, start + pages * cost);
    const int last = page_from(at);
    if (first >= last) continue;
    attend_pages(a, memory, ring, {requests + owner, head, shuffle(row, owner), shuffle(stop, owner), first, last});
    if (at < end) history_barrier(), ring.reclaim();
  }
}
