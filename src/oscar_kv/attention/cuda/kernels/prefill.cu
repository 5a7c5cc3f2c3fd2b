// What prefill needs around stock attention: write a chunk, unpack a block of the prefix, merge two results.
#include "write.cuh"

constexpr int THREADS = 128, BLOCK_TOKENS = THREADS / 2;

// This lane's row r, where block x takes BLOCK_TOKENS tokens. Block y is the head, and block z keys or values.
DEVICE int token_index(int r) { return blockIdx.x * BLOCK_TOKENS + threadIdx.x / 32 * 16 + lane_index() / 4 + 8 * r; }

DEVICE void copy_row(char* to, const char* from) {
  for (int piece = lane_index() % 4; piece < DIM / 8; piece += 4) ((uint4*)to)[piece] = ((const uint4*)from)[piece];
}

struct Write {
  Layer layer;
  Table table;
  Tokens inputs[2];
  const int* tokens;  // PrefillBatch.tokens
  int count;
};

KERNEL(write_tokens, THREADS, DIM > 128 ? 2 : 4, Write) {
  const int head = blockIdx.y, side = blockIdx.z;
  int token[2], slot[2] = {};
  bool used[2];
  UNROLLED(r, 2) {
    token[r] = token_index(r), used[r] = token[r] < a.count;
    if (!used[r]) continue;
    const int* about = a.tokens + token[r];
    const int row = load(about), position = load(about + a.count), end = load(about + 2 * a.count);
    slot[r] = slot_of(a.table, row, position);
    if (position < a.layer.sink || position >= end - a.layer.ring)
      copy_row(exact_of(a.layer, row, side, head, place_of(a.layer, position)), row_of(a.inputs[side], token[r], head));
  }
  if (!ballot(used[0])) return;
  Packing& memory = ((Packing*)shared_memory())[threadIdx.x / 32];
  const Side& codec = a.layer.sides[side];
  float unit[2];
  rotate_rows<1>(memory, unit, codec, a.inputs[side], head, token, used, 0);
  write_codes(memory, unit, a.layer, side, head, feedback_of(codec, head), used, slot);
}

struct Unpack {
  Layer layer;
  Table table;
  Tokens outputs[2];
  int row, first, count, packed_begin, packed_end, centre_keys;
};

template <int BITS> DEVICE void dequantize(Rows& y, int r, const char* codes, const u16* scales) {
  constexpr int BYTES = DIM * BITS / 8, TOP = (1 << BITS) - 1;
  const int own = lane_index() % 4 * 2;
  UNROLLED(n, BLOCKS) {
    const int group = n / GROUP_BLOCKS;
    const int byte = BYTES % 8 ? (8 * n + own) % BYTES : 8 * n % BYTES + own, field = (8 * n + (BYTES % 8 ? own : 0)) / BYTES;
    const u32 both = load((const u16*)(codes + byte)) >> field * BITS;
    const float scale = unpack<true>(load(scales + group * (1 + CENTRED))).x;
    const float centre = CENTRED ? unpack<true>(load(scales + 2 * group + 1)).x : 0;
    UNROLLED(e, 2) {
      const float code = __uint_as_float(__float_as_uint(WHOLE) | (both >> 8 * e & TOP)) - WHOLE;
      y[n][2 * r + e] = fmaf(code, scale, fmaf(scale, -TOP / 2.f, centre));
    }
  }
}

// Positions `first` to `first + count` of a row in the model's basis: from codes in the packed range, else exact.
// With `centre_keys`, keys come without their mean: a large bias would use up all of 16 bits.
KERNEL(unpack_tokens, THREADS, DIM > 128 ? 2 : 4, Unpack) {
  const int head = blockIdx.y, which = blockIdx.z;
  const Side& side = a.layer.sides[which];
  Rows y = {};
  bool packed[2];
  const bool centred = a.centre_keys && which == 0;
  constexpr float LARGEST = 65504;  // in fp16, quantization error must not push a finite value to infinity
  auto finite = [&](float x) { return BF16 ? x : x > LARGEST ? LARGEST : x < -LARGEST ? -LARGEST : x; };
  UNROLLED(r, 2) {
    const int token = token_index(r), position = a.first + token;
    packed[r] = token < a.count && position >= a.packed_begin && position < a.packed_end;
    if (packed[r]) {
      const int slot = slot_of(a.table, a.row, position);
      char* page = page_of(a.layer, slot, head);
      const Widths widths = widths_of(a.layer, head);
      auto read = [&](auto width) {
        dequantize<decltype(width)::BITS>(y, r, codes_in(page, widths, slot, which), scales_in(page, widths, slot, which));
      };
      if (KEY_BITS == VALUE_BITS || !which) with_width<KEY_BITS>(widths.of(which), read);
      else with_width<VALUE_BITS>(widths.value, read);
    } else if (token < a.count) {
      const u32* from = (const u32*)exact_of(a.layer, a.row, which, head, place_of(a.layer, position)) + lane_index() % 4;
      u32* to = (u32*)row_of(a.outputs[which], token, head) + lane_index() % 4;
#pragma unroll 4
      for (int n = 0; n < BLOCKS; n++) {
        const float2 both = unpack<BF16>(from[4 * n]), mean = centred ? mean_at(side, head, n) : float2{0, 0};
        to[4 * n] = pack<BF16>(finite(both.x - mean.x), finite(both.y - mean.y));
      }
    }
  }
  if (!ballot(packed[0] || packed[1])) return;
  if (side.backward.fragments) {
    const Narrow input = narrow(y);
    UNROLLED(pair, PAIRS) multiply(y[2 * pair], y[2 * pair + 1], input, load_columns(side.backward, head, pair));
    UNROLLED(n, BLOCKS) UNROLLED(i, 4) y[n][i] *= input.unit[i / 2] * side.backward.unit;
  }
  // Neighbouring lanes trade halves of two blocks, so that a quad writes a whole 32-byte sector at a time.
  const int t = lane_index() % 4, odd = t % 2;
  UNROLLED(pair, PAIRS) {
    float2 mean[2] = {};
    if (!centred) UNROLLED(half, 2) mean[half] = mean_at(side, head, 2 * pair + half);
    UNROLLED(r, 2) {
      u32 words[2];
      UNROLLED(half, 2) {
        const float (&block)[4] = y[2 * pair + half];
        words[half] = pack<BF16>(finite(block[2 * r] + mean[half].x), finite(block[2 * r + 1] + mean[half].y));
      }
      const u32 traded = shuffle_xor(odd ? words[0] : words[1], 1);
      if (packed[r])
        ((uint2*)row_of(a.outputs[which], token_index(r), head))[4 * pair + 2 * odd + t / 2] = {odd ? traded : words[0], odd ? words[1] : traded};
    }
  }
}

