// Prefill attention for a ragged batch. It is compute-bound, so each tile of codes is unpacked once into shared memory,
// where it serves up to 192 queries: to bytes with INT8 (prefill_int8.cuh), and else to 16-bit floats.
//
// A job is a tile of one request's queries in one KV head. Where jobs are too few to fill the GPU, schedule.py splits
// their history (split-KV), and `prefill_combine` combines the partial outputs:
//
//                    history, as codes            sink, ring   the new tokens
//   queries 0-127    | job 0        | job 1       :          :\                 jobs 0 and 1 write a partial each
//   queries 128-255  | job 2                      :          :  \               job 2 writes the output
//                    <------- stored basis -------><---- the model's basis ---->
//
// `prefill_attend` is persistent, with one block on each SM, and warp-specialized:
//
//   producers (prefill_producer.cuh)                               consumers (prefill_mainloop.cuh)
//   2 warps   keys         unpack, or copy  ->  [ STAGES tiles ]  ->  CONSUMERS warp groups
//   2 warps   values       unpack, or copy  ->  [ STAGES tiles ]  ->  of 64 queries each
//
// Consumers rotate their queries into the stored basis, run the mainloop over the history, rotate the sums back, and go
// on over the exact tiles. The two rotation matrices travel through the same pipeline, before the keys and after the
// values. With MLA, a latent's tile is dequantized once for both QK and PV, and its matrix comes before and after.
#include "prefill_producer.cuh"
#include "combiner.cuh"
#include "prefill_mainloop.cuh"
#if INT8
#include "prefill_int8.cuh"
#endif

constexpr int THREADS = 128 * (CONSUMERS + 1);
constexpr int PRODUCER_REGISTERS = INT8 || CONSUMERS > 2 || (VALUE_DIM > 128 && !WIDE) ? 56 : 88;

// The index of the job's query `index` among its request's. Past the last query, that one is repeated.
DEVICE int query_index(const Job& job, int index) {
  return min(job.first_query + index, job.query_len * GQA_GROUP - 1);
}
DEVICE bool is_query(const Job& job, int index) { return job.first_query + index < job.query_len * GQA_GROUP; }
DEVICE char* query_vector(const Tokens& tokens, const Job& job, int head, int index) {
  const u32 query = query_index(job, index);
  return vector_of(tokens, job.query_start + query / GQA_GROUP, head * GQA_GROUP + query % GQA_GROUP);
}
// The index of this quad's query r within the job.
DEVICE int own_query(int r) {
  const u32 thread = WIDE || INT8 ? fresh_thread_index() : threadIdx.x;
  return thread % (2 * QUERIES) / 32 * 16 + thread % 32 / 4 + 8 * r;
}

// Synchronizes the warps that share a tile of queries.
DEVICE void consumer_barrier() { barrier<2 * QUERY_ROWS * HALVES>(1 + consumer_index() / HALVES); }
// Swap one number a query with the warp that has the other half of the channels. This is also a barrier.
DEVICE float from_other_half(PrefillMemory& memory, float own) {
  if (lane_index() % 4 == 0) memory.exchange[own_half()][own_query(0)] = own;
  consumer_barrier();
  const float theirs = memory.exchange[HALVES - 1 - own_half()][own_query(0)];
  consumer_barrier();
  return theirs;
}
template <int BLOCKS>
DEVICE Fp16Vectors<BLOCKS / 2> halves_to_fp16(PrefillMemory& memory, const float (&x)[BLOCKS][4]) {
  return to_fp16(x, [&](float peak) { return WIDE ? fmaxf(peak, from_other_half(memory, peak)) : peak; });
}
// This lane's two channels of block n of its query r.
DEVICE u32& pair_in(QueryTile& tile, int r, int n) {
  return ((u32*)tile.chunk(own_query(r) % 64, n))[lane_index() % 4];
}

