// Decode's online softmax over pages of codes, with integer weights.
//
// A token's weight, times its value's scale, is rounded to WEIGHT_BYTES against the largest of its page. So a page that
// weighs little keeps its precision, however long the history. The running sums are floats, rescaled to each page's
// units as its integer sums are added.
#pragma once
#include "decode_queries.cuh"

constexpr float WEIGHT_LEVELS = (1 << 8 * WEIGHT_BYTES) - 1;
constexpr float FAINTEST = 24;   // bits below the largest logit so far, past which a page is rounded more coarsely
constexpr int TOTAL_GAIN = 128;  // of the weights' totals, whose rounding the middle code would magnify

// A page's sums are below 2^24, and are read as floats. This gives a sum in weights.
DEVICE float in_weights(float sum) { return sum * BOOST * (SUM_UNIT / WEIGHT_LEVELS); }

typedef float Rows[OWN][2];  // [i][r]: row g + 8r of 16 tokens or channels, for this lane's query i
typedef int PageSums[WEIGHT_TILES][4];

// A warp masks those of `count` tokens that are outside [begin, end), whose scales may be anything, even NaN. A scale
// of -LEAST_SCALE gives a logit of minus infinity.
DEVICE void mask_tokens(TokenScales* scales, int count, int begin, int end) {
  if (begin <= 0 && end >= count) return;
#pragma unroll 1
  for (int token = lane_index(); token < count; token += 32) {
    if (token >= begin && token < end) continue;
    UNROLLED(i, TOKEN_SCALES) ((u16*)(scales + token))[i] = __float_as_uint(-LEAST_SCALE) >> 16;
  }
  fence_async();  // TMA may bring the next page here
  sync_warp();
}

// The softmax keeps one number for each query in one lane: row g has that of own query g % SPREAD.
constexpr int SPREAD = OWN > 4 ? 8 : OWN > 2 ? 4 : OWN;
DEVICE float of_query(float x, int i) { return OWN == 1 ? x : shuffle(x, own_query(i)); }
// Each query's largest logit in the warp, so spread. In a round, a lane hands half of its queries to another.
template <int N>
DEVICE float largest_logit(const Rows (&logits)[N]) {
  float best[SPREAD];
  UNROLLED(i, SPREAD) {
    auto both = [&](int n) { return fmaxf(logits[n][i % OWN][0], logits[n][i % OWN][1]); };
    UNROLLED(n, N) best[i] = n ? fmaxf(best[i], both(n)) : both(n);
  }
  UNROLLED(round, 3) {
    const int half = SPREAD >> (round + 1), distance = half ? 4 * half : 4 << round;
    const bool upper = lane_index() & distance;
    UNROLLED(i, half ? half : 1) {
      const float given = upper ? best[i] : best[i + half], kept = upper ? best[i + half] : best[i];
      best[i] = fmaxf(kept, shuffle_xor(given, distance));
    }
  }
  return best[0];
}

// This quad's two tokens of 16.
struct OwnTokens {
  const TokenScales* scales;  // of the 16
  float inverse[2];           // of the largest of the value's scales

  DEVICE const TokenScales& of(int r) const { return scales[lane_index() / 4 + 8 * r]; }

  // Turn products into logits: a score plus log2 of that scale.
  DEVICE void to_logits(Rows& x, const float (&unit)[OWN], const QueryFactors& factors, const Scoring& scoring) {
    UNROLLED(r, 2) {
      float largest = of(r).scale(VALUES, 0);
      UNROLLED(group, Value::GROUPS - 1) largest = fmaxf(largest, of(r).scale(VALUES, group + 1));
      inverse[r] = reciprocal(fabsf(largest) + LEAST_SCALE);
      const float log = log2_fast(largest + LEAST_SCALE);
      UNROLLED(i, OWN) {
        x[i][r] = SOFTCAP ? soft_cap(scoring, fmaf(x[i][r], unit[i], factors.bias[own_query(i)])) + log
                          : fmaf(x[i][r], unit[i], log);
      }
    }
  }

  // One tile of a group's weights as bytes. Once transposed, a column has tokens 0, 8, 1, 9 and so on.
  DEVICE u32 quantize(const Rows& weights, int group, int tile) const {
    auto rounded = [&](int i, int r) {
      const float share = Value::GROUPS == 1 ? 1 : of(r).scale(VALUES, group) * inverse[r];
      return __float_as_uint(fmaf(weights[i][r], share * WEIGHT_LEVELS, WHOLE));
    };
    if (WEIGHT_BYTES == 2) return permute(rounded(tile, 0), rounded(tile, 1), 0x5140);
    auto both = [&](int i) { return rounded(i, 0) + 256 * rounded(i, 1); };
    return permute(both(2 * tile), both(2 * tile + 1), 0x5410);
  }
};

