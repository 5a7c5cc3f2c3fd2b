// A decode step in two kernels: `attend` leaves partial results, and `merge` puts them under one softmax.
#include "edge.cuh"
#include "history.cuh"

struct AttendMemory {
  HistoryMemory history;
  EdgeMemory edge;
};
static_assert(sizeof(AttendMemory) <= SHARED_BYTES, "variant.py reserves too little shared memory");

KERNEL(attend, HISTORY_THREADS + EDGE_THREADS, 1, Step) {
  AttendMemory& memory = *(AttendMemory*)shared_memory();
  release_next_kernel();
  if (warp_index() < WARPS) attend_history(a, memory.history);
  else work_at_edge(a, memory.edge);
}

constexpr int MERGE_THREADS = 128, MERGE_LANES = DIM / 4, MERGE_WAYS = MERGE_THREADS / MERGE_LANES, MERGE_DEPTH = 8;

struct alignas(16) Mixture {
  float4 sum;
  float most, total;

  DEVICE void raise(float to) {
    const float decay = exp2_fast(most - to);
    sum = {sum.x * decay, sum.y * decay, sum.z * decay, sum.w * decay};
    total *= decay, most = to;
  }
  DEVICE void add(const float4& part, float log_weight, float part_total) {
    const float weight = exp2_fast(log_weight - most);
    sum = {sum.x + weight * part.x, sum.y + weight * part.y, sum.z + weight * part.z, sum.w + weight * part.w};
    total += weight * part_total;
  }
};

// One block for each query head of each request, with a Mixture of shared memory a thread.
KERNEL(merge, MERGE_THREADS, 1, Step) {
  const int query = blockIdx.x % QUERIES, segment = blockIdx.x / QUERIES, request = segment / a.layer.heads;
  const int head = segment % a.layer.heads, way = threadIdx.x / MERGE_LANES, piece = threadIdx.x % MERGE_LANES;
  const Line line = measure_line(a, request);
  const int pages = page_count(a, packed_end(a, request)), share = line_share(a, line.length);
  const int start = line.before + segments_cost(a, pages, head) + START_COST, first = start / share;
  const int count = a.window_tiles + (pages ? (start + (pages - 1) * page_cost(a, head)) / share + 1 - first : 0);
  Mixture own = {{0, 0, 0, 0}, NOTHING, 0};
  if (a.sinks && way == 0) own.most = fmaxf(load(a.sinks + head * QUERIES + query) * LOG2E, NOTHING), own.total = 1;
  await_previous_kernel();

  if (way < MERGE_WAYS)
    for (int base = way; base < count; base += MERGE_WAYS * MERGE_DEPTH) {
      float4 parts[MERGE_DEPTH];
      float weights[MERGE_DEPTH], most = own.most;
      UNROLLED(i, MERGE_DEPTH) {
        const int n = base + i * MERGE_WAYS, tiles = a.window_tiles;
        const i64 index = (i64)(n < tiles ? window_record(a, segment, n) : history_record(a, segment, first + n - tiles)) * QUERIES + query;
        parts[i] = n < count ? ((const float4*)a.partials)[index * MERGE_LANES + piece] : float4{0, 0, 0, 0};
        weights[i] = n < count ? a.weights[index] : 2 * NOTHING;
      }
      UNROLLED(i, MERGE_DEPTH) most = fmaxf(most, weights[i]);
      own.raise(most);
      UNROLLED(i, MERGE_DEPTH) own.add(parts[i], weights[i], 1);
    }

  Mixture* all = (Mixture*)shared_memory();
  all[threadIdx.x] = own;
  barrier<0, MERGE_THREADS>();
  if (way) return;
  UNROLLED(other, MERGE_WAYS) if (other) {
    const Mixture theirs = all[other * MERGE_LANES + piece];
    own.raise(fmaxf(own.most, theirs.most));
    own.add(theirs.sum, theirs.most, theirs.total);
  }
  const float unit = reciprocal(fmaxf(own.total, TINY));
  ((uint2*)a.output)[(i64)blockIdx.x * MERGE_LANES + piece] = {
      pack<BF16>(own.sum.x * unit, own.sum.y * unit), pack<BF16>(own.sum.z * unit, own.sum.w * unit)};
}
