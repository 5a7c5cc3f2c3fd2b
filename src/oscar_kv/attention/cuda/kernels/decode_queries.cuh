// Decode's queries as integers: the B operand of the products with the keys' codes.
//
// A query takes QUERY_BYTES columns, one for each byte of its channels, and its weights take WEIGHT_BYTES. A lane has
// two columns of each tile of 8. Taken in a row, they are the bytes of query t, lowest first, then of query 4 + t, and
// so on. So a query's bytes meet in one lane.
#pragma once
#include "smem_page.cuh"
#include "split_kv.cuh"
#include "warp_group.cuh"

constexpr int QUERY_BYTES = 2;
constexpr int WEIGHT_TILES = (QUERIES * WEIGHT_BYTES + 7) / 8;
constexpr int OWN = 2 * WEIGHT_TILES / WEIGHT_BYTES;  // queries in a lane
constexpr int SCORE_TILES = OWN * QUERY_BYTES / 2;
constexpr int SCORED_SIDES = 1 + MLA;  // the sides that queries multiply

DEVICE int own_query(int i) { return 4 * i + lane_index() % 4; }
// In a result whose queries take BYTES columns: row g + 8r, for one byte of this lane's query i.
template <int BYTES, class T, int TILES>
DEVICE T& entry(T (&result)[TILES][4], int i, int byte, int r) {
  return result[(BYTES * i + byte) / 2][2 * r + (BYTES * i + byte) % 2];
}

// A query in the stored basis, as `decode_rotate` writes it.
struct alignas(16) RotatedQuery {
  u16 channels[QUERY_DIM];  // fp16
  float unit[2], bias[2];   // by side: what converts a dot product to a score, and q·mean, which adds to every score
};

// A warp group rotates the channels of 16 queries that multiply one side. This quad's query r is at `vector(r)` and
// goes to to[8r], if it `exists(r)`.
template <class S, class Vector, class Exists>
DEVICE void wg_rotate_queries(const Decode& args, RotatedQuery* to, int side, int head, Slice slice, Vector vector,
                              Exists exists) {
  const Side& codec = args.layer.sides[side];
  const int t = lane_index() % 4, offset = side == KEYS ? LATENT_DIM : 0;
  SharedFp16<S>& memory = *(SharedFp16<S>*)shared_memory();
  float unit[2], dot[2] = {};
  wg_to_fp16(memory, unit, dot, [&](int n, int r) {
    const float2 x = channels_of(vector(r) + 2 * offset, n, exists(r)), mean = mean_at<S>(codec, head, n);
    dot[r] += x.x * mean.x + x.y * mean.y;
    return x;
  });
  UNROLLED(r, 2) {
    if (!exists(r) || t || threadIdx.x >= 32 || slice.index) continue;
    to[8 * r].unit[side] = unit[r] * (codec.query.unit * MATRIX_GAIN * args.scoring.scale);
    to[8 * r].bias[side] = dot[r] * args.scoring.scale;
  }
  wg_multiply(memory, codec.query, head, slice, [&](int pair, const float (&y)[2][4]) {
    UNROLLED(r, 2) {
      u32* own = (u32*)(to[8 * r].channels + offset + 16 * pair) + t;
      UNROLLED(half, 2)
        if (exists(r)) own[4 * half] = pack<false>(y[half][2 * r] / MATRIX_GAIN, y[half][2 * r + 1] / MATRIX_GAIN);
    }
  });
}

// What turns integer products into scores, by query.
struct QueryFactors {
  float unit[SCORED_SIDES][4 * OWN], bias[4 * OWN];
  float sums[CENTRED ? Key::GROUPS + MLA * Value::GROUPS : 1][4 * OWN];  // of a group's channels, for its centre
};

// A warp rounds one tile of the queries' channels on one side, with a step for each query. `keep(strip, word)` gets
// column g's bytes for channels 4t to 4t + 3 of a strip. `Codes` gives only the strips' order, and `bits` the width.
template <int SIDE, class S, class Codes, class Keep>
DEVICE void quantize_queries(Codes, QueryFactors& factors, const RotatedQuery* queries, int tile, int bits, Keep keep) {
  constexpr float LEVELS = 127 * 257;
  const int g = lane_index() / 4, t = lane_index() % 4, byte = g % QUERY_BYTES;
  const int query = 4 * tile + g / 2;
  const RotatedQuery& from = queries[min(query, QUERIES - 1)];
  const u16* own = from.channels + (SIDE == KEYS ? LATENT_DIM : 0) + 4 * t;
  uint2 pairs[Codes::STRIPS];
  UNROLLED(s, Codes::STRIPS)
    pairs[s] = 16 * Codes::plane(s) + 4 * t < Codes::BYTES ? *(const uint2*)(own + Codes::channel(s)) : uint2{};
  const float unit = from.unit[SIDE], bias = from.bias[KEYS] + (MLA ? from.bias[VALUES] : 0);
  auto channel = [&](int s, int e) {
    const float2 pair = unpack<false>(e < 2 ? pairs[s].x : pairs[s].y);
    return e % 2 ? pair.y : pair.x;
  };

  float peaks[4] = {0x1p-24f};
  UNROLLED(s, Codes::STRIPS) {
    UNROLLED(e, 4) peaks[e] = fmaxf(peaks[e], fabsf(channel(s, e)));
  }
  const float peak = quad_max(fmaxf(fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3])));
  const float gain = LEVELS * reciprocal(peak);
  const float whole = WHOLE + 128 * byte;  // the low byte is signed, so the high one is rounded to the nearest
  float sums[S::GROUPS] = {};
  UNROLLED(s, Codes::STRIPS) {
    u32 x[4];
    UNROLLED(e, 4) x[e] = __float_as_uint(fmaf(channel(s, e), gain, whole));
    UNROLLED(e, 4) sums[Codes::group(s)] += channel(s, e);
    const u32 picks = 0x40 + 0x11 * byte;
    keep(s, permute(permute(x[0], x[1], picks), permute(x[2], x[3], picks), 0x5410));
  }

  const float lift = 256 >> bits;  // of `signed_codes`
  UNROLLED(group, S::GROUPS * CENTRED) {
    const float sum = quad_sum(sums[group]);
    if (t + byte == 0) factors.sums[SIDE * Key::GROUPS + group][query] = sum * gain * lift;
  }
  if (t + byte) return;
  factors.unit[SIDE][query] = unit * reciprocal(gain * lift);
  if (SIDE == KEYS) factors.bias[query] = bias;
}
