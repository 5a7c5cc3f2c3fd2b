// Writes a prefill's tokens to the pool and the windows. A warp takes a run of tokens (write_warp.cuh), or in wide
// builds a block takes 16. Grid: (tokens, KV heads, sides).
#include "warp_group.cuh"
#include "windows.cuh"
#include "write_warp.cuh"

constexpr int THREADS = 128;
constexpr int COPIED = WIDE ? 4 : 16;                // tokens that a warp of `write_rings` or `read_windows` takes
constexpr int WARP_BYTES = sizeof(WarpMemory<Key>);  // values are no wider
static_assert(sizeof(Packing<Key>) == 16 * (5 * KEY_DIM + 16), "variant.py has this size");
static_assert(WARP_BYTES == (KEY_DIM <= 160 ? 64 * KEY_DIM + 2848 : sizeof(Packing<Key>)), "variant.py has this size");

struct Write {
  Layer layer;
  BlockTable block_table;
  Tokens inputs[2];
  const int* tokens;  // PrefillBatch.tokens: [3, count]
  int count;
  int with_rings;  // 0 if `read_windows` has yet to read the old rings; `write_rings` then follows it
};

// `end` is its request's seq_len.
struct Token {
  int index, request_slot, position, end;
};
DEVICE Token token_at(const Write& args, int index) {
  const int* about = args.tokens + min(index, args.count - 1);
  return {index, load(about), load(about + args.count), load(about + 2 * args.count)};
}
// This warp's first token, if each takes `count`.
DEVICE int first_token(int count) { return (blockIdx.x * (THREADS / 32) + warp_index()) * count; }

DEVICE WindowSlot slot_of(const Write& args, const Token& token) {
  return {args.layer, args.block_table, token.request_slot, (int)blockIdx.y,
          window_position(args.layer, token.position)};
}

// Store those of this warp's COUNT tokens that belong in the windows. Lane i has token i, and 8 lanes store each.
// The first token's vector is at `from`, which if STAGED is where `fetch_inputs` brings it.
template <int COUNT, bool STAGED>
DEVICE void write_windows(const Write& args, const Token& token, const char* from, i64 stride, bool sinks, bool rings) {
  constexpr int AT_ONCE = COUNT < 16 ? COUNT : 16;
  const Layer& layer = args.layer;
  const int head = blockIdx.y;
  const bool kept = token.position < layer.sink ? sinks : rings && token.position >= token.end - layer.ring_size;
  const u32 wanted = ballot(kept && token.index < args.count && lane_index() < COUNT);
  if (!wanted) return;
  const WindowSlot slot = slot_of(args, token);
  if (STAGED) await_inputs();
  auto write = [&](int side) {
#pragma unroll 1
    for (int first = 0; first < COUNT; first += AT_ONCE) {
      if ((wanted >> first & 0xffff) == 0) continue;
      UNROLLED(i, AT_ONCE / 4) {
        const int own = first + 4 * i + lane_index() / 8;
        store_in_window<8, STAGED>(layer, slot.in_lane(layer, own), side, head, from + own * stride, wanted >> own & 1);
      }
    }
  };
  blockIdx.z == KEYS ? write(KEYS) : write(VALUES);  // compiled apart, as values need no centring
}

DEVICE void copy_to_windows(const Write& args, bool sinks, bool rings) {
  const Tokens& input = args.inputs[blockIdx.z];
  const int first = first_token(COPIED);
  write_windows<COPIED, false>(args, token_at(args, first + lane_index()), vector_of(input, first, blockIdx.y),
                               input.token_stride, sinks, rings);
}

#if WIDE
template <class S>
DEVICE void write_side(S, const Write& args) {
  const int head = blockIdx.y, side = blockIdx.z;
  copy_to_windows(args, true, args.with_rings);
  int index[2], slot[2];
  bool used[2];
  UNROLLED(r, 2) {
    const Token token = token_at(args, blockIdx.x * 16 + lane_index() / 4 + 8 * r);
    index[r] = token.index;
    used[r] = token.index < args.count;
    slot[r] = slot_of(args.block_table, token.request_slot, token.position);
  }
  float unit[2];
  Packing<S>& memory = *(Packing<S>*)shared_memory();
  auto& fp16 = *(SharedFp16<S>*)(&memory + 1);
  wg_rotate(fp16, memory.vectors, unit, args.layer.sides[side], args.inputs[side], head, index, used, {0, 1});
  wg_write_codes(memory, unit, args.layer, side, head, used, slot);
}
#else
template <class S>
DEVICE void write_side(S, const Write& args) {
  const int head = blockIdx.y, side = blockIdx.z, first = first_token(RUN);
  if (first >= args.count) return;
  auto& memory = *(WarpMemory<S>*)(shared_memory() + warp_index() * WARP_BYTES);
  fetch_inputs(memory, args.inputs[side], head, first, args.count);
  if (first == 0) prefetch_codec<S>(args.layer.sides[side], head);
  const Token token = token_at(args, first + lane_index());
  const int slot = slot_of(args.block_table, token.request_slot, token.position);
  write_windows<RUN, true>(args, token, memory.inputs[0], sizeof(memory.inputs[0]), true, args.with_rings);
  write_run(memory, args.layer, side, head, slot, args.count - first);
}
#endif

KERNEL(write_tokens, THREADS, WIDE ? 3 : KEY_DIM * BANDS > 128 ? 2 : 4, Write) {
  with_shape(blockIdx.z, [&](auto shape) { write_side(shape, args); });
  // This may run beside the end of `prefill_attend`. The next kernel waits only for this one, which must end last.
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0) pdl_wait();
}

KERNEL(write_rings, THREADS, 1, Write) { copy_to_windows(args, false, true); }

// Copy tokens from the windows to `inputs`, as 16-bit vectors. Prefill then has each request's in one run.
KERNEL(read_windows, THREADS, 1, Write) {
  const int head = blockIdx.y, side = blockIdx.z, first = first_token(COPIED);
#pragma unroll 1
  for (int own = lane_index() / 4; own < COPIED; own += 8) {
    const Token token = token_at(args, first + own);
    if (token.index < args.count)
      load_from_window(args.layer, slot_of(args, token), side, head, vector_of(args.inputs[side], token.index, head));
  }
}

struct Probe {
  float* sums;
};

// Decode feeds subnormal floats to the tensor cores, for which PTX promises nothing. Both sums should be 48.
KERNEL(probe, THREADS, 1, Probe) {
  const u32 threes = 0x00030003;
  const u32 half = pack<false>(0x1p14f, 0x1p14f);
  const u32 bfloat = pack<true>(0x1p60f, 0x1p60f);
  float sums[2][4] = {};
  mma<false>(sums[0], threes, threes, threes, threes, half, half);
  mma<true>(sums[1], threes, threes, threes, threes, bfloat, bfloat);
  if (threadIdx.x) return;
  args.sums[0] = sums[0][0] * 0x1p10f;
  args.sums[1] = sums[1][0] * 0x1p73f;
}