struct Shift {
  Side keys;
  Tokens queries;
  float* lse;  // [query heads, tokens]
  i64 lse_stride;
  float scale;
  int count, share;
};

// Add scale·q·mean to each log-sum-exp: what centring the keys takes from every score. Block y is the query head.
KERNEL(shift_lse, THREADS, 1, Shift) {
  const int head = blockIdx.y;
  Rows q;
  UNROLLED(r, 2) load_row(q, r, row_of(a.queries, token_index(r), head), token_index(r) < a.count);
  UNROLLED(r, 2) {
    const float dot = dot_with_mean(q, r, a.keys, head / a.share);
    if (token_index(r) < a.count && lane_index() % 4 == 0) a.lse[head * a.lse_stride + token_index(r)] += a.scale * dot;
  }
}

struct Result {  // attention's output, in 16 bits or `wide` in 32, and its log-sum-exp [heads, tokens]
  Tokens output;
  float* lse;
  i64 lse_stride;
  int wide;
};
struct Combine {
  Result inputs[2], merged;  // `merged` may be the first input's output, but not its lse
  int count, heads;
};

// A thread merges 8 channels.
KERNEL(combine, THREADS, 1, Combine) {
  const i64 index = (i64)blockIdx.x * THREADS + threadIdx.x;
  const u32 row = index / BLOCKS, piece = index % BLOCKS, token = row / a.heads, head = row % a.heads;
  if (token >= a.count) return;
  float lse[2];
  float2 x[2][4];
  UNROLLED(i, 2) {
    const Result& input = a.inputs[i];
    const char* from = row_of(input.output, token, head);
    lse[i] = input.lse[head * input.lse_stride + token];
    if (input.wide) {
      UNROLLED(half, 2) {
        const float4 four = ((const float4*)from)[2 * piece + half];
        x[i][2 * half] = {four.x, four.y}, x[i][2 * half + 1] = {four.z, four.w};
      }
    } else {
      const uint4 words = ((const uint4*)from)[piece];
      x[i][0] = unpack<BF16>(words.x), x[i][1] = unpack<BF16>(words.y), x[i][2] = unpack<BF16>(words.z), x[i][3] = unpack<BF16>(words.w);
    }
  }
  const float most = fmaxf(lse[0], lse[1]), first = exp2_fast((lse[0] - most) * LOG2E), second = exp2_fast((lse[1] - most) * LOG2E);
  const float share = reciprocal(first + second);
  float2 y[4];
  UNROLLED(j, 4) y[j] = {(first * x[0][j].x + second * x[1][j].x) * share, (first * x[0][j].y + second * x[1][j].y) * share};
  char* to = row_of(a.merged.output, token, head);
  if (a.merged.wide) {
    UNROLLED(half, 2) ((float4*)to)[2 * piece + half] = {y[2 * half].x, y[2 * half].y, y[2 * half + 1].x, y[2 * half + 1].y};
  } else {
    ((uint4*)to)[piece] = {pack<BF16>(y[0].x, y[0].y), pack<BF16>(y[1].x, y[1].y), pack<BF16>(y[2].x, y[2].y), pack<BF16>(y[3].x, y[3].y)};
  }
  if (piece == 0) a.merged.lse[head * a.merged.lse_stride + token] = most + log2f(first + second) * (1 / LOG2E);
}

struct Probe {
  float* sums;
};

// The scan feeds subnormal floats to the tensor cores, for which PTX promises nothing. Both sums should be 48.
KERNEL(probe, THREADS, 1, Probe) {
  const u32 threes = 0x00030003, half = pack<false>(0x1p14f, 0x1p14f), brain = pack<true>(0x1p60f, 0x1p60f);
  float sums[2][4] = {};
  mma<false>(sums[0], threes, threes, threes, threes, half, half);
  mma<true>(sums[1], threes, threes, threes, threes, brain, brain);
  if (threadIdx.x == 0) a.sums[0] = sums[0][0] * 0x1p10f, a.sums[1] = sums[1][0] * 0x1p73f;
}
