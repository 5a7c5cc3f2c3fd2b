// A warp's own ring of pages in shared memory, so that the scan needs no block barrier.
// The build defines PIPELINE_BYTES, STAGES, and USE_TMA where the card has a copy engine.
#pragma once
#include "smem_page.cuh"

constexpr bool WHOLE_PAGES = USE_TMA && !PADDED;

// A ring too small for STAGES wide pages holds one, which keeps about as many bytes on their way.
DEVICE int stages_of(const PageLayout& layout) { return STAGES * layout.bytes() <= PIPELINE_BYTES ? STAGES : 1; }

struct PagePipeline {
  char* memory;
  i64* mbarriers;
  u32 parities;  // a bit for each stage's signal

  DEVICE PagePipeline(char* memory, i64* mbarriers) : memory(memory), mbarriers(mbarriers), parities(0) {
    if (WHOLE_PAGES && lane_index() == 0)
      UNROLLED(stage, STAGES) mbarrier_init(mbarriers + stage, 1);
    reclaim();
  }
  // Call after the memory has served another purpose. It waits for every load in flight.
  DEVICE void reclaim() {
    if (WHOLE_PAGES) fence_async();
    sync_warp();
  }
  // Every turn calls this once, with or without a page.
  DEVICE void fetch(const PageLayout& layout, int stage, const char* page, bool wanted) {
    char* to = memory + stage * layout.bytes();
    if (WHOLE_PAGES) {
      if (wanted && lane_index() == 0) tma_load(to, page, layout.bytes(), mbarriers + stage);
      return;
    }
    if (wanted) copy_page<32>(to, page, layout);
    cp_async_commit();
  }
  // The oldest of the pages that were asked for.
  DEVICE const char* await(const PageLayout& layout, int stage) {
    if (WHOLE_PAGES) {
      mbarrier_wait(mbarriers + stage, parities >> stage & 1);
      parities ^= 1 << stage;
    } else {
      if (stages_of(layout) == STAGES)
        cp_async_wait<STAGES - 1>();
      else
        cp_async_wait<0>();
      sync_warp();
    }
    return memory + stage * layout.bytes();
  }
};
