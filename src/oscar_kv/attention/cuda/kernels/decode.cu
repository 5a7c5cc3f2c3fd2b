// A decode step, of one token a request or of a few drafts. It is bound by memory, so it reads each code once.
//
// The history of all requests lies on one line, as long as it takes to scan. The line is cut evenly among teams of
// warps, so ragged batches and heads of unequal widths balance under a grid that never changes:
//
//            |<------------ request 0 ------------>|<--- request 1 --->|
//   segments | head 0, narrow | head 1, wide       | head 0 | head 1   |   each: START_COST, then its pages
//   teams    |  0        |  1        |  2        |  3        |  4      |   a page goes where it begins
//   records  |  0        | 1  |  2   |  3        |4|  5     |6|  7     |   a partial result for each piece
//
// Each multiprocessor has one block of `attend`:
//
//   BLOCK_SPLITS × WARPS warps   rotate the queries -> scan the pages, dealt in turn -> rotate back -> a record
//   decode_history.cuh a team of four        round and pack the new tokens decode_append.cuh then any warp         a
//   tile of the exact windows -> a record                                          decode_windows.cuh
//
// `merge` then puts each segment's records under one softmax, in a fixed order: the same inputs give the same bits.
// The build also defines WARPS (of a team that scans).
//
// Keep `attend` short. Between a model's weights its code leaves the caches, and each 16 KiB then costs a step 1 µs
// on an H200, whether it runs or not.
#include "decode_append.cuh"
#include "decode_history.cuh"
#include "decode_combine.cuh"
#include "decode_windows.cuh"

struct AttendMemory {
  HistoryMemory history[BLOCK_SPLITS];
  AppendMemory append;
  int window_tiles_taken;
};
static_assert(sizeof(AttendMemory) <= SHARED_BYTES, "variant.py reserves too little shared memory");

constexpr int THREADS = BLOCK_SPLITS * SPLIT_THREADS + WG_THREADS;

// Tiles are dealt to the blocks from the last one down, as the first ones pack. In a block, a free warp takes the next.
DEVICE void attend_windows(const Decode& args, int& taken) {
  const int tiles = pass_count(args) * args.layer.heads * args.window_tiles;
  while (true) {
    const int iter = shuffle(lane_index() == 0 ? atomicAdd(&taken, 1) : 0, 0);
    const int tile = (iter + 1) * args.blocks - 1 - blockIdx.x;
    if (tile >= tiles) return;
    attend_window_tile(args, tile / args.window_tiles, tile % args.window_tiles, 0, nullptr);
  }
}

KERNEL(decode_attend, THREADS, 1, Decode) {
  AttendMemory& memory = *(AttendMemory*)shared_memory();
  if (threadIdx.x == 0) memory.window_tiles_taken = 0;
  barrier<THREADS>(0);
  pdl_launch_dependents();
  if (warp_index() < BLOCK_SPLITS * WARPS)
    attend_history(args, memory.history[split_in_block()]);
  else
    append_new_tokens(args, memory.append);
  attend_windows(args, memory.window_tiles_taken);
}