// Start to copy this warp's 16 queries into shared memory, unrotated.
DEVICE void fetch_queries(const Prefill& args, QueryTile& tile, const Job& job, int head) {
  consumer_barrier();
  UNROLLED(r, 2) {
    const char* from = query_vector(args.queries, job, head, own_query(r));
    UNROLLED(i, (QUERY_DIM / 8 + 4 * HALVES - 1) / (4 * HALVES)) {
      const int chunk = 4 * (i * HALVES + own_half()) + lane_index() % 4;
      if (chunk < QUERY_DIM / 8) cp_async_16(tile.chunk(own_query(r) % 64, chunk), from + 16 * chunk);
    }
  }
  cp_async_commit();
}
DEVICE void publish_queries() {
  cp_async_wait<0>();
  fence_async();
  consumer_barrier();
}

// Round this quad's query r from fp16 pairs to int8, at the start of its row. Returns its step. With a peak of 127
// steps, half the peak would be a tie.
template <int BLOCKS>
DEVICE float store_int8(QueryTile& tile, const u32 (&pairs)[BLOCKS][2], int r) {
  float peak = TINY;
  UNROLLED(n, BLOCKS) {
    const float2 x = unpack<false>(pairs[n][r]);
    peak = fmaxf(peak, fmaxf(fabsf(x.x), fabsf(x.y)));
  }
  const float step = quad_max(peak) * (1 / 127.49f), per_step = reciprocal(step);
  UNROLLED(n, BLOCKS) {
    const float2 x = unpack<false>(pairs[n][r]);
    const u32 first = __float_as_uint(fmaf(x.x, per_step, WHOLE)), second = __float_as_uint(fmaf(x.y, per_step, WHOLE));
    ((u16*)tile.chunk(own_query(r) % 64, n / 2))[n % 2 * 4 + lane_index() % 4] = permute(first, second, 0x40);
  }
  return step;
}

// The queries' channels, from FIRST on, that multiply one side. A wide build's two halves split them if over 64.
template <class S, int SIDE, int FIRST>
struct QueryPart {
  static constexpr int SHARERS = S::DIM > 64 ? HALVES : 1;
  static constexpr int BLOCKS = S::BLOCKS / SHARERS;
  float unit[2], bias[2];  // as in ScoreParams

  static DEVICE bool is_sharer() { return own_half() < SHARERS; }
  static DEVICE int own_block() { return SHARERS == 1 ? 0 : own_half() * BLOCKS; }

  // Convert them to fp16 in place, and compute the bias q·mean.
  DEVICE QueryPart(const Prefill& args, PrefillMemory& memory, QueryTile& tile, int head) {
    const Side& side = args.layer.sides[SIDE];
    float x[BLOCKS][4];
    UNROLLED(r, 2) {
      UNROLLED(n, BLOCKS) set_pair(x[n], r, unpack<BF16>(pair_in(tile, r, FIRST / 8 + own_block() + n)));
      bias[r] = dot_with_mean<S>(x, r, side, head, own_block()) * args.scoring.scale;
      if (SHARERS > 1) bias[r] += from_other_half(memory, bias[r]);
    }
    const auto input = halves_to_fp16(memory, x);
    const float gain = side.query.unit * MATRIX_GAIN * load(side.units + head) * args.scoring.scale;
    UNROLLED(r, 2) unit[r] = fmaxf(input.unit[r] * gain, TINY);
    if (!is_sharer()) return;
    UNROLLED(n, BLOCKS) {
      UNROLLED(r, 2) pair_in(tile, r, FIRST / 8 + own_block() + n) = input.a[n / 2][n % 2 * 2 + r];
    }
  }

