// 16 vectors in a warp's registers, and their product with a rotation matrix on the tensor cores.
#pragma once
#include "layout.cuh"

// x[n][2r + e] is channel 8n + 2t + e of vector g + 8r: the layout of mma's result. So the four lanes of a quad hold
// two vectors between them.
template <class S>
using Vectors = float[S::BLOCKS][4];

DEVICE float quad_sum(float x) {
  x += shuffle_xor(x, 1);
  return x + shuffle_xor(x, 2);
}
DEVICE float quad_max(float x) {
  x = fmaxf(x, shuffle_xor(x, 1));
  return fmaxf(x, shuffle_xor(x, 2));
}
// The sum over the eight lanes that hold the same columns of a product.
DEVICE float sum_over_tokens(float x) {
  UNROLLED(i, 3) x += shuffle_xor(x, 4 << i);
  return x;
}

DEVICE void set_pair(float (&block)[4], int r, float2 pair) {
  block[2 * r] = pair.x;
  block[2 * r + 1] = pair.y;
}
DEVICE void spread(float (&to)[4], const float4& from) {
  set_pair(to, 0, {from.x, from.y});
  set_pair(to, 1, {from.z, from.w});
}

template <class S>
DEVICE float2 mean_at(const Side& side, int head, int block) {
  return side.mean ? load((const float2*)(side.mean + head * S::DIM) + lane_index() % 4 + 4 * block) : float2{0, 0};
}
// Vector r's dot product with the side's mean. `x` holds the blocks from `first` on.
template <class S, int BLOCKS>
DEVICE float dot_with_mean(const float (&x)[BLOCKS][4], int r, const Side& side, int head, int first = 0) {
  float dot = 0;
  if (side.mean) {
    UNROLLED(n, BLOCKS) {
      const float2 mean = mean_at<S>(side, head, first + n);
      dot += mean.x * x[n][2 * r] + mean.y * x[n][2 * r + 1];
    }
  }
  return quad_sum(dot);
}
// NaN if this lane's part of vector r is not finite, and else 0.
template <int BLOCKS>
DEVICE float poison_of(const float (&x)[BLOCKS][4], int r) {
  float poison = 0;
  UNROLLED(n, BLOCKS) poison = fmaf(x[n][2 * r], 0, fmaf(x[n][2 * r + 1], 0, poison));
  return poison;
}

// Vectors as fp16 mma fragments, each divided by a power of two, `unit`, that puts its largest magnitude in [2^13,
// 2^14). So no finite input overflows, and the product is more precise than in bf16.
template <int PAIRS>
struct Fp16Vectors {
  u32 a[PAIRS][4];
  float unit[2];
};
// Where `x` is only some of the channels, `whole` turns their largest magnitude into that of the whole vector.
template <int BLOCKS, class Whole>
DEVICE Fp16Vectors<BLOCKS / 2> to_fp16(const float (&x)[BLOCKS][4], Whole whole) {
  Fp16Vectors<BLOCKS / 2> result;
  UNROLLED(r, 2) {
    float peak = 1e-20f;
    UNROLLED(n, BLOCKS) peak = fmaxf(peak, fmaxf(fabsf(x[n][2 * r]), fabsf(x[n][2 * r + 1])));
    const u32 exponent = (__float_as_uint(whole(quad_max(peak))) >> 23) - 13;
    const float shrink = __uint_as_float((254 - exponent) << 23);
    result.unit[r] = __uint_as_float(exponent << 23);
    UNROLLED(n, BLOCKS) result.a[n / 2][n % 2 * 2 + r] = pack<false>(x[n][2 * r] * shrink, x[n][2 * r + 1] * shrink);
  }
  return result;
}
template <int BLOCKS>
DEVICE Fp16Vectors<BLOCKS / 2> to_fp16(const float (&x)[BLOCKS][4]) {
  return to_fp16(x, [](float peak) { return peak; });
}

// 16 columns of a matrix, as mma fragments. It is scaled so that no column's magnitudes sum to more than MATRIX_GAIN.
constexpr float MATRIX_GAIN = 256;
template <class S>
struct Columns {
  uint4 b[S::PAIRS];
};
template <class S>
DEVICE const uint4* fragments_of(const Matrix& matrix, int head) {
  return matrix.fragments + head * S::PAIRS * S::PAIRS * 32;
}
template <class S>
DEVICE Columns<S> load_columns(const Matrix& matrix, int head, int pair) {
  Columns<S> result;
  UNROLLED(k, S::PAIRS) result.b[k] = load(fragments_of<S>(matrix, head) + (pair * S::PAIRS + k) * 32 + lane_index());
  return result;
}
template <class S>
DEVICE void prefetch_matrix(const Matrix& matrix, int head) {
  if (matrix.fragments) prefetch(fragments_of<S>(matrix, head), S::DIM * S::DIM * 2);
}
template <class S>
DEVICE void prefetch_mean(const Side& side, int head) {
  if (side.mean) prefetch(side.mean + head * S::DIM, S::DIM * 4);
}

DEVICE void accumulate(float (&low)[4], float (&high)[4], const u32 (&a)[4], const uint4& b) {
  mma<false>(low, a[0], a[1], a[2], a[3], b.x, b.y);
  mma<false>(high, a[0], a[1], a[2], a[3], b.z, b.w);
}
// 16 channels of x·matrix, in units of x.unit·matrix.unit.
template <class S>
DEVICE void multiply(float (&low)[4], float (&high)[4], const Fp16Vectors<S::PAIRS>& x, const Columns<S>& columns) {
  UNROLLED(i, 4) low[i] = high[i] = 0;
  UNROLLED(k, S::PAIRS) accumulate(low, high, x.a[k], columns.b[k]);
}
