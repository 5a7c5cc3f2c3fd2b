// Prefill's producer warps, which fill the tiles in shared memory: two warps for keys and two for values. Wide tiles
// take so long that all four warps fill each, in the order in which they are consumed.
#pragma once
#include "prefill_unpack.cuh"
#if INT8
#include "prefill_int8_unpack.cuh"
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
