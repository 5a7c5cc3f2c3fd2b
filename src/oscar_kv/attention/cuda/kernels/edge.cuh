// The warps that pack a decode step's new tokens. No query of the step reads what they write, so none waits for them.
#pragma once
#include "line.cuh"
#include "packing.cuh"

constexpr int EDGE_THREADS = EDGE_WARPS * 32;
constexpr bool STAGED = ROUNDING == FEEDBACK && DIM <= 32 * EDGE_WARPS;  // the feedback fits shared memory

struct alignas(128) EdgeMemory {
  Packing packing;
  uint4 triangle[STAGED ? TRIANGLE : 1];
  float4 diagonal[STAGED ? DIAGONAL : 1];
};

DEVICE void edge_barrier() { barrier<EDGE_THREADS>(1); }

// One side of sixteen tokens in one head. The rounding is a chain of dependent steps in one warp, so all warps first
// bring what it needs close.
DEVICE void pack_new_tokens(const Decode& args, EdgeMemory& memory, int first, int head, int side) {
  const int warp = warp_index() - TEAMS * WARPS;
  const int thread = threadIdx.x - TEAMS * WARPS * 32;
  const Layer& layer = args.layer;
  const Side& codec = layer.sides[side];
  if (warp == 0) prefetch_matrix(codec.forward, head);
  if (warp == 1) prefetch_mean(codec, head);
  int token[2], row[2], position[2];
  bool used[2];
  UNROLLED(r, 2) {
    token[r] = first + lane_index() / 4 + 8 * r;
    used[r] = token[r] < args.batch * COUNT;
    const int request = min(token[r] / COUNT, args.batch - 1);
    row[r] = load(args.rows + request);
    position[r] = start_of(args, request) + token[r] % COUNT;
  }
  edge_barrier();
  Feedback feedback = feedback_of(codec, head);
  if (STAGED) {
    for (int i = thread; i < TRIANGLE; i += EDGE_THREADS) copy_16(memory.triangle + i, feedback.triangle + i);
    for (int i = thread; i < DIAGONAL; i += EDGE_THREADS) copy_16(memory.diagonal + i, feedback.diagonal + i);
    feedback.triangle = memory.triangle;
    feedback.diagonal = memory.diagonal;
  }
  commit_copies();
  int slot[2];
  UNROLLED(r, 2) slot[r] = slot_of(args.table, row[r], position[r]);
  float unit[2];
  rotate_vectors<EDGE_WARPS>(memory.packing, unit, codec, args.inputs[side], head, token, used, warp);
  await_copies<0>();
  edge_barrier();

  if (warp == 0) write_codes(memory.packing, unit, layer, side, head, feedback, used, slot);
}

// The runs of sixteen are dealt to the blocks in turn.
DEVICE void work_at_edge(const Decode& args, EdgeMemory& memory) {
  const int heads = args.layer.heads;
  for (int item = blockIdx.x; item < ceil_div(args.batch * COUNT, 16) * heads * 2; item += args.blocks)
    pack_new_tokens(args, memory, item / 2 / heads * 16, item / 2 % heads, item % 2);
}
