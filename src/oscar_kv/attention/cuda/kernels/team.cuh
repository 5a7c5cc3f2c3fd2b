// A team of warps rotates and packs sixteen vectors: wide ones, which are too much for one warp's registers, and those
// of every decode step, for which this is the shortest code. The team is a block of four warps, or decode.cu's last.
#pragma once
#include "packing.cuh"

constexpr int TEAM_WARPS = 4;
constexpr int TEAM_THREADS = 32 * TEAM_WARPS;

DEVICE int member_index() { return WIDE ? warp_index() : (u32)warp_index() % TEAM_WARPS; }
DEVICE void team_barrier() { barrier<TEAM_THREADS>(WIDE ? 0 : 1); }

// `Narrow` in shared memory.
template <class S>
struct Narrowed {
  uint4 a[S::PAIRS][32];
  float notes[4][TEAM_WARPS][8];  // each is written once, and has a number for each quad
};

// `read(n, r)` gives this lane's two channels of block n in its vector r. It may add to sums[r], which end as the
// sums over whole vectors.
template <class S, class Read>
DEVICE void narrow_together(Narrowed<S>& memory, float (&unit)[2], float (&sums)[2], Read read) {
  constexpr int OWN = (S::PAIRS + TEAM_WARPS - 1) / TEAM_WARPS;
  const int warp = member_index(), lane = lane_index();
  auto exists = [&](int pair) { return S::PAIRS % TEAM_WARPS == 0 || warp * OWN + pair < S::PAIRS; };
  float x[2 * OWN][4];
  UNROLLED(n, 2 * OWN) {
    UNROLLED(r, 2) set_pair(x[n], r, exists(n / 2) ? read(2 * warp * OWN + n, r) : float2{0, 0});
  }
  UNROLLED(r, 2) {
    sums[r] = quad_sum(sums[r]);
    if (lane % 4 == 0) memory.notes[r][warp][lane / 4] = sums[r];
  }
  int note = 2;
  const auto narrowed = narrow(x, [&](float peak) {
    if (lane % 4 == 0) memory.notes[note][warp][lane / 4] = peak;
    team_barrier();
    UNROLLED(other, TEAM_WARPS) peak = fmaxf(peak, memory.notes[note][other][lane / 4]);
    note++;
    return peak;
  });
  UNROLLED(r, 2) {
    unit[r] = narrowed.unit[r];
    sums[r] = 0;
    UNROLLED(other, TEAM_WARPS) sums[r] += memory.notes[r][other][lane / 4];
  }
  UNROLLED(pair, OWN) {
    const u32(&a)[4] = narrowed.a[pair];
    if (exists(pair)) memory.a[warp * OWN + pair][lane] = {a[0], a[1], a[2], a[3]};
  }
  team_barrier();
}

// One of `count` blocks that share the columns of a product.
struct Slice {
  int index, count;
};
#define EACH_OWN_PAIR(pair, S, slice) \
  for (int pair = TEAM_WARPS * slice.index + member_index(); pair < S::PAIRS; pair += TEAM_WARPS * slice.count)

template <class S>
DEVICE void prefetch_slice(const Matrix& matrix, int head, Slice slice) {
  if (!matrix.fragments) return;
  EACH_OWN_PAIR(pair, S, slice) prefetch(fragments_of<S>(matrix, head) + pair * S::PAIRS * 32, S::PAIRS * 512);
}

// `use(pair, y)` gets two blocks of the product at a time, as from `multiply`.
template <class S, class Use>
DEVICE void multiply_together(const Narrowed<S>& x, const Matrix& matrix, int head, Slice slice, Use use) {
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

// This lane's two channels of block n in a 16-bit vector.
DEVICE float2 channels_of(const char* vector, int n, bool wanted) {
  return unpack<BF16>(wanted ? load((const u32*)vector + 4 * n + lane_index() % 4) : 0);
}

// Like `rotate_vectors`. `to` is a Packing's `vectors`, in shared or global memory.
template <class S>
DEVICE void rotate_tokens(Narrowed<S>& memory, float4 (*to)[32], float (&unit)[2], const Side& side,
                          const Tokens& input, int head, const int (&token)[2], const bool (&used)[2], Slice slice) {
  float poison[2] = {};
  narrow_together(memory, unit, poison, [&](int n, int r) {
    const float2 x = channels_of(vector_of(input, token[r], head), n, used[r]), mean = mean_at<S>(side, head, n);
    poison[r] = fmaf(x.x, 0, fmaf(x.y, 0, poison[r]));
    return float2{x.x - mean.x, x.y - mean.y};
  });
  UNROLLED(r, 2) unit[r] = unit[r] * side.forward.unit + poison[r];
  multiply_together(memory, side.forward, head, slice, [&](int pair, const float (&y)[2][4]) {
    UNROLLED(half, 2) to[2 * pair + half][lane_index()] = {y[half][0], y[half][1], y[half][2], y[half][3]};
  });
}

// The warps take the pairs in turn. While one rounds, each of the others takes a third of the earlier errors to its
// next pair: those of the pair before, and of every third below that.
template <class S>
DEVICE Scales<S> round_in_turns(Packing<S>& memory, const float (&unit)[2], const Feedback& feedback, float top) {
  constexpr int OTHERS = TEAM_WARPS - 1, MOST = (S::PAIRS + OTHERS - 1) / OTHERS;
  Scales<S> result = {};
  const Steps<S> steps = choose_steps(result, memory, unit, feedback.step);
  int own = member_index();
  Pair<S> pair(min(own, S::PAIRS - 1), memory, steps, feedback, top);
  u32 across = load(columns_to(feedback, pair.index) + 32 * pair.index).z;
  uint4 columns[MOST] = {};  // loaded a turn ahead
  auto takes = [&](int turn, int i) { return own < S::PAIRS && turn > OTHERS * i && (i == 0 || turn < own); };
  team_barrier();
#pragma unroll 1
  for (int turn = 0; turn < S::PAIRS; turn++) {
    UNROLLED(i, MOST) {
      if (!takes(turn, i)) break;
      pair.take_errors(memory, turn - 1 - OTHERS * i, columns[i]);
    }
    const bool rounds = turn == own;
    if (rounds) own += TEAM_WARPS;
    UNROLLED(i, MOST) {
      if (takes(turn + 1, i)) columns[i] = load(columns_to(feedback, own) + 32 * (turn - OTHERS * i));
    }
    if (rounds) pair.round(memory, across, top);
    team_barrier();
    if (!rounds || own >= S::PAIRS) continue;
    pair = Pair<S>(own, memory, steps, feedback, top);
    across = load(columns_to(feedback, own) + 32 * own).z;
  }
  return result;
}

// Like `write_codes`.
template <class S>
DEVICE void write_codes_together(Packing<S>& memory, const float (&unit)[2], const Layer& layer, int side, int head,
                                 const bool (&used)[2], const int (&slot)[2]) {
  const float top = top_code(layer, side, head);
  Scales<S> scales = {};
  team_barrier();
  if (ROUNDING == FEEDBACK)
    scales = round_in_turns(memory, unit, feedback_of<S>(layer.sides[side], head), top);
  else if (member_index() == 0)
    scales = round_to_range(memory, unit, layer.sides[side], top);
  team_barrier();
  store_codes<TEAM_WARPS>(memory, scales, layer, side, head, used, slot, member_index());
}
