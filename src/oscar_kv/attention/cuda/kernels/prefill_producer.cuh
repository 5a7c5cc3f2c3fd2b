// Prefill's producer warps, which fill the tiles in shared memory: two warps for keys and two for values. Wide tiles
// take so long that all four warps fill each, in the order in which they are consumed.
#pragma once
#include "prefill_tiles.cuh"

constexpr int PRODUCERS = WIDE ? 128 : PAGE;  // that fill one tile

DEVICE int producer_thread() { return thread_index() % PRODUCERS; }

// One token's codes and scales in a thread's registers, and their dequantization: to fp16 for precision on a side that
// is scored, else to bf16 for range. With PARTS > 1 it is one run of the token's bytes, treated as a shorter vector.
template <class S, int BITS, bool IS_BF16, int PARTS = 1>
struct Packed {
  static constexpr int BYTES = S::DIM * BITS / 8 / PARTS;
  static constexpr int GROUP_SIZE = PARTS > 1 && BYTES < S::GROUP_SIZE ? BYTES : S::GROUP_SIZE;
  static constexpr int GROUPS = S::DIM / PARTS / GROUP_SIZE, SCALES = GROUPS * (1 + CENTRED);
  static constexpr int WORDS = BYTES / 4;
  static constexpr float MIDDLE = ((1 << BITS) - 1) / 2.f;
  u32 words[WORDS];
  u32 scales[SCALES];
  // For each group. Up to 2 bits: the low bytes of the four dequantized values, then their high bytes. At 4 bits: the
  // scale and the centre, each as a pair.
  u32 lut[GROUPS][2];

  // Maps a channel of this part to the token's channel.
  static DEVICE int channel(int own, u32 part) {
    return PARTS == 1 ? own : (own / BYTES * PARTS + part) * BYTES + own % BYTES;
  }

  DEVICE void read(const char* codes, const char* own_scales, int part = 0) {
    codes += part * BYTES;
    if constexpr (BYTES % 16 == 0) {
      UNROLLED(i, WORDS / 4) *(uint4*)&words[4 * i] = load((const uint4*)codes + i);
    } else {
      UNROLLED(i, WORDS) words[i] = load((const u32*)codes + i);
    }
    UNROLLED(i, SCALES) {
      const int group = (u32)channel(i / (1 + CENTRED) * GROUP_SIZE, part) / S::GROUP_SIZE;
      scales[i] = load((const u16*)own_scales + group * (1 + CENTRED) + i % (1 + CENTRED));
    }
  }

  // Build `lut`. A token that is not `wanted` becomes zeros, as its slot may hold anything, NaN included.
  DEVICE void prepare(float shrink, bool wanted) {
    UNROLLED(group, GROUPS) {
      const float scale = wanted ? unpack<true>(scales[group * (1 + CENTRED)]).x * shrink : 0;
      const float centre = CENTRED && wanted ? unpack<true>(scales[2 * group + 1]).x * shrink : -0.f;
      auto value = [&](int code) { return fmaf(code - MIDDLE, scale, centre); };
      const u32 low = pack<IS_BF16>(value(0), value(1)), high = pack<IS_BF16>(value(2), value(3));
      lut[group][0] = BITS <= 2 ? permute(low, high, 0x6420) : pack<IS_BF16>(scale, scale);
      lut[group][1] = BITS <= 2 ? permute(low, high, 0x7531) : pack<IS_BF16>(centre, centre);
    }
  }

