// Attention from any number of new tokens, for a whole ragged batch. It is bound by arithmetic, so each tile of codes
// is unpacked once into shared memory, where it serves up to 128 queries. Nothing is unpacked to global memory.
//
// A job is some queries of one span in one KV head. Where jobs are too few to fill the card, the host splits their
// history, and `join` puts the pieces under one softmax:
//
//                    history, as codes            sink, ring   the span itself
//   queries 0-127    | job 0        | job 1       :          :\                 jobs 0 and 1 leave a record each
//   queries 128-255  | job 2                      :          :  \               job 2 writes the output
//                    <------- stored basis -------><---- the model's basis ---->
//
// One block on each multiprocessor works through its jobs:
//
//   2 warps    keys    unpack, or copy  ->  [ STAGES tiles ]  -\                                      fill.cuh
//                                                               >  READERS warpgroups of 64 queries   sweep.cuh
//   2 warps    values  unpack, or copy  ->  [ STAGES tiles ]  -/
//
// The readers take their queries to the stored basis, sweep the history, take the sums back to the model's basis, and
// go on over the exact tiles. The two matrices reach them as tiles too, before the keys and after the values.
#include "fill.cuh"
#include "mixture.cuh"
#include "sweep.cuh"

constexpr int THREADS = 128 * (READERS + 1);
constexpr int FILLER_REGISTERS = DIM > 128 ? 56 : 88;  // on Hopper; the readers get the rest of their 168 a thread

// Query `index` of the job. Past the span's last query, that one is repeated.
DEVICE int query_index(const Job& job, int index) { return min(job.first_query + index, job.count * SHARE - 1); }
DEVICE bool is_query(const Job& job, int index) { return job.first_query + index < job.count * SHARE; }
DEVICE char* query_vector(const Tokens& tokens, const Job& job, int head, int index) {
  const u32 query = query_index(job, index);
  return vector_of(tokens, job.offset + query / SHARE, head * SHARE + query % SHARE);
}
// This quad's query r, among the job's.
DEVICE int own_query(int r) { return threadIdx.x / 32 * 16 + lane_index() / 4 + 8 * r; }

DEVICE void reader_barrier() { barrier<128>(1 + reader_index()); }

// Start to copy this warp's 16 queries, as they are.
DEVICE void fetch_queries(const Prefill& args, Tile<64>& tile, const Job& job, int head) {
  reader_barrier();
  UNROLLED(r, 2) {
    const char* from = query_vector(args.queries, job, head, own_query(r));
    UNROLLED(i, (BLOCKS + 3) / 4) {
      const int chunk = 4 * i + lane_index() % 4;
      if (chunk < BLOCKS) copy_16(tile.chunk(own_query(r) % 64, chunk), from + 16 * chunk);
    }
  }
  commit_copies();
}
DEVICE void publish_queries() {
  await_copies<0>();
  fence_async();
  reader_barrier();
}

// Take this warp's queries to the stored basis, and find what the keys' mean adds to their scores.
DEVICE void rotate_queries(const Prefill& args, Inlet& inlet, Tile<64>& tile, Sight& sight, int head) {
  auto pair = [&](int r, int n) -> u32& { return ((u32*)tile.chunk(own_query(r) % 64, n))[lane_index() % 4]; };
  await_copies<0>();
  sync_warp();
  Vectors x;
  UNROLLED(r, 2) {
    UNROLLED(n, BLOCKS) set_pair(x[n], r, unpack<BF16>(pair(r, n)));
    sight.bias[r] = dot_with_mean(x, r, args.layer.sides[KEYS], head) * args.scoring.scale;
  }
  const Narrow input = narrow(x);
  const float unit = args.layer.query.unit * MATRIX_GAIN * load(args.layer.key_units + head) * args.scoring.scale;
  UNROLLED(r, 2) sight.unit[r] = fmaxf(input.unit[r] * unit, TINY);
  UNROLLED(n, BLOCKS) {
    UNROLLED(r, 2) pair(r, n) = input.a[n / 2][n % 2 * 2 + r];
  }
  publish_queries();

  // A channel in the stored basis is a query's score against one line of the matrix.
  u32 rotated[BLOCKS][2];
  UNROLLED(part, MATRIX_TILES) {
    Scores y;
    start_scores<false>(y, tile, inlet.take(KEYS));
    await_result<0>(y);
    inlet.free(KEYS);
    UNROLLED(n, TILE / 8) {
      if (part * TILE / 8 + n >= BLOCKS) break;
      UNROLLED(r, 2)
        rotated[part * TILE / 8 + n][r] = pack<false>(y[n][2 * r] / MATRIX_GAIN, y[n][2 * r + 1] / MATRIX_GAIN);
    }
  }
  reader_barrier();
  UNROLLED(n, BLOCKS) {
    UNROLLED(r, 2) pair(r, n) = rotated[n][r];
  }
}

