// How prefill's producers unpack the history's codes into tiles of bytes.
#pragma once
#include "prefill_int8_tiles.cuh"
#include "prefill_unpack.cuh"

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
