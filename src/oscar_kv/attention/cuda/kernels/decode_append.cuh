// The warp group that quantizes a decode step's new tokens. No query of this step reads these codes, so nothing waits.
#pragma once
#include "split_kv.cuh"
#include "warp_group.cuh"

// Sized for keys. Values are no wider, so they fit too.
struct alignas(128) AppendMemory {
  Packing<Key> packing;
  SharedFp16<Key> fp16;
};

// Quantize the keys or the values of 16 tokens in one head. Rounding is a serial chain, so its tables are prefetched.
template <class S>
DEVICE void pack_new_tokens(S, const Decode& args, AppendMemory& memory, int first, int head, int side) {
  const Side& codec = args.layer.sides[side];
  if (wg_warp() == 0) prefetch_matrix<S>(codec.forward, head);
  if (wg_warp() == 1) prefetch_mean<S>(codec, head);
  const NewTokens tokens(args, first);
  wg_barrier();
  if (ROUNDING == FEEDBACK && wg_warp() == 1) prefetch_feedback<S>(codec, head);
  int slot[2];
  UNROLLED(r, 2) slot[r] = slot_of(args.block_table, tokens.request_slot[r], tokens.position[r]);
  float unit[2];
  auto& packing = (Packing<S>&)memory.packing;
  auto& fp16 = (SharedFp16<S>&)memory.fp16;
  wg_rotate(fp16, packing.vectors, unit, codec, args.inputs[side], head, tokens.index, tokens.used, {0, 1});
  wg_write_codes(packing, unit, args.layer, side, head, tokens.used, slot);
}

// Runs of 16 tokens go to the blocks round-robin.
DEVICE void append_new_tokens(const Decode& args, AppendMemory& memory) {
  const int heads = args.layer.heads;
  for (int item = blockIdx.x; item < run_count(args); item += args.blocks) {
    with_shape(item % 2, [&](auto shape) {
      pack_new_tokens(shape, args, memory, item / 2 / heads * 16, item / 2 % heads, item % 2);
    });
  }
}
