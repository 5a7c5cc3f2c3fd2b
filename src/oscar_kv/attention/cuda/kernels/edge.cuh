// The warps that pack a decode step's new tokens. No query of the step reads what they write, so none waits for them.
#pragma once
#include "line.cuh"
#include "team.cuh"

// The values are no wider than the keys, and take the same memory.
struct alignas(128) EdgeMemory {
  Packing<Key> packing;
  Narrowed<Key> narrowed;
};

// One side of sixteen tokens in one head. The rounding is a chain of dependent steps, so what it needs is asked for
// first.
template <class S>
DEVICE void pack_new_tokens(S, const Decode& args, EdgeMemory& memory, int first, int head, int side) {
  const Side& codec = args.layer.sides[side];
  if (member_index() == 0) prefetch_matrix<S>(codec.forward, head);
  if (member_index() == 1) prefetch_mean<S>(codec, head);
  const NewTokens tokens(args, first);
  team_barrier();
  if (ROUNDING == FEEDBACK && member_index() == 1) {
    const Feedback feedback = feedback_of<S>(codec, head);
    prefetch(feedback.triangle, TRIANGLE<S> * sizeof(uint4));
    prefetch(feedback.diagonal, DIAGONAL<S> * sizeof(float4));
  }
  int slot[2];
  UNROLLED(r, 2) slot[r] = slot_of(args.table, tokens.row[r], tokens.position[r]);
  float unit[2];
  auto& packing = (Packing<S>&)memory.packing;
  auto& narrowed = (Narrowed<S>&)memory.narrowed;
  rotate_tokens(narrowed, packing.vectors, unit, codec, args.inputs[side], head, tokens.index, tokens.used, {0, 1});
  write_codes_together(packing, unit, args.layer, side, head, tokens.used, slot);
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