  // Dequantize channels `first` and `first + 1`, which are the same field of neighbouring bytes.
  DEVICE u32 pair(int first) const {
    const int byte = first % BYTES, bit = first / BYTES * BITS;
    const u32 word = words[byte / 4];
    const u32(&own)[2] = lut[first / GROUP_SIZE];
    if (BITS <= 2) {
      // Each code, alone in its nibble, is a prmt selector. One look-up serves both nibbles of both bytes.
      constexpr u32 MASK = ((1u << BITS) - 1) * 0x11111111u;
      const u32 picks = ((word >> (bit % 4)) & MASK) >> (byte % 4 * 8);
      return permute(permute(own[0], 0, picks), permute(own[1], 0, picks), bit < 4 ? 0x6240 : 0x7351);
    }
    // OR the code into the mantissa of 64 (bf16) or 512 (fp16), shifted by one bit, as the lowest bit is worth 0.5.
    constexpr u32 BASE = IS_BF16 ? 0x42804280 : 0x60006000, ONE = IS_BF16 ? 0x3f803f80 : 0x3c003c00;
    constexpr u32 MINUS_MIDDLE = BASE | 0x800f800f;  // minus the base and 7.5
    const u32 codes = permute(bit ? word >> 3 : word << 1, 0, byte % 4 ? 0x4342 : 0x4140);
    const u32 level = fma_pairs<IS_BF16>(mask_and_set(codes, 0x001e001e, BASE), ONE, MINUS_MIDDLE);
    return fma_pairs<IS_BF16>(level, own[0], own[1]);
  }
  // Write one row of a tile. The fields of the same bytes go together, or their shared work would wait in registers.
  DEVICE void store(Tile<TILE, S::DIM>& tile, int row, int part = 0) const {
    constexpr int FIELDS = 8 / BITS;
    UNROLLED(i, S::BLOCKS / PARTS) {
      const int n = BYTES % 8 ? i : i % FIELDS * (BYTES / 8) + i / FIELDS;
      *(uint4*)tile.chunk(row, (u32)channel(8 * n, part) / 8) = {pair(8 * n), pair(8 * n + 2), pair(8 * n + 4),
                                                                 pair(8 * n + 6)};
    }
  }
};

// Looks up the pages of a job's history in the block table, STEP tokens an iteration.
struct Pages {
  u32 numbers = 0;  // physical pages for 32 iterations, one a lane

  DEVICE i64 offset(const Prefill& args, const Job& job, int iter) {
    if (iter % 32 == 0) {
      const int position = first_packed(args, job) + (iter + lane_index()) * STEP;
      numbers = (u32)slot_of(args.block_table, job.request_slot, min(position, job.packed_end - 1)) / PAGE;
    }
    return shuffle(numbers, iter % 32) * args.layer.page_stride;
  }
};

#if WIDE
// Dequantize one side's tile of the history. This thread has a part of the token at `position` in `page`.
template <class S, int BITS, int SIDE>
DEVICE void load_packed(const Prefill& args, PrefillMemory& memory, PipeState& at, const Job& job, int head, char* page,
                        int position) {
  constexpr bool IS_BF16 = SIDE == VALUES && !MLA;
  constexpr int MOST = S::DIM > 64 ? S::DIM * BITS / 64 : 1, PARTS = MOST < PRODUCERS / TILE ? MOST : PRODUCERS / TILE;
  const Widths widths = widths_of(args.layer, head);
  const int part = producer_thread() / TILE % PARTS;
  Packed<S, BITS, IS_BF16, PARTS> token;
  token.read(codes_in(page, widths, position, SIDE), (const char*)scales_in(page, widths, position, SIDE), part);
  const float shrink = IS_BF16 ? 1 : reciprocal(load(args.layer.sides[SIDE].units + head));
  token.prepare(shrink, position >= args.layer.sink && position < job.packed_end);
  mbarrier_wait(memory.mbarriers[SIDE].empty + at.stage, at.parity ^ 1);
  if (producer_thread() < PARTS * TILE) token.store(memory.tile<S>(SIDE, at.stage), producer_thread() % TILE, part);
  mbarrier_arrive(memory.mbarriers[SIDE].full + at.stage);
  at.advance();
}
#else
// Dequantize a job's history. A thread has the same slot of every page, and loads the next while it unpacks one.
template <class S, int BITS, int SIDE>
DEVICE void load_packed(const Prefill& args, PrefillMemory& memory, PipeState& at, const Job& job, int head) {
  constexpr int PAGES = TILE / PAGE;
  const Layer& layer = args.layer;
  const int own = producer_thread();
  const int first = first_packed(args, job);
  const float shrink = SIDE == KEYS ? 1 / load(layer.sides[KEYS].units + head) : 1;
  const char* codes = codes_in(page_of(layer, 0, head), widths_of(layer, head), own, SIDE);
  const char* scales = (const char*)scales_in(page_of(layer, 0, head), widths_of(layer, head), own, SIDE);
  Mbarriers& mbarriers = memory.mbarriers[SIDE];

  Pages pages;
  Packed<S, BITS, SIDE == VALUES> next;
  auto fetch = [&](int iter) {
    const i64 offset = pages.offset(args, job, iter);
    next.read(codes + offset, scales + offset);
  };
  constexpr bool AHEAD = S::DIM <= 128;  // a wider head leaves no registers for that
  if (AHEAD) fetch(0);
#pragma unroll 1
  for (u32 iter = 0; iter < job.packed_tiles * PAGES; iter++) {
    if (!AHEAD) fetch(iter);
    auto token = next;
    if (AHEAD) fetch(iter + 1);
    const int position = first + iter * PAGE + own;
    token.prepare(shrink, position >= layer.sink && position < job.packed_end);
    if (iter % PAGES == 0) mbarrier_wait(mbarriers.empty + at.stage, at.parity ^ 1);
    token.store(memory.tile<S>(SIDE, at.stage), iter % PAGES * PAGE + own);
    if (iter % PAGES < PAGES - 1) continue;
    mbarrier_arrive(mbarriers.full + at.stage);
    at.advance();
  }
}
#endif

