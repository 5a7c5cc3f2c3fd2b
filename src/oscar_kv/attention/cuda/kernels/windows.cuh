// The window buffer (spec.py) and its 8-bit format (windows.py). An entry is a request slot's windows, or a page of
// them: [keys, values][heads, entry_size, DIM], and at 8 bits then the scales, float [heads, entry_size][keys, values].
#pragma once
#include "vectors.cuh"

constexpr bool CODED = WINDOW_BITS == 8;
constexpr int ELEMENT_BYTES = WINDOW_BITS / 8;
constexpr int CODE_OFFSET = 128, TOP_CODE = 127;

DEVICE int window_position(const Layer& layer, int position) {
  return position < layer.sink ? position : layer.sink + (position - layer.sink) % layer.ring_size;
}

// Where a request's window position is kept, in one head: BlockTable.window_slots.
struct WindowSlot {
  char* key;
  int index;  // of the vector among its entry's keys

  DEVICE WindowSlot(const Layer& layer, const BlockTable& table, int request_slot, int head, int at) {
    at += at < layer.sink ? 0 : layer.sink_padding;
    const u32 page = at >> layer.entry_shift;
    const u32 entry =
        table.window_pages ? load(table.window_pages + (request_slot * layer.window_pages + page)) : request_slot;
    index = head * layer.entry_size + at - (page << layer.entry_shift);
    key = layer.windows + (i64)entry * layer.window_stride + index * (KEY_DIM * ELEMENT_BYTES);
  }
  DEVICE WindowSlot in_lane(const Layer& layer, int lane) const {
    WindowSlot theirs = *this;
    theirs.key = layer.windows + shuffle((i64)(key - layer.windows), lane);
    theirs.index = shuffle(index, lane);
    return theirs;
  }
  DEVICE char* vector(const Layer& layer, int side) const {
    return key + side * ELEMENT_BYTES * (layer.heads * layer.entry_size * KEY_DIM + index * (VALUE_DIM - KEY_DIM));
  }
  DEVICE float* scales(const Layer& layer) const {
    return (float*)(key + (layer.heads * layer.entry_size * (KEY_DIM + VALUE_DIM) + index * (8 - KEY_DIM)));
  }
};

// The mean and the gains of 4 channels from `first` on. Values have neither.
struct Centring {
  float mean[4] = {0, 0, 0, 0}, gain[4] = {1, 1, 1, 1};

  DEVICE Centring(const Layer& layer, int side, int head, int first) {
    if (side == VALUES) return;
    const float4* own = layer.key_centring + (head * KEY_DIM + first) / 2;
    spread(mean, load(own));
    spread(gain, load(own + 1));
  }
  // `power` / gain[i], where both are powers of two.
  DEVICE float over_gain(float power, int i) const {
    return __uint_as_float(__float_as_uint(power) + __float_as_uint(1.f) - __float_as_uint(gain[i]));
  }
};
DEVICE void spread(float (&to)[4], const uint2& pairs) {
  set_pair(to, 0, unpack<BF16>(pairs.x));
  set_pair(to, 1, unpack<BF16>(pairs.y));
}

constexpr int turns_of(int channels) { return ((KEY_DIM > VALUE_DIM ? KEY_DIM : VALUE_DIM) + channels - 1) / channels; }

// Call `body(at)` for this lane's runs of SIZE channels among the first `channels`, of which LANES lanes take turns.
// Every lane takes as many turns: after a loop that some leave early, CUDA 13.0's assembler may not rejoin the warp.
template <int SIZE, int LANES, class Body>
DEVICE void for_own_runs(int channels, Body body) {
#pragma unroll(LANES == 4 ? 4 : 2)
  for (int turn = 0; turn < turns_of(SIZE * LANES); turn++) {
    const int at = turn * LANES + lane_index() % LANES;
    if (at * SIZE < channels) body(at);
  }
}

