// Prefill's producer warps, which fill the tiles in shared memory: two warps for keys and two for values. Wide tiles
// take so long that all four warps fill each, in the order in which they are consumed.
#pragma once
#include "prefill_tiles.cuh"
#if INT8
#include "prefill_int8_tiles.cuh"
#endif

constexpr int PRODUCERS = WIDE ? 128 : PAGE;  // that fill one tile

DEVICE int producer_thread() { return (INT8 ? fresh_thread_index() : thread_index()) % PRODUCERS; }

template <int WORDS>
DEVICE void load_words(u32 (&words)[WORDS], const char* from) {
  if constexpr (WORDS % 4 == 0) {
    UNROLLED(i, WORDS / 4) *(uint4*)&words[4 * i] = load((const uint4*)from + i);
  } else {
    UNROLLED(i, WORDS) words[i] = load((const u32*)from + i);
  }
}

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
    load_words(words, codes + part * BYTES);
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

#if INT8
constexpr int TILE_PAGES = TILE / PAGE;

// Spread a job's key codes into int8 tiles, and pass on both sides' scales. A thread has the same row of every page.
// A code goes to the top of its byte with half a step below it, so the byte is (code - middle)·2^(8 - BITS).
template <int BITS>
DEVICE void load_key_bytes(const Prefill& args, PrefillMemory& memory, PipeState& at, const Job& job, int head) {
  constexpr int WORDS = KEY_DIM * BITS / 32;
  constexpr u32 EACH_BYTE = 0x01010101;
  const Layer& layer = args.layer;
  const int own = token_in_row(producer_thread());
  const float shrink = reciprocal(load(layer.sides[KEYS].units + head) * (256 >> BITS));
  const char* codes = codes_in(page_of(layer, 0, head), widths_of(layer, head), own, KEYS);
  const char* scales = (const char*)scales_in(page_of(layer, 0, head), widths_of(layer, head), own, KEYS);
  Pages pages;
#pragma unroll 1
  for (int tile = 0; tile < job.packed_tiles; tile++) {
    u32 words[TILE_PAGES][WORDS], both[TILE_PAGES];
    UNROLLED(page, TILE_PAGES) {
      const i64 offset = pages.offset(args, job, tile * TILE_PAGES + page);
      load_words(words[page], codes + offset);
      both[page] = load((const u32*)(scales + offset));
    }
    mbarrier_wait(memory.mbarriers[KEYS].empty + at.stage, at.parity ^ 1);
    const u32 row = producer_thread();
    UNROLLED(page, TILE_PAGES) {
      auto bytes = [&](int word) {
        const u32 raised = words[page][word % WORDS] << (8 - BITS - word / WORDS * BITS);
        return mask_and_flip(raised, (256 - (256 >> BITS)) * EACH_BYTE, (128 + (128 >> BITS)) * EACH_BYTE);
      };
      KeyBytes& keys = (KeyBytes&)memory.keys[at.stage];
      UNROLLED(n, KEY_DIM / 16) {
        *(uint4*)keys.chunk(page * PAGE + row, n) = {bytes(4 * n), bytes(4 * n + 1), bytes(4 * n + 2),
                                                     bytes(4 * n + 3)};
      }
      // A slot outside the history may hold anything, NaN included.
      const int position = first_packed(args, job) + tile * TILE + page * PAGE + own;
      const bool wanted = position >= layer.sink && position < job.packed_end;
      const float2 scale = unpack<true>(wanted ? both[page] : 0);
      const float value = scale.y < LEAST_SCALE ? LEAST_SCALE : scale.y;
      TokenScales& to = memory.scales_at(at);
      const int token = page * PAGE + token_in_row(row);
      to.key[token] = scale.x * shrink;
      to.log_value[token] = wanted ? log2_fast(value) : minus_infinity();
      to.per_value[token] = reciprocal(value);
    }
    if (USE_WGMMA) fence_async();
    mbarrier_arrive(memory.mbarriers[KEYS].full + at.stage);
    at.advance();
  }
}

// Transpose four words as a 4 × 4 matrix of bytes.
DEVICE void transpose_bytes(u32 (&x)[4]) {
  const u32 low[2] = {permute(x[0], x[1], 0x5140), permute(x[2], x[3], 0x5140)};
  const u32 high[2] = {permute(x[0], x[1], 0x7362), permute(x[2], x[3], 0x7362)};
  UNROLLED(i, 2) x[i] = permute(low[0], low[1], i ? 0x7632 : 0x5410);
  UNROLLED(i, 2) x[2 + i] = permute(high[0], high[1], i ? 0x7632 : 0x5410);
}

// Transpose a job's value codes into uint8 tiles. A code stays in its field of the byte, and the others are cleared.
// A thread has a run of 16 tokens, and of their groups of four channels every SHARERS-th.
template <int BITS>
DEVICE void load_value_bytes(const Prefill& args, PrefillMemory& memory, PipeState& at, const Job& job, int head) {
  constexpr int WORDS = VALUE_DIM * BITS / 32, SHARERS = PRODUCERS * 16 / TILE;
  constexpr int OWN_WORDS = (WORDS + SHARERS - 1) / SHARERS;
  const u32 own = producer_thread(), sharer = own / 4 % SHARERS, own_page = own / 4 / SHARERS;
  const char* codes = codes_in(page_of(args.layer, 0, head), widths_of(args.layer, head), own % 4 * 16, VALUES);
  Pages pages;
#pragma unroll 1
  for (int tile = 0; tile < job.packed_tiles; tile++) {
    const u32* from = nullptr;
    UNROLLED(page, TILE_PAGES) {
      const i64 offset = pages.offset(args, job, tile * TILE_PAGES + page);
      if (page == 0 || page == own_page) from = (const u32*)(codes + offset) + sharer % WORDS;
    }
    u32 x[OWN_WORDS][4][4];
    UNROLLED(word, OWN_WORDS) {
      UNROLLED(token, 16) x[word][token / 4][token % 4] = load(from + token * WORDS + word * SHARERS);
    }
    UNROLLED(i, 4 * OWN_WORDS) transpose_bytes(x[i / 4][i % 4]);
    mbarrier_wait(memory.mbarriers[VALUES].empty + at.stage, at.parity ^ 1);
    ValueBytes& values = (ValueBytes&)memory.values[at.stage];
    UNROLLED(i, VALUE_DIM / 4 / SHARERS) {
      const u32 mask = ((1u << BITS) - 1) * 0x01010101 << (sharer + i * SHARERS) / WORDS * BITS;
      const u32(&word)[4][4] = x[i % OWN_WORDS];
      UNROLLED(byte, 4) {
        char* to = values.chunk(4 * sharer + byte, own_page * 4 + own % 4) + 4 * i * SHARERS * 128;
        *(uint4*)to = {word[0][byte] & mask, word[1][byte] & mask, word[2][byte] & mask, word[3][byte] & mask};
      }
    }
    if (USE_WGMMA) fence_async();
    mbarrier_arrive(memory.mbarriers[VALUES].full + at.stage);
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
#if INT8
    auto keys = [&](auto width) { load_key_bytes<decltype(width)::BITS>(args, memory, at, job, head); };
    auto values = [&](auto width) { load_value_bytes<decltype(width)::BITS>(args, memory, at, job, head); };
#else
    auto keys = [&](auto width) { load_packed<Key, decltype(width)::BITS, KEYS>(args, memory, at, job, head); };
    auto values = [&](auto width) { load_packed<Value, decltype(width)::BITS, VALUES>(args, memory, at, job, head); };
#endif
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
