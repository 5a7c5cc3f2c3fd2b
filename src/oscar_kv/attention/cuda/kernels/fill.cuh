// The warps that fill prefill's tiles: two for the keys, and two for the values.
#pragma once
#include "tiles.cuh"

constexpr int FILLERS = PAGE;  // threads of one side

DEVICE int filler_index() { return threadIdx.x % FILLERS; }

// A constant as a pair. It must be a normal number of that type exactly.
template <bool BRAIN>
DEVICE u32 twice(float x) {
  const u32 bits = __float_as_uint(x);
  return (BRAIN ? bits >> 16 : bits >> 16 & 0x8000 | ((bits & 0x7fffffff) - (112 << 23)) >> 13) * 0x10001u;
}

// One token's codes and scales in a thread's registers. Keys become fp16 for its precision, values bf16 for its range.
template <int BITS, bool BRAIN>
struct Packed {
  static constexpr int BYTES = DIM * BITS / 8;
  static constexpr int WORDS = BYTES / 4;
  u32 words[WORDS];
  u32 scales[SCALES];

  DEVICE void read(const char* codes, const char* own_scales) {
    if constexpr (BYTES % 16 == 0) {
      UNROLLED(i, WORDS / 4) *(uint4*)&words[4 * i] = load((const uint4*)codes + i);
    } else {
      UNROLLED(i, WORDS) words[i] = load((const u32*)codes + i);
    }
    UNROLLED(i, SCALES) scales[i] = load((const u16*)own_scales + i);
  }

  // What each group's codes stand for. Up to four values are a table: their low bytes, and their high ones.
  static constexpr bool TABLED = BITS <= 2 && LOOKUP;
  static constexpr float MIDDLE = ((1 << BITS) - 1) / 2.f;
  u32 meaning[GROUPS][2];
  // A token that is not `wanted` becomes zeros. Its slot may hold anything, NaN included.
  DEVICE void prepare(float shrink, bool wanted) {
    if (!wanted) UNROLLED(i, SCALES) scales[i] = 0;
    UNROLLED(group, GROUPS) {
      const float scale = unpack<true>(scales[group * (1 + CENTRED)]).x * shrink;
      const float centre = CENTRED ? unpack<true>(scales[2 * group + 1]).x * shrink : -0.f;
      auto value = [&](int code) { return fmaf(code - MIDDLE, scale, centre); };
      const u32 low = pack<BRAIN>(value(0), value(1)), high = pack<BRAIN>(value(2), value(3));
      meaning[group][0] = TABLED ? permute(low, high, 0x6420) : pack<BRAIN>(scale, scale);
      meaning[group][1] = TABLED ? permute(low, high, 0x7531) : pack<BRAIN>(centre, centre);
    }
  }

  // Channels `first` and `first + 1`. Each code of two bytes, masked out of its nibble, picks a byte of the table.
  DEVICE u32 look_up(int first) const {
    const int byte = first % BYTES, bit = first / BYTES * BITS, group = first / GROUP_SIZE;
    const u32 picks = (words[byte / 4] >> bit % 4 & ((1u << BITS) - 1) * 0x11111111u) >> byte % 4 * 8;
    const u32 low = permute(meaning[group][0], 0, picks), high = permute(meaning[group][1], 0, picks);
    return permute(low, high, bit < 4 ? 0x6240 : 0x7351);
  }

  // Channels `first` and `first + 1`. A code is set into the mantissa of BASE, whose lowest bit counts a half. One
  // exact fma takes that to the code's level, and another applies the scale.
  DEVICE u32 pair(int first) const {
    if (TABLED) return look_up(first);
    constexpr float BASE = BRAIN ? 64 : 512;
    const int byte = first % BYTES, bit = first / BYTES * BITS, group = first / GROUP_SIZE;
    const u32 word = bit < 4 ? words[byte / 4] << 1 : words[byte / 4] >> 3;  // the code's nibble at bits 1 to 4
    const u32 spread = permute(word, 0, byte % 4 ? 0x4342 : 0x4140);
    const u32 raised = mask_and_set(spread, ((1u << BITS) - 1) * 0x20002u << bit % 4, twice<BRAIN>(BASE));
    const float shrink = 1.f / (1 << bit % 4);
    const u32 level = fma_pairs<BRAIN>(raised, twice<BRAIN>(shrink), twice<BRAIN>(-BASE * shrink - MIDDLE));
    return fma_pairs<BRAIN>(level, meaning[group][0], CENTRED ? meaning[group][1] : 0x80008000);
  }
  DEVICE uint4 chunk(int n) const { return {pair(8 * n), pair(8 * n + 2), pair(8 * n + 4), pair(8 * n + 6)}; }
};