// Tokens [begin, end) of a job's tiles, whose vectors are `stride` bytes apart in global memory.
struct Run {
  int begin, end;
  const char* vectors;
  i64 stride;
};

// Copy the part of `run` that falls into the tile that starts at token `first`. Eight threads copy a row.
template <class S>
DEVICE void copy_run(Tile<TILE, S::DIM>& tile, int first, const Run& run) {
  constexpr int AT_ONCE = PRODUCERS / 8;  // rows
  const int chunk = producer_thread() % 8, end = min(run.end - first, TILE);
  int row = max(run.begin - first, 0) + producer_thread() / 8;
  const char* from = run.vectors + (first + row - run.begin) * run.stride + 16 * chunk;
  char* to = tile.chunk(row, chunk);
#pragma unroll 4
  for (; row < end; row += AT_ONCE) {
    UNROLLED(panel, (S::DIM + 63) / 64) {
      if (S::DIM % 64 == 0 || 8 * panel + chunk < S::BLOCKS)
        cp_async_16(to + panel * tile.PANEL_BYTES, from + panel * 128);
    }
    from += AT_ONCE * run.stride;
    to += AT_ONCE * 128;
  }
}

// Fill tiles [from, tiles) with plain copies. Rows past the last run repeat its last vector, and get no weight.
template <class S, int RUNS>
DEVICE void load_copies(PrefillMemory& memory, PipeState& at, int side, int from, int tiles, const Run (&runs)[RUNS]) {
  const Run& last = runs[RUNS - 1];
  const Run padding = {last.end, tiles * TILE, last.vectors + (last.end - 1 - last.begin) * last.stride, 0};
  Mbarriers& mbarriers = memory.mbarriers[side];
#pragma unroll 1
  for (int first = from * TILE; first < tiles * TILE; first += TILE) {
    Tile<TILE, S::DIM>& tile = memory.tile<S>(side, at.stage);
    mbarrier_wait(mbarriers.empty + at.stage, at.parity ^ 1);
    UNROLLED(i, RUNS + 1) {
      const Run& run = i < RUNS ? runs[i % RUNS] : padding;
      if (run.end > first && run.begin < first + TILE) copy_run<S>(tile, first, run);
    }
    cp_async_arrive(mbarriers.full + at.stage);
    at.advance();
  }
}