  // Rotate them in place. This is the QK product, with the matrix's rows as the keys. INT8 changes `to_unit`.
  DEVICE void rotate(Consumer& consumer, QueryTile& tile, float (&to_unit)[2]) const {
    float shrink[2];
    UNROLLED(r, 2) shrink[r] = (MLA ? unit[r] * reciprocal(to_unit[r]) : 1) / MATRIX_GAIN;
    constexpr int ITERS = MATRIX_TILES<S> / SHARERS;
    auto skip = [&](int tiles) {
      for (int i = 0; i < tiles; i++) {
        consumer.await(SIDE);
        consumer.release(SIDE);
      }
    };
    if (SHARERS > 1) skip(own_half() * ITERS);
    u32 rotated[BLOCKS][2];
    UNROLLED(part, ITERS) {
      Scores y;
      issue_qk<false, FIRST, false>(y, tile, consumer.take<S>(SIDE));
      await_result<0>(y);
      consumer.release(SIDE);
      UNROLLED(n, TILE / 8) {
        if (part * TILE / 8 + n >= BLOCKS) break;
        UNROLLED(r, 2)
          rotated[part * TILE / 8 + n][r] = pack<false>(y[n][2 * r] * shrink[r], y[n][2 * r + 1] * shrink[r]);
      }
    }
    if (SHARERS > 1) skip((1 - own_half()) * ITERS);
    consumer_barrier();
    if (INT8) {
      UNROLLED(r, 2) to_unit[r] = fmaxf(to_unit[r] * store_int8(tile, rotated, r), TINY);
    } else if (is_sharer()) {
      UNROLLED(n, BLOCKS) {
        UNROLLED(r, 2) pair_in(tile, r, FIRST / 8 + own_block() + n) = rotated[n][r];
      }
    }
  }
};

// Rotate this warp's queries into the stored basis.
DEVICE void rotate_queries(const Prefill& args, Consumer& consumer, QueryTile& tile, ScoreParams& params, int head) {
  cp_async_wait<0>();
  if (WIDE)
    consumer_barrier();
  else
    sync_warp();
  const QueryPart<Key, KEYS, LATENT_DIM> keys(args, consumer.memory, tile, head);
  UNROLLED(r, 2) params.unit[r] = keys.unit[r], params.bias[r] = keys.bias[r];
#if MLA
  const QueryPart<Value, VALUES, 0> latent(args, consumer.memory, tile, head);
  UNROLLED(r, 2) params.unit[r] = fmaxf(keys.unit[r], latent.unit[r]), params.bias[r] += latent.bias[r];
#endif
  publish_queries();
  keys.rotate(consumer, tile, params.unit);
#if MLA
  latent.rotate(consumer, tile, params.unit);
#endif
}

// Rotate the sums back to the model's basis. This is the PV product, with the sums as weights and the matrix's rows as
// values. In wide builds, the two halves exchange their sums through the queries' tile.
DEVICE void restore_values(Softmax& state, Consumer& consumer, QueryTile& tile, const Side& side, int head) {
  constexpr int BLOCKS = OWN_DIM / 8;
  if (side.backward_rows) {
    const auto input = halves_to_fp16(consumer.memory, (float (&)[BLOCKS][4])state.sums);
    if (WIDE) {
      UNROLLED(n, BLOCKS) {
        UNROLLED(r, 2) pair_in(tile, r, own_half() * BLOCKS + n) = input.a[n / 2][n % 2 * 2 + r];
      }
      consumer_barrier();
    }
    UNROLLED(i, 4 * BLOCKS) state.sums[i / 4][i % 4] = 0;
    UNROLLED(part, MATRIX_TILES<Value>) {
      Weights weights;
      UNROLLED(k, TILE / 16) {
        const int pair = part * TILE / 16 + k;
        UNROLLED(i, 4) {
          weights[k][i] = pair >= Value::PAIRS ? 0
                          : WIDE               ? pair_in(tile, i % 2, 2 * pair + i / 2)
                                               : input.a[pair % (BLOCKS / 2)][i];
        }
      }
      issue_pv<false>(state.sums, weights, consumer.take<Value>(VALUES));
      await_result<0>(state.sums);
      consumer.release(VALUES);
    }
    const float unit = MLA ? side.backward.unit * load(side.units + head) : side.backward.unit;
    UNROLLED(i, 4 * BLOCKS) state.sums[i / 4][i % 4] *= input.unit[i % 4 / 2] * unit;
  }
  const float row_sum[2] = {quad_sum(state.row_sum[0]), quad_sum(state.row_sum[1])};
  UNROLLED(n, BLOCKS) {
    const float2 mean = mean_at<Value>(side, head, own_half() * BLOCKS + n);
    UNROLLED(i, 4) state.sums[n][i] += row_sum[i / 2] * (i % 2 ? mean.y : mean.x);
  }
}

