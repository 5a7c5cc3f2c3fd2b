// The warps that pack a decode step's new tokens. No query of the step reads what they write, so none waits for them.
#pragma once
#include "split_kv.cuh"
#include "warp_group.cuh"

// The values are no wider than the keys, and take the same memory.
struct alignas(128) AppendMemory {
  Packing<Key> packing;
  SharedFp16<Key> fp16;
};

// One side of sixteen tokens in one head. The rounding is a chain of dependent steps, so what it needs is asked for
// first.
template <class S>
DEVICE void pack_new_tokens(S, const Decode& args, AppendMemory& memory, int first, int head, int side) {
  const Side& codec = args.layer.sides[side];
  if (wg_warp() == 0) prefetch_matrix<S>(codec.forward, head);
  if (wg_warp() == 1) prefetch_mean<S>(codec, head);
  const NewTokens tokens(args, first);
  wg_barrier();
  if (ROUNDING == FEEDBACK && wg_warp() == 1) {
    const Feedback feedback = feedback_of<S>(codec, head);
    prefetch(feedback.triangle, TRIANGLE<S> * sizeof(uint4));
    prefetch(feedback.diagonal, DIAGONAL<S> * sizeof(float4));
  }
  int slot[2];
  UNROLLED(r, 2) slot[r] = slot_of(args.block_table, tokens.request_slot[r], tokens.position[r]);
  float unit[2];
  auto& packing = (Packing<S>&)memory.packing;
  auto& fp16 = (SharedFp16<S>&)memory.fp16;
  wg_rotate_vectors(fp16, packing.vectors, unit, codec, args.inputs[side], head, tokens.index, tokens.used, {0, 1});
  wg_write_codes(packing, unit, args.layer, side, head, tokens.used, slot);
}

// The runs of sixteen are dealt to the blocks in turn.
DEVICE void append_new_tokens(const Decode& args, AppendMemory& memory) {
  const int heads = args.layer.heads;
  for (int item = blockIdx.x; item < run_count(args); item += args.blocks) {
    with_shape(item % 2, [&](auto shape) {
      pack_new_tokens(shape, args, memory, item / 2 / heads * 16, item / 2 % heads, item % 2);
    });
  }
}
