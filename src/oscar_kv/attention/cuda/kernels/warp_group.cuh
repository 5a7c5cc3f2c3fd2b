// A warp group rotates and quantizes 16 vectors together. Wide vectors need this, as they do not fit one warp's
// registers (write_warp.cuh). Decode uses it at every size, as it is the shorter code.
#pragma once
#include "packing.cuh"

constexpr int WG_WARPS = 4;
constexpr int WG_THREADS = 32 * WG_WARPS;

DEVICE int wg_warp() { return WIDE ? warp_index() : (u32)warp_index() % WG_WARPS; }
DEVICE void wg_barrier() { barrier<WG_THREADS>(WIDE ? 0 : 1); }

// `Fp16Vectors` in shared memory.
template <class S>
struct SharedFp16 {
  uint4 a[S::PAIRS][32];
  float exchange[4][WG_WARPS][8];  // four reductions across the warps, with a number for each quad
};

// `to_fp16` into shared memory. `read(n, r)` gives this lane's two channels of block n of its vector r. It may also add
// to sums[r], which is returned summed over the whole vector.
template <class S, class Read>
DEVICE void wg_to_fp16(SharedFp16<S>& memory, float (&unit)[2], float (&sums)[2], Read read) {
  constexpr int OWN = (S::PAIRS + WG_WARPS - 1) / WG_WARPS;
  const int warp = wg_warp(), lane = lane_index();
  auto exists = [&](int pair) { return S::PAIRS % WG_WARPS == 0 || warp * OWN + pair < S::PAIRS; };
  float x[2 * OWN][4];
  UNROLLED(n, 2 * OWN) {
    UNROLLED(r, 2) set_pair(x[n], r, exists(n / 2) ? read(2 * warp * OWN + n, r) : float2{0, 0});
  }
  UNROLLED(r, 2) {
    sums[r] = quad_sum(sums[r]);
    if (lane % 4 == 0) memory.exchange[r][warp][lane / 4] = sums[r];
  }
  int entry = 2;
  const auto fp16 = to_fp16(x, [&](float peak) {
    if (lane % 4 == 0) memory.exchange[entry][warp][lane / 4] = peak;
    wg_barrier();
    UNROLLED(other, WG_WARPS) peak = fmaxf(peak, memory.exchange[entry][other][lane / 4]);
    entry++;
    return peak;
  });
  UNROLLED(r, 2) {
    unit[r] = fp16.unit[r];
    sums[r] = 0;
    UNROLLED(other, WG_WARPS) sums[r] += memory.exchange[r][other][lane / 4];
  }
  UNROLLED(pair, OWN) {
    const u32(&a)[4] = fp16.a[pair];
    if (exists(pair)) memory.a[warp * OWN + pair][lane] = {a[0], a[1], a[2], a[3]};
  }
  wg_barrier();
}

// This thread block is number `index` of `count` that share the columns of a matrix product.
struct Slice {
  int index, count;
};
#define EACH_OWN_PAIR(pair, S, slice) \
  for (int pair = WG_WARPS * slice.index + wg_warp(); pair < S::PAIRS; pair += WG_WARPS * slice.count)

template <class S>
DEVICE void prefetch_slice(const Matrix& matrix, int head, Slice slice) {
  if (!matrix.fragments) return;
  EACH_OWN_PAIR(pair, S, slice) prefetch(fragments_of<S>(matrix, head) + pair * S::PAIRS * 32, S::PAIRS * 512);
}

// x·matrix. `use(pair, y)` gets 16 channels at a time, as from `multiply`.
template <class S, class Use>
DEVICE void wg_multiply(const SharedFp16<S>& x, const Matrix& matrix, int head, Slice slice, Use use) {
  constexpr int AT_ONCE = S::PAIRS < 16 ? S::PAIRS : 16;
  const int lane = lane_index();
  EACH_OWN_PAIR(pair, S, slice) {
    float y[2][4] = {};
    if (matrix.fragments) {
      const uint4* own = fragments_of<S>(matrix, head) + pair * S::PAIRS * 32 + lane;
      uint4 columns[AT_ONCE];
      UNROLLED(k, AT_ONCE) columns[k] = load(own + 32 * k);
      UNROLLED(k, S::PAIRS) {
        const uint4 a = x.a[k][lane];
        accumulate(y[0], y[1], {a.x, a.y, a.z, a.w}, columns[k % AT_ONCE]);
        if (k + AT_ONCE < S::PAIRS) columns[k % AT_ONCE] = load(own + 32 * (k + AT_ONCE));
      }
    } else {
      UNROLLED(i, 4) set_pair(y[i / 2], i % 2, unpack<false>(((const u32*)&x.a[pair][lane])[i]));
    }
    use(pair, y);
  }
}