template <class S>
DEVICE void load_rotation(const Prefill& args, PrefillMemory& memory, PipeState& at, int head, int side) {
  const char* rows = args.layer.sides[side].backward_rows;
  if (rows)
    load_copies<S>(memory, at, side, 0, MATRIX_TILES<S>,
                   {Run{0, S::DIM, rows + head * S::DIM * S::VECTOR_BYTES, S::VECTOR_BYTES}});
}

// The tokens from the windows, then the new ones.
template <class S>
DEVICE void load_exact(S, const Prefill& args, PrefillMemory& memory, PipeState& at, const Job& job, int head, int side,
                       int from, int tiles) {
  const Tokens &old = args.recalled[side], &input = args.inputs[side];
  const Run runs[] = {
      {0, job.recalled, vector_of(old, job.recalled_start, head), old.token_stride},
      {job.recalled, job.recalled + job.query_len, vector_of(input, job.query_start, head), input.token_stride}};
  load_copies<S>(memory, at, side, from, tiles, runs);
}

#if WIDE
DEVICE void load_job(const Prefill& args, PrefillMemory& memory, PipeState (&at)[2], const Job& job, int head) {
  if (job.packed_tiles) {
    const Widths widths = widths_of(args.layer, head);
    load_rotation<Key>(args, memory, at[KEYS], head, KEYS);
    if (MLA) load_rotation<Value>(args, memory, at[VALUES], head, VALUES);
    Pages pages;
#pragma unroll 1
    for (int tile = 0; tile < job.packed_tiles; tile++) {
      char* page = page_of(args.layer, 0, head) + pages.offset(args, job, tile);
      const int position = first_packed(args, job) + tile * TILE + producer_thread() % TILE;
      with_width<Key, KEY_BITS>(widths.key, [&](auto width) {
        load_packed<Key, decltype(width)::BITS, KEYS>(args, memory, at[KEYS], job, head, page, position);
      });
      with_width<Value, VALUE_BITS>(widths.value, [&](auto width) {
        load_packed<Value, decltype(width)::BITS, VALUES>(args, memory, at[VALUES], job, head, page, position);
      });
    }
    load_rotation<Value>(args, memory, at[VALUES], head, VALUES);
  }
#pragma unroll 1
  for (int tile = 0; tile < job.exact_tiles; tile++) {
    load_exact(Key(), args, memory, at[KEYS], job, head, KEYS, tile, tile + 1);
    load_exact(Value(), args, memory, at[VALUES], job, head, VALUES, tile, tile + 1);
  }
}
#else
DEVICE void load_job(const Prefill& args, PrefillMemory& memory, PipeState (&states)[1], const Job& job, int head) {
  const int side = warp_index() / 2 % 2;
  PipeState& at = states[0];
  if (job.packed_tiles) {
    const Widths widths = widths_of(args.layer, head);
    auto keys = [&](auto width) { load_packed<Key, decltype(width)::BITS, KEYS>(args, memory, at, job, head); };
    auto values = [&](auto width) { load_packed<Value, decltype(width)::BITS, VALUES>(args, memory, at, job, head); };
    if (side == KEYS) {
      load_rotation<Key>(args, memory, at, head, KEYS);
      with_width<Key, KEY_BITS>(widths.key, keys);
    } else {
      with_width<Value, VALUE_BITS>(widths.value, values);
      load_rotation<Value>(args, memory, at, head, VALUES);
    }
  }
  with_shape(side, [&](auto shape) { load_exact(shape, args, memory, at, job, head, side, 0, job.exact_tiles); });
}
#endif

DEVICE void run_producer(const Prefill& args, PrefillMemory& memory) {
  PipeState at[1 + WIDE];  // of each side that this warp fills
  for (int iter = 0; is_work(args, work_of(args, iter)); iter++)
    load_job(args, memory, at, job_of(args, work_of(args, iter) / args.layer.heads),
             work_of(args, iter) % args.layer.heads);
  cp_async_commit();
  cp_async_wait<0>();
}