// Take the sums to the model's basis: they are the weights of the matrix's lines.
DEVICE void restore_values(Softmax& state, Inlet& inlet, const Side& side, int head) {
  if (side.backward_lines) {
    const Narrow input = narrow((Vectors&)state.sums);
    UNROLLED(i, 4 * BLOCKS) state.sums[i / 4][i % 4] = 0;
    UNROLLED(part, MATRIX_TILES) {
      Weights weights;
      UNROLLED(k, TILE / 16) {
        const int pair = part * TILE / 16 + k;
        UNROLLED(i, 4) weights[k][i] = pair < PAIRS ? input.a[pair % PAIRS][i] : 0;
      }
      start_sums<false>(state.sums, weights, inlet.take(VALUES));
      await_result<0>(state.sums);
      inlet.free(VALUES);
    }
    UNROLLED(i, 4 * BLOCKS) state.sums[i / 4][i % 4] *= input.unit[i % 4 / 2] * side.backward.unit;
  }
  const float total[2] = {quad_sum(state.total[0]), quad_sum(state.total[1])};
  UNROLLED(n, BLOCKS) {
    const float2 mean = mean_at(side, head, n);
    UNROLLED(i, 4) state.sums[n][i] += total[i / 2] * (i % 2 ? mean.y : mean.x);
  }
}

DEVICE i64 record_index(const Prefill& args, int record, int head, int query) {
  return ((i64)record * args.layer.heads + head) * QUERIES + query;
}

DEVICE void write_record(const Prefill& args, const Softmax& state, const Job& job, int head, int r) {
  const int t = lane_index() % 4;
  const i64 index = record_index(args, job.record, head, own_query(r));
  const float total = quad_sum(state.total[r]);
  const float unit = reciprocal(total);
  if (!is_query(job, own_query(r))) return;
  if (t == 0) args.weights[index] = state.reference[r] + log2f(total);
  float2* to = (float2*)(args.partials + index * DIM) + t;
  UNROLLED(n, BLOCKS) to[4 * n] = {state.sums[n][2 * r] * unit, state.sums[n][2 * r + 1] * unit};
}

DEVICE void write_output(const Prefill& args, const Softmax& state, const Job& job, int head, int r) {
  const int t = lane_index() % 4, odd = t % 2;
  float total = quad_sum(state.total[r]);
  if (const float* logits = args.scoring.null_logits) {
    const float logit = load(logits + head * SHARE + query_index(job, own_query(r)) % SHARE);
    total += exp2_fast(logit * LOG2E - state.reference[r]);
  }
  const float unit = reciprocal(total);
  // Neighbouring lanes trade halves of two blocks, so that a quad writes a whole 32-byte sector at a time.
  uint2* to = (uint2*)query_vector(args.output, job, head, own_query(r)) + 2 * odd + t / 2;
  UNROLLED(pair, PAIRS) {
    const float *low = state.sums[2 * pair] + 2 * r, *high = state.sums[2 * pair + 1] + 2 * r;
    const u32 first = pack<BF16>(low[0] * unit, low[1] * unit), second = pack<BF16>(high[0] * unit, high[1] * unit);
    const u32 traded = shuffle_xor(odd ? first : second, 1);
    if (is_query(job, own_query(r))) to[4 * pair] = {odd ? traded : first, odd ? second : traded};
  }
}