// The A operand whose product with a group's weights has their total in row `group`.
DEVICE void select_row(u32 (&a)[4], int group) {
  UNROLLED(i, 4)
    a[i] = 8 * (i % 2) < Value::GROUPS && lane_index() / 4 + i % 2 * 8 == group ? TOTAL_GAIN * 0x01010101u : 0;
}

// One warp's state. It has STRIPS strips of the channels, in the stored basis.
template <int STRIPS>
struct Softmax {
  static constexpr int GROUP_ROWS = Value::GROUPS > 8 ? 2 : 1;
  Rows sums[STRIPS] = {};
  Rows totals = {};                     // of the weights as rounded, so that the middle code cancels; rows are groups
  float centres[WEIGHT_TILES][4] = {};  // their weighted sum; rows are groups
  float peak = LOG_ZERO;                // the largest logit so far, spread
  float reference = LOG_ZERO;           // the logit whose weight is 1, spread
  float row_sum[OWN] = {};              // this lane's part
  float decay[OWN];                     // from the last page's units to this one's; it may exceed 1

  // Turn N times 16 tokens' logits into weights, and add them to the row sums. `largest` is the page's, and weighs 1.
  template <int N>
  DEVICE void exponentiate(Rows (&x)[N], const OwnTokens (&tokens)[N], float largest) {
    const float last = reference;
    reference = fmaxf(largest, peak - FAINTEST);
    peak = fmaxf(largest, peak);
    const float own_decay = exp2_fast(last - reference);
    UNROLLED(i, OWN) {
      const float top = of_query(reference, i);
      decay[i] = of_query(own_decay, i);
      row_sum[i] *= decay[i];
      UNROLLED(n, 2 * N) {
        x[n / 2][i][n % 2] = exp2_fast(x[n / 2][i][n % 2] - top);
        row_sum[i] = fmaf(x[n / 2][i][n % 2], tokens[n / 2].inverse[n % 2], row_sum[i]);
      }
      UNROLLED(r, CENTRED * GROUP_ROWS) entry<WEIGHT_BYTES>(centres, i, 0, r) *= decay[i];
    }
    UNROLLED(n, N * CENTRED) add_centres(x[n], tokens[n]);
  }

  // centres [groups, queries] += their centres [groups, tokens] · weights [tokens, queries], in bf16.
  DEVICE void add_centres(const Rows& weights, const OwnTokens& tokens) {
    u32 a[4];
    UNROLLED(i, 4) {
      const int group = lane_index() / 4 + i % 2 * 8, token = lane_index() % 4 * 2 + i / 2 * 8;
      const u16* own = (const u16*)(tokens.scales + token) + scale_index(VALUES, group) + 1;
      a[i] = group < Value::GROUPS ? own[0] | (u32)own[TOKEN_SCALES] << 16 : 0;
    }
    UNROLLED(tile, WEIGHT_TILES) {
      auto weight = [&](int i, int r) { return weights[i][r] * tokens.inverse[r]; };
      auto b = [&](int r) {
        return transpose(pack<true>(weight(2 * tile / WEIGHT_BYTES, r), weight((2 * tile + 1) / WEIGHT_BYTES, r)));
      };
      mma<true>(centres[tile], a[0], a[1], a[2], a[3], b(0), b(1));
    }
  }

  DEVICE void add(Rows& to, PageSums& page, int rows = 2) const {
    UNROLLED(i, OWN) {
      UNROLLED(r, rows) {
        auto sum = [&](int byte) { return __uint_as_float(entry<WEIGHT_BYTES>(page, i, byte, r)); };
        to[i][r] = fmaf(to[i][r], decay[i], WEIGHT_BYTES == 2 ? fmaf(sum(1), 256, sum(0)) : sum(0));
      }
    }
  }
  DEVICE void add_totals(PageSums& page) { add(totals, page, GROUP_ROWS); }

  // What the middle code and the centres add to every channel of group g + 8r.
  DEVICE float offset(int i, int r, float middle) {
    return in_weights(totals[i][r]) * (-middle / TOTAL_GAIN) + (CENTRED ? entry<WEIGHT_BYTES>(centres, i, 0, r) : 0);
  }
};