// The history, in the stored basis. A thread has the same slot of every page, and loads one while it unpacks another.
template <int BITS, int SIDE>
DEVICE void fill_packed(const Prefill& args, PrefillMemory& memory, Cursor& at, const Job& job, int head) {
  constexpr int PAGES = TILE / PAGE;
  const Layer& layer = args.layer;
  const int own = filler_index();
  const int first = first_packed(args, job);
  const float shrink = SIDE == KEYS ? 1 / load(layer.key_units + head) : 1;
  const char* codes = codes_in(page_of(layer, 0, head), widths_of(layer, head), own, SIDE);
  const char* scales = (const char*)scales_in(page_of(layer, 0, head), widths_of(layer, head), own, SIDE);
  Signals& signals = memory.signals[SIDE];

  u32 pages;  // of 32 turns, one a lane
  Packed<BITS, SIDE == VALUES> next;
  auto fetch = [&](int turn) {
    if (turn % 32 == 0)
      pages = (u32)slot_of(args.table, job.row, min(first + (turn + lane_index()) * PAGE, job.packed_end - 1)) / PAGE;
    const i64 offset = shuffle(pages, turn % 32) * layer.page_stride;
    next.read(codes + offset, scales + offset);
    if (AHEAD) {
      const i64 later = shuffle(pages, min(turn % 32 + AHEAD, 31)) * layer.page_stride;
      prefetch_line(codes + later);
      prefetch_line(scales + later);
    }
  };
  fetch(0);
#pragma unroll 1
  for (u32 turn = 0; turn < job.packed_tiles * PAGES; turn++) {
    auto token = next;
    fetch(turn + 1);
    const int position = first + turn * PAGE + own;
    token.prepare(shrink, position >= job.packed_begin && position < job.packed_end);
    if (turn % PAGES == 0) await_signal(signals.free + at.stage, at.parity ^ 1);
    UNROLLED(n, BLOCKS) *(uint4*)memory.tiles[SIDE][at.stage].chunk(turn % PAGES * PAGE + own, n) = token.chunk(n);
    if (turn % PAGES < PAGES - 1) continue;
    if (!READER_FENCE) fence_async();
    arrive(signals.full + at.stage);
    at.advance();
  }
}

// Vectors `begin` to `end` of a run of tiles, which lie `stride` apart.
struct Run {
  int begin, end;
  const char* vectors;
  i64 stride;
};

// Copy what a run has of the tile that starts with vector `first`. Eight threads take a line.
DEVICE void copy_run(Tile<TILE>& tile, int first, const Run& run) {
  constexpr int AT_ONCE = FILLERS / 8;  // lines
  const int chunk = filler_index() % 8, end = min(run.end - first, TILE);
  int line = max(run.begin - first, 0) + filler_index() / 8;
  const char* from = run.vectors + (first + line - run.begin) * run.stride + 16 * chunk;
  char* to = tile.chunk(line, chunk);
#pragma unroll 4
  for (; line < end; line += AT_ONCE) {
    UNROLLED(panel, PANELS) {
      if (DIM % 64 == 0 || 8 * panel + chunk < BLOCKS) copy_16(to + panel * tile.PANEL_BYTES, from + panel * 128);
    }
    from += AT_ONCE * run.stride;
    to += AT_ONCE * 128;
  }
}

// Tiles of vectors as they are. The lines past the last run repeat its last vector, and get no weight.
template <int RUNS>
DEVICE void fill_copies(PrefillMemory& memory, Cursor& at, int side, int tiles, const Run (&runs)[RUNS]) {
  const Run& last = runs[RUNS - 1];
  const Run padding = {last.end, tiles * TILE, last.vectors + (last.end - 1 - last.begin) * last.stride, 0};
  Signals& signals = memory.signals[side];
#pragma unroll 1
  for (int first = 0; first < tiles * TILE; first += TILE) {
    Tile<TILE>& tile = memory.tiles[side][at.stage];
    await_signal(signals.free + at.stage, at.parity ^ 1);
    UNROLLED(i, RUNS + 1) {
      const Run& run = i < RUNS ? runs[i % RUNS] : padding;
      if (run.end > first && run.begin < first + TILE) copy_run(tile, first, run);
    }
    arrive_after_copies(signals.full + at.stage);
    at.advance();
  }
}

DEVICE void fill_matrix(const Prefill& args, PrefillMemory& memory, Cursor& at, int head, int side) {
  const char* lines = args.layer.sides[side].backward_lines;
  if (lines) fill_copies(memory, at, side, MATRIX_TILES, {Run{0, DIM, lines + head * DIM * VECTOR_BYTES, VECTOR_BYTES}});
}

// The sink, the ring up to its last place, the ring from its first, and the span.
DEVICE void fill_exact(const Prefill& args, PrefillMemory& memory, Cursor& at, const Job& job, int head, int side) {
  const Layer& layer = args.layer;
  const int prefix = exact_prefix(job), oldest = place_of(layer, job.packed_end);
  const int wrap = min(prefix, job.packed_begin + layer.sink + layer.ring - oldest);
  const char* kept = exact_of(layer, job.row, side, head, 0);
  const Tokens& input = args.inputs[side];
  const Run runs[] = {{0, job.packed_begin, kept, VECTOR_BYTES},
                      {job.packed_begin, wrap, kept + oldest * VECTOR_BYTES, VECTOR_BYTES},
                      {wrap, prefix, kept + layer.sink * VECTOR_BYTES, VECTOR_BYTES},
                      {prefix, prefix + job.count, vector_of(input, job.offset, head), input.token_stride}};
  fill_copies(memory, at, side, job.exact_tiles, runs);
}

DEVICE void fill_tiles(const Prefill& args, PrefillMemory& memory) {
  const int side = warp_index() / 2 % 2;
  Cursor at;
  for (int turn = 0; is_work(args, work_of(args, turn)); turn++) {
    const Job job = job_of(args, work_of(args, turn) / args.layer.heads);
    const int head = work_of(args, turn) % args.layer.heads;
    if (job.packed_tiles) {
      const Widths widths = widths_of(args.layer, head);
      auto keys = [&](auto width) { fill_packed<decltype(width)::BITS, KEYS>(args, memory, at, job, head); };
      auto values = [&](auto width) { fill_packed<decltype(width)::BITS, VALUES>(args, memory, at, job, head); };
      if (side == KEYS) {
        fill_matrix(args, memory, at, head, KEYS);
        with_width<KEY_BITS>(widths.key, keys);
      } else {
        with_width<VALUE_BITS>(widths.value, values);
        fill_matrix(args, memory, at, head, VALUES);
      }
    }
    fill_exact(args, memory, at, job, head, side);
  }
  commit_copies();
  await_copies<0>();
}