DEVICE void read_tiles(const Prefill& args, PrefillMemory& memory) {
  const int heads = args.layer.heads;
  Tile<64>& queries = memory.queries[reader_index()];
  auto fetch_for = [&](int work) {
    if (is_work(args, work)) fetch_queries(args, queries, job_of(args, work / heads), work % heads);
  };
  fetch_for(work_of(args, 0));
  Inlet inlet = {memory};
  for (int turn = 0; is_work(args, work_of(args, turn)); turn++) {
    const Job job = job_of(args, work_of(args, turn) / heads);
    const int head = work_of(args, turn) % heads;
    Softmax state = {{}, {NOTHING, NOTHING}, {}};
    if (job.packed_tiles) {
      const int first = first_packed(args, job), end = job.packed_end - first;
      Sight sight = {job.packed_begin - first, {end, end}, end};
      rotate_queries(args, inlet, queries, sight, head);
      publish_queries();
      sweep<false>(state, inlet, queries, args.scoring, sight, job.packed_tiles);
      if (job.exact_tiles) fetch_queries(args, queries, job, head);
      if (!SOFTCAP)
        UNROLLED(r, 2) state.reference[r] += sight.bias[r];
      restore_values(state, inlet, args.layer.sides[VALUES], head);
    }
    if (job.exact_tiles) {
      auto end = [&](int query) { return exact_prefix(job) + (int)((u32)query_index(job, query) / SHARE) + 1; };
      const float scale = args.scoring.scale;
      const Sight sight = {0, {end(own_query(0)), end(own_query(1))}, end(0), {scale, scale}, {0, 0}};
      publish_queries();
      sweep<true>(state, inlet, queries, args.scoring, sight, job.exact_tiles);
    }
    fetch_for(work_of(args, turn + 1));
    UNROLLED(r, 2) {
      if (job.record < 0)
        write_output(args, state, job, head, r);
      else
        write_record(args, state, job, head, r);
    }
  }
}

KERNEL(attend_spans, THREADS, 1, Prefill) {
  PrefillMemory& memory = *(PrefillMemory*)shared_memory();
  if (threadIdx.x < 2 * STAGES) {
    Signals& signals = memory.signals[threadIdx.x / STAGES];
    init_signal(signals.full + threadIdx.x % STAGES, FILLERS);
    init_signal(signals.free + threadIdx.x % STAGES, 4 * READERS);
  }
  barrier<THREADS>(0);
  if (reader_index() == READERS) {
#if GROUP_PRODUCTS
    give_up_registers<FILLER_REGISTERS>();
#endif
    fill_tiles(args, memory);
  } else {
#if GROUP_PRODUCTS
    take_registers<(3 * 168 - FILLER_REGISTERS) / 2>();
#endif
    read_tiles(args, memory);
  }
}

constexpr int JOIN_THREADS = 256;

// A thread has four channels of one query. Block y is the head, and block z one of `jobs`: the first of each split.
KERNEL(join, JOIN_THREADS, 1, Prefill) {
  const int item = blockIdx.x * JOIN_THREADS + threadIdx.x, head = blockIdx.y;
  const int query = item / (DIM / 4), piece = item % (DIM / 4);
  const Job job = job_of(args, blockIdx.z);
  if (query >= QUERIES || !is_query(job, query)) return;
  auto index = [&](int n) { return record_index(args, job.record + n, head, query); };
  Mixture all;
  all.start_with_null(args.scoring, head * SHARE + query_index(job, query) % SHARE);
  float most = all.most;
#pragma unroll 8
  for (int n = 0; n < job.records; n++) most = fmaxf(most, load(args.weights + index(n)));
  all.raise(most);
#pragma unroll 8
  for (int n = 0; n < job.records; n++)
    all.add(load((const float4*)(args.partials + index(n) * DIM) + piece), load(args.weights + index(n)), 1);
  ((uint2*)query_vector(args.output, job, head, query))[piece] = all.output();
}
