// A warp's own ring of pages in shared memory, so that the scan needs no block barrier.
// The build defines RING_BYTES, STAGES, and BULK where the card has a copy engine.
#pragma once
#include "planes.cuh"

constexpr bool WHOLE_PAGES = BULK && !PADDED;

// A ring too small for STAGES wide pages holds one, which keeps about as many bytes on their way.
DEVICE int stages_of(const Stage& shape) { return STAGES * shape.bytes() <= RING_BYTES ? STAGES : 1; }

struct Ring {
  char* memory;
  i64* signals;
  u32 parities;  // a bit for each stage's signal

  DEVICE Ring(char* memory, i64* signals) : memory(memory), signals(signals), parities(0) {
    if (WHOLE_PAGES && lane_index() == 0)
      UNROLLED(stage, STAGES) init_signal(signals + stage, 1);
    reclaim();
  }
  // Call after the memory has served another purpose. It waits for every load in flight.
  DEVICE void reclaim() {
    if (WHOLE_PAGES) fence_async();
    sync_warp();
  }
  // Every turn calls this once, with or without a page.
  DEVICE void fetch(const Stage& shape, int stage, const char* page, bool wanted) {
    char* to = memory + stage * shape.bytes();
    if (WHOLE_PAGES) {
      if (wanted && lane_index() == 0) copy_bulk(to, page, shape.bytes(), signals + stage);
      return;
    }
    if (wanted) copy_page<32>(to, page, shape);
    commit_copies();
  }
  // The oldest of the pages that were asked for.
  DEVICE const char* await(const Stage& shape, int stage) {
    if (WHOLE_PAGES) {
      await_signal(signals + stage, parities >> stage & 1);
      parities ^= 1 << stage;
    } else {
      if (stages_of(shape) == STAGES)
        await_copies<STAGES - 1>();
      else
        await_copies<0>();
      sync_warp();
    }
    return memory + stage * shape.bytes();
  }
};