// Load this lane's two channels of block n of a 16-bit vector.
DEVICE float2 channels_of(const char* vector, int n, bool wanted) {
  return unpack<BF16>(wanted ? load((const u32*)vector + 4 * n + lane_index() % 4) : 0);
}

// Rotate the vectors into `to`, a Packing's `vectors` in shared or global memory. token[r] is the input index of a
// quad's vector r. They are left divided by `unit`, which is NaN for an input that is not finite.
template <class S>
DEVICE void wg_rotate(SharedFp16<S>& memory, float4 (*to)[32], float (&unit)[2], const Side& side, const Tokens& input,
                      int head, const int (&token)[2], const bool (&used)[2], Slice slice) {
  float poison[2] = {};
  wg_to_fp16(memory, unit, poison, [&](int n, int r) {
    const float2 x = channels_of(vector_of(input, token[r], head), n, used[r]), mean = mean_at<S>(side, head, n);
    poison[r] = fmaf(x.x, 0, fmaf(x.y, 0, poison[r]));
    return float2{x.x - mean.x, x.y - mean.y};
  });
  UNROLLED(r, 2) unit[r] = unit[r] * side.forward.unit + poison[r];
  wg_multiply(memory, side.forward, head, slice, [&](int pair, const float (&y)[2][4]) {
    UNROLLED(half, 2) to[2 * pair + half][lane_index()] = {y[half][0], y[half][1], y[half][2], y[half][3]};
  });
}

// Error feedback, with the pairs going to the warps round-robin. While one warp quantizes, each other one adds a third
// of the earlier errors to its own next pair: those of the latest pair, and of every third before that.
template <class S>
DEVICE Scales<S> wg_round_feedback(Packing<S>& memory, const float (&unit)[2], const Feedback& feedback, float top) {
  constexpr int OTHERS = WG_WARPS - 1, MOST = (S::PAIRS + OTHERS - 1) / OTHERS;
  Scales<S> result = {};
  auto block = [&](int n) { return memory.vectors[n][lane_index()]; };
  const Steps<S> steps = choose_steps(result, block, unit, feedback.step);
  int own = wg_warp();
  Pair<S> pair(min(own, S::PAIRS - 1), memory, steps, feedback, top);
  u32 across = load(columns_to(feedback, pair.index) + 32 * pair.index).z;
  uint4 columns[MOST] = {};  // loaded one iteration ahead
  auto takes = [&](int iter, int i) { return own < S::PAIRS && iter > OTHERS * i && (i == 0 || iter < own); };
  wg_barrier();
#pragma unroll 1
  for (int iter = 0; iter < S::PAIRS; iter++) {
    UNROLLED(i, MOST) {
      if (!takes(iter, i)) break;
      pair.take_errors(memory, iter - 1 - OTHERS * i, columns[i]);
    }
    const bool rounds = iter == own;
    if (rounds) own += WG_WARPS;
    UNROLLED(i, MOST) {
      if (takes(iter + 1, i)) columns[i] = load(columns_to(feedback, own) + 32 * (iter - OTHERS * i));
    }
    if (rounds) pair.round(memory, across, top);
    wg_barrier();
    if (!rounds || own >= S::PAIRS) continue;
    pair = Pair<S>(own, memory, steps, feedback, top);
    across = load(columns_to(feedback, own) + 32 * own).z;
  }
  return result;
}

// Quantize the rotated vectors and store them.
template <class S>
DEVICE void wg_write_codes(Packing<S>& memory, const float (&unit)[2], const Layer& layer, int side, int head,
                           const bool (&used)[2], const int (&slot)[2]) {
  const float top = top_code(layer, side, head);
  Scales<S> scales = {};
  wg_barrier();
  if (ROUNDING == FEEDBACK)
    scales = wg_round_feedback(memory, unit, feedback_of<S>(layer.sides[side], head), top);
  else if (wg_warp() == 0)
    scales = round_to_range(memory, unit, layer.sides[side], top);
  wg_barrier();
  store_codes<WG_WARPS>(memory.codes, widths_of(layer, head).of(side), scales, layer, side, head, used, slot,
                        wg_warp());
}
