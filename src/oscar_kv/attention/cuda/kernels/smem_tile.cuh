// A tile of ROWS vectors of 16-bit numbers in shared memory, in wgmma's layout with 128-byte swizzle.
//
// It is stored as panels of 64 channels, 128 bytes a row. A row's chunks of 8 channels are swizzled, so that the same
// chunk of 8 neighbouring rows falls into different banks.
#pragma once
#include "vectors.cuh"

template <int ROWS, int DIM>
struct alignas(1024) Tile {
  static constexpr int PANELS = (DIM + 63) / 64, PANEL_BYTES = ROWS * 128;
  char bytes[PANELS * PANEL_BYTES];

  DEVICE char* chunk(int row, int index) {
    return bytes + index / 8 * PANEL_BYTES + ((row * 128 + row % 8 * 16) ^ (index % 8 * 16));
  }
  // What to add to a wgmma descriptor to reach channel 16k.
  static DEVICE int step(int k) { return (k / 4 * PANEL_BYTES + k % 4 * 32) / 16; }
};

#if USE_WGMMA
template <class T, int N>
DEVICE void pin_all(T (&x)[N][4]) {
  UNROLLED(i, 4 * N) pin(x[i / 4][i % 4]);
}
#endif