// LANES neighbouring lanes store one 16-bit vector in the windows, if it is `wanted`. The whole warp must call this.
// A STAGED vector is in shared memory.
template <int LANES, bool STAGED = false>
DEVICE void store_in_window(const Layer& layer, WindowSlot slot, int side, int head, const char* from, bool wanted) {
  const int size = wanted ? dim_of(side) : 0;
  char* to = slot.vector(layer, side);
  auto read = [](const auto* run) { return STAGED ? *run : load(run); };
  if (!CODED) return for_own_runs<8, LANES>(size, [&](int at) { ((uint4*)to)[at] = read((const uint4*)from + at); });
  // Call `body(at, y)` for this lane's runs of 4 channels, centred. HELD runs are loaded together, with no branch
  // between them, and where those are all, they are not loaded again.
  constexpr int TURNS = turns_of(4 * LANES), HELD = TURNS < 8 ? TURNS : 8;
  constexpr bool EVEN = KEY_DIM == VALUE_DIM && KEY_DIM % (4 * LANES * HELD) == 0;
  uint2 given[HELD];
  auto for_centred = [&](bool again, auto body) {
#pragma unroll 1
    for (int first = 0; first < TURNS; first += HELD) {
      auto run = [&](int turn) { return (first + turn) * LANES + lane_index() % LANES; };
      if (!again || HELD < TURNS)
        UNROLLED(turn, HELD) given[turn] = 4 * run(turn) < size ? read((const uint2*)from + run(turn)) : uint2{0, 0};
      UNROLLED(turn, HELD) {
        const Centring centring(layer, EVEN || 4 * run(turn) < size ? side : VALUES, head, 4 * run(turn));
        float y[4];
        spread(y, given[turn]);
        UNROLLED(i, 4) y[i] = (y[i] - centring.mean[i]) * centring.gain[i];
        body(run(turn), y);
      }
    }
  };
  float peak = 0, poison = 0;
  for_centred(false, [&](int, const float (&y)[4]) {
    UNROLLED(i, 4) peak = fmaxf(peak, fabsf(y[i])), poison = fmaf(y[i], 0, poison);
  });
  // A NaN in the input makes the scale NaN. Its bits, as an integer, are above those of any peak.
  u32 most = __float_as_uint(fabsf(peak + poison));
  UNROLLED(i, LANES == 4 ? 2 : LANES == 8 ? 3 : 4) most = max(most, shuffle_xor(most, 1 << i));
  const float scale = __uint_as_float(most) * (1.f / TOP_CODE), per_scale = reciprocal(fmaxf(scale, TINY));
  if (wanted && lane_index() % LANES == 0) slot.scales(layer)[side] = scale;
  for_centred(true, [&](int at, const float (&y)[4]) {
    u32 codes[4];
    UNROLLED(i, 4) codes[i] = __float_as_uint(fmaf(y[i], per_scale, WHOLE + CODE_OFFSET));
    const u32 word = permute(permute(codes[0], codes[1], 0x40), permute(codes[2], codes[3], 0x40), 0x5410);
    if (4 * at < size) ((u32*)to)[at] = word;
  });
}

// A quad does the reverse.
DEVICE void load_from_window(const Layer& layer, WindowSlot slot, int side, int head, char* to) {
  const char* from = slot.vector(layer, side);
  const float scale = CODED ? slot.scales(layer)[side] : 1;
  if (!CODED)
    return for_own_runs<8, 4>(dim_of(side), [&](int at) { ((uint4*)to)[at] = load((const uint4*)from + at); });
  for_own_runs<4, 4>(dim_of(side), [&](int at) {
    const Centring centring(layer, side, head, 4 * at);
    const u32 codes = load((const u32*)from + at);
    float x[4];
    UNROLLED(i, 4)
      x[i] = fmaf((int)(codes >> 8 * i & 255) - CODE_OFFSET, scale * centring.over_gain(1, i), centring.mean[i]);
    ((uint2*)to)[at] = {pack<BF16>(x[0], x[1]), pack<BF16>(x[2], x[3])};
  });
}
