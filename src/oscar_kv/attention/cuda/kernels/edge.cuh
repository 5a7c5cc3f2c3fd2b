// The warps that pack a decode step's new tokens. No query of the step reads what they write, so none waits for them.
#pragma once
#include "line.cuh"
#include "packing.cuh"

constexpr int EDGE_THREADS = EDGE_WARPS * 32;
constexpr bool STAGED = ROUNDING == FEEDBACK && KEY_DIM <= 32 * EDGE_WARPS;  // the feedback fits shared memory

// The values are no wider than the keys, and take the same memory.
struct alignas(128) EdgeMemory {
  Packing<Key> packing;
  uint4 triangle[STAGED ? TRIANGLE<Key> : 1];
  float4 diagonal[STAGED ? DIAGONAL<Key> : 1];
};

DEVICE void edge_barrier() { barrier<EDGE_THREADS>(1); }

// One side of sixteen tokens in one head. The rounding is a chain of dependent steps in one warp, so all warps first
// bring what it needs close.
template <class S>
DEVICE void pack_new_tokens(S, const Decode& args, EdgeMemory& memory, int first, int head, int side) {
  const int warp = warp_index() - TEAMS * WARPS;
  const int thread = threadIdx.x - TEAMS * WARPS * 32;
  const Layer& layer = args.layer;
  const Side& codec = layer.sides[side];
  if (warp == 0) prefetch_matrix<S>(codec.forward, head);
  if (warp == 1) prefetch_mean<S>(codec, head);
  const NewTokens tokens(args, first);
  edge_barrier();
  Feedback feedback = feedback_of<S>(codec, head);
  if (STAGED) {
    for (int i = thread; i < TRIANGLE<S>; i += EDGE_THREADS) copy_16(memory.triangle + i, feedback.triangle + i);
    for (int i = thread; i < DIAGONAL<S>; i += EDGE_THREADS) copy_16(memory.diagonal + i, feedback.diagonal + i);
    feedback.triangle = memory.triangle;
    feedback.diagonal = memory.diagonal;
  }
  commit_copies();
  int slot[2];
  UNROLLED(r, 2) slot[r] = slot_of(args.table, tokens.row[r], tokens.position[r]);
  float unit[2];
  Packing<S>& packing = (Packing<S>&)memory.packing;
  rotate_vectors<EDGE_WARPS>(packing, unit, codec, args.inputs[side], head, tokens.index, tokens.used, warp);
  await_copies<0>();
  edge_barrier();

  if (warp == 0) write_codes(packing, unit, layer, side, head, feedback, tokens.used, slot);
}

// The runs of sixteen are dealt to the blocks in turn.
DEVICE void work_at_edge(const Decode& args, EdgeMemory& memory) {
  const int heads = args.layer.heads;
  for (int item = blockIdx.x; item < run_count(args); item += args.blocks) {
    with_shape(item % 2, [&](auto shape) {
      pack_new_tokens(shape, args, memory, item / 2 / heads * 16, item / 2 % heads, item % 2);
    });
  }
}
