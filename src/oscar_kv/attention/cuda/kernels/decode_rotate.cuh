// Rotates a decode step's queries into the stored basis, once for all chunks, so that none waits for a matrix.
#pragma once
#include "decode_queries.cuh"

// `Decode::rotated` is [KV heads, passes, QUERIES] of RotatedQuery.
DEVICE RotatedQuery* rotated_queries(const Decode& args, int pass, int head) {
  return (RotatedQuery*)args.rotated + (head * pass_count(args) + pass) * QUERIES;
}

// Grid: (bands of 16 of a KV head's queries, KV heads, slices).
KERNEL(decode_rotate, WG_THREADS, 4, Decode) {
  const Side& side = args.layer.sides[KEYS];
  const int head = blockIdx.y;
  const Slice slice = {(int)blockIdx.z, args.slices};
  prefetch_slice<Key>(side.query, head, slice);
  if (warp_index() == 0) prefetch_mean<Key>(side, head);
  pdl_wait();
  pdl_launch_dependents();

  const u32 first = 16 * blockIdx.x + lane_index() / 4;
  wg_rotate_queries<Key>(
      args, rotated_queries(args, 0, head) + first, KEYS, head, slice,
      [&](int r) { return query_vector(args.queries, (first + 8 * r) / QUERIES, head, (first + 8 * r) % QUERIES); },
      [&](int r) { return first + 8 * r < pass_count(args) * QUERIES; });
}