DEVICE i64 partial_index(const Prefill& args, int partial, int head, int query) {
  return ((i64)partial * args.layer.heads + head) * QUERIES + query;
}

DEVICE void write_partial(const Prefill& args, const Softmax& state, const Job& job, int head, int r) {
  const int t = lane_index() % 4;
  const i64 index = partial_index(args, job.partial, head, own_query(r));
  const float row_sum = quad_sum(state.row_sum[r]);
  const float unit = reciprocal(row_sum);
  if (!is_query(job, own_query(r))) return;
  if (t == 0 && own_half() == 0) args.lse[index] = state.reference[r] + log2f(row_sum);
  float2* to = (float2*)(args.partials + index * VALUE_DIM + own_half() * OWN_DIM) + t;
  UNROLLED(n, OWN_DIM / 8) to[4 * n] = {state.sums[n][2 * r] * unit, state.sums[n][2 * r + 1] * unit};
}

DEVICE void write_output(const Prefill& args, const Softmax& state, const Job& job, int head, int r) {
  const int t = lane_index() % 4, odd = t % 2;
  float row_sum = quad_sum(state.row_sum[r]);
  if (const float* logits = args.scoring.sink_logits) {
    const float logit = load(logits + head * GQA_GROUP + query_index(job, own_query(r)) % GQA_GROUP);
    row_sum += exp2_fast(logit * LOG2E - state.reference[r]);
  }
  const float unit = reciprocal(row_sum);
  // Neighbouring lanes trade halves of two blocks, so that a quad writes a whole 32-byte sector at a time.
  uint2* to = (uint2*)query_vector(args.output, job, head, own_query(r)) + own_half() * OWN_DIM / 4 + 2 * odd + t / 2;
  UNROLLED(pair, OWN_DIM / 16) {
    const float *low = state.sums[2 * pair] + 2 * r, *high = state.sums[2 * pair + 1] + 2 * r;
    const u32 first = pack<BF16>(low[0] * unit, low[1] * unit), second = pack<BF16>(high[0] * unit, high[1] * unit);
    const u32 traded = shuffle_xor(odd ? first : second, 1);
    if (is_query(job, own_query(r))) to[4 * pair] = {odd ? traded : first, odd ? second : traded};
  }
}

