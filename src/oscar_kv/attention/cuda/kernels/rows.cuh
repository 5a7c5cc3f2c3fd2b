// Sixteen rows in a warp's registers, and their product with a matrix on the tensor cores.
#pragma once
#include "layout.cuh"

constexpr int BLOCKS = DIM / 8, PAIRS = DIM / 16;

// x[n][2r + e] is channel 8n + 2t + e of row g + 8r: the layout of mma's result.
typedef float Rows[BLOCKS][4];

DEVICE float quad_sum(float x) { x += shuffle_xor(x, 1); return x + shuffle_xor(x, 2); }
DEVICE float quad_max(float x) { x = fmaxf(x, shuffle_xor(x, 1)); return fmaxf(x, shuffle_xor(x, 2)); }

// Row r of this lane, from 16-bit memory; zeros where it is not wanted.
DEVICE void load_row(Rows& x, int r, const char* row, bool wanted) {
  const u32* own = (const u32*)row + lane_index() % 4;
  UNROLLED(n, BLOCKS) {
    const float2 both = unpack<BF16>(wanted ? load(own + 4 * n) : 0);
    x[n][2 * r] = both.x, x[n][2 * r + 1] = both.y;
  }
}

DEVICE float2 mean_at(const Side& side, int head, int block) {
  return side.mean ? load((const float2*)(side.mean + head * DIM) + lane_index() % 4 + 4 * block) : float2{0, 0};
}
DEVICE float dot_with_mean(const Rows& x, int r, const Side& side, int head) {
  float dot = 0;
  if (side.mean) UNROLLED(n, BLOCKS) {
    const float2 mean = mean_at(side, head, n);
    dot += mean.x * x[n][2 * r] + mean.y * x[n][2 * r + 1];
  }
  return quad_sum(dot);
}

// Rows in fp16, each divided by a power of two, `unit`, that puts its peak in [2^13, 2^14). So no finite input
// overflows, and a product is more precise than one in bf16.
struct Narrow {
  u32 a[PAIRS][4];
  float unit[2];
};
DEVICE Narrow narrow(const Rows& x) {
  Narrow result;
  UNROLLED(r, 2) {
    float peak = 1e-20f;
    UNROLLED(n, BLOCKS) peak = fmaxf(peak, fmaxf(fabsf(x[n][2 * r]), fabsf(x[n][2 * r + 1])));
    const u32 exponent = (__float_as_uint(quad_max(peak)) >> 23) - 13;
    const float shrink = __uint_as_float((254 - exponent) << 23);
    result.unit[r] = __uint_as_float(exponent << 23);
    UNROLLED(n, BLOCKS) result.a[n / 2][n % 2 * 2 + r] = pack<false>(x[n][2 * r] * shrink, x[n][2 * r + 1] * shrink);
  }
  return result;
}

// Sixteen columns of a matrix. No column's magnitudes sum to more than MATRIX_GAIN.
constexpr float MATRIX_GAIN = 256;
struct Columns {
  uint4 b[PAIRS];
};
DEVICE const uint4* columns_at(const uint4* fragments, int head, int pair) {
  return fragments + (head * PAIRS + pair) * PAIRS * 32 + lane_index();
}
DEVICE Columns load_columns(const Matrix& matrix, int head, int pair) {
  Columns result;
  UNROLLED(k, PAIRS) result.b[k] = load(columns_at(matrix.fragments, head, pair) + k * 32);
  return result;
}
DEVICE void accumulate(float (&low)[4], float (&high)[4], const u32 (&a)[4], const uint4& b) {
  mma<false>(low, a[0], a[1], a[2], a[3], b.x, b.y);
  mma<false>(high, a[0], a[1], a[2], a[3], b.z, b.w);
}
// Two blocks of the product, in units of x.unit·matrix.unit.
DEVICE void multiply(float (&low)[4], float (&high)[4], const Narrow& x, const Columns& columns) {
  UNROLLED(i, 4) low[i] = high[i] = 0;
  UNROLLED(k, PAIRS) accumulate(low, high, x.a[k], columns.b[k]);
}
