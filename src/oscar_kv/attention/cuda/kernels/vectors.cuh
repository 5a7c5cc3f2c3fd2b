// Sixteen vectors in a warp's registers, and their product with a matrix on the tensor cores.
#pragma once
#include "layout.cuh"

constexpr int BLOCKS = DIM / 8;  // of 8 channels
constexpr int PAIRS = DIM / 16;  // of blocks

// x[n][2r + e] is channel 8n + 2t + e of vector g + 8r: the layout of mma's result. So the four lanes of a quad hold
// two vectors between them.
typedef float Vectors[BLOCKS][4];

DEVICE float quad_sum(float x) {
  x += shuffle_xor(x, 1);
  return x + shuffle_xor(x, 2);
}
DEVICE float quad_max(float x) {
  x = fmaxf(x, shuffle_xor(x, 1));
  return fmaxf(x, shuffle_xor(x, 2));
}

DEVICE void set_pair(float (&block)[4], int r, float2 pair) {
  block[2 * r] = pair.x;
  block[2 * r + 1] = pair.y;
}

// This quad's vector r, from 16-bit memory; zeros where it is not wanted.
DEVICE void load_vector(Vectors& x, int r, const char* vector, bool wanted) {
  const u32* own = (const u32*)vector + lane_index() % 4;
  UNROLLED(n, BLOCKS) set_pair(x[n], r, unpack<BF16>(wanted ? load(own + 4 * n) : 0));
}

// A quad copies one 16-bit vector.
DEVICE void copy_vector(char* to, const char* from) {
  constexpr int TURNS = (BLOCKS + 3) / 4;
  const int t = lane_index() % 4;
  uint4 pieces[TURNS];
  UNROLLED(i, TURNS) pieces[i] = load((const uint4*)from + min(4 * i + t, BLOCKS - 1));
  UNROLLED(i, TURNS) {
    if (4 * i + t < BLOCKS) ((uint4*)to)[4 * i + t] = pieces[i];
  }
}

DEVICE float2 mean_at(const Side& side, int head, int block) {
  return side.mean ? load((const float2*)(side.mean + head * DIM) + lane_index() % 4 + 4 * block) : float2{0, 0};
}
DEVICE float dot_with_mean(const Vectors& x, int r, const Side& side, int head) {
  float dot = 0;
  if (side.mean) {
    UNROLLED(n, BLOCKS) {
      const float2 mean = mean_at(side, head, n);
      dot += mean.x * x[n][2 * r] + mean.y * x[n][2 * r + 1];
    }
  }
  return quad_sum(dot);
}

// Vectors in fp16, each divided by a power of two, `unit`, that puts its peak in [2^13, 2^14). So no finite input
// overflows, and a product is more precise than one in bf16.
struct Narrow {
  u32 a[PAIRS][4];
  float unit[2];
};
DEVICE Narrow narrow(const Vectors& x) {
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
DEVICE const uint4* fragments_of(const Matrix& matrix, int head) {
  return matrix.fragments + head * PAIRS * PAIRS * 32;
}
DEVICE Columns load_columns(const Matrix& matrix, int head, int pair) {
  Columns result;
  UNROLLED(k, PAIRS) result.b[k] = load(fragments_of(matrix, head) + (pair * PAIRS + k) * 32 + lane_index());
  return result;
}
DEVICE void prefetch_matrix(const Matrix& matrix, int head) {
  if (matrix.fragments) prefetch(fragments_of(matrix, head), DIM * DIM * 2);
}
DEVICE void prefetch_mean(const Side& side, int head) {
  if (side.mean) prefetch(side.mean + head * DIM, DIM * 4);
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