DEVICE void run_consumer(const Prefill& args, PrefillMemory& memory) {
  const int heads = args.layer.heads;
  QueryTile& queries = memory.queries[WIDE ? 0 : consumer_index()];
  auto fetch_for = [&](int work) {
    if (is_work(args, work)) fetch_queries(args, queries, job_of(args, work / heads), work % heads);
  };
  fetch_for(work_of(args, 0));
  Consumer consumer = {memory};
  for (int iter = 0; is_work(args, work_of(args, iter)); iter++) {
    const Job job = job_of(args, work_of(args, iter) / heads);
    const int head = work_of(args, iter) % heads;
    Softmax state = {{}, {LOG_ZERO, LOG_ZERO}, {}};
    if (job.packed_tiles) {
      const int first = first_packed(args, job), end = job.packed_end - first;
      ScoreParams params = {args.layer.sink - first, {end, end}, end};
      rotate_queries(args, consumer, queries, params, head);
      publish_queries();
#if INT8
      int8_mainloop(state, consumer, queries, args.scoring, params, job.packed_tiles,
                    widths_of(args.layer, head).value);
#else
      mainloop<false>(state, consumer, queries, args.scoring, params, job.packed_tiles);
#endif
      if (!WIDE && job.exact_tiles) fetch_queries(args, queries, job, head);
      if (!SOFTCAP)
        UNROLLED(r, 2) state.reference[r] += params.bias[r];
      restore_values(state, consumer, queries, args.layer.sides[VALUES], head);
      if (WIDE && job.exact_tiles) fetch_queries(args, queries, job, head);
    }
    if (job.exact_tiles) {
      auto end = [&](int query) { return job.recalled + (int)((u32)query_index(job, query) / GQA_GROUP) + 1; };
      const float scale = args.scoring.scale;
      const ScoreParams params = {0, {end(own_query(0)), end(own_query(1))}, end(0), {scale, scale}, {0, 0}};
      publish_queries();
      mainloop<true>(state, consumer, queries, args.scoring, params, job.exact_tiles);
    }
    fetch_for(work_of(args, iter + 1));
    UNROLLED(r, 2) {
      if (job.partial < 0)
        write_output(args, state, job, head, r);
      else
        write_partial(args, state, job, head, r);
    }
  }
}

KERNEL(prefill_attend, THREADS, 1, Prefill) {
  PrefillMemory& memory = *(PrefillMemory*)shared_memory();
  if (threadIdx.x < 2 * STAGES) {
    Mbarriers& mbarriers = memory.mbarriers[threadIdx.x / STAGES];
    mbarrier_init(mbarriers.full + threadIdx.x % STAGES, PRODUCERS);
    mbarrier_init(mbarriers.empty + threadIdx.x % STAGES, (USE_WGMMA ? 4 : 128) * CONSUMERS);
  }
  barrier<THREADS>(0);
  pdl_launch_dependents();
  if (consumer_index() == CONSUMERS) {
#if USE_WGMMA
    setmaxnreg_dec<PRODUCER_REGISTERS>();
#endif
    run_producer(args, memory);
  } else {
#if USE_WGMMA
    constexpr int SHARED_OUT = 65536 / THREADS / 8 * 8 * (CONSUMERS + 1);  // consumers get what producers leave
    setmaxnreg_inc<(SHARED_OUT - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8>();
#endif
#if INT8 && USE_WGMMA
    if (consumer_index() == 1) end_turn();
    run_consumer(args, memory);
    if (consumer_index() == 0) await_turn();
#else
    run_consumer(args, memory);
#endif
  }
}

constexpr int COMBINE_THREADS = 256;

// A thread has four channels of one query. Block y is the KV head, and z indexes `jobs`: each split tile's first job.
KERNEL(prefill_combine, COMBINE_THREADS, 1, Prefill) {
  const int item = blockIdx.x * COMBINE_THREADS + threadIdx.x, head = blockIdx.y;
  const int query = item / (VALUE_DIM / 4), piece = item % (VALUE_DIM / 4);
  const Job job = job_of(args, blockIdx.z);
  if (query >= QUERIES || !is_query(job, query)) return;
  auto index = [&](int n) { return partial_index(args, job.partial + n, head, query); };
  Combiner all;
  all.start_with_sink(args.scoring, head * GQA_GROUP + query_index(job, query) % GQA_GROUP);
  float row_max = all.row_max;
#pragma unroll 8
  for (int n = 0; n < job.splits; n++) row_max = fmaxf(row_max, load(args.lse + index(n)));
  all.raise(row_max);
#pragma unroll 8
  for (int n = 0; n < job.splits; n++)
    all.add(load((const float4*)(args.partials + index(n) * VALUE_DIM) + piece), load(args.lse + index(n)), 1);
  ((uint2*)query_vector(args.output, job, head, query))[piece] = all.output();
}
