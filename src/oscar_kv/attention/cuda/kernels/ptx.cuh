// Every hardware instruction that the kernels use (sm_80 and later). No toolkit header is included, so NVRTC is
// enough. The tests swap this one file for a CPU emulation.
#pragma once

#define DEVICE __device__ __forceinline__
#define KERNEL(name, threads, blocks, Arguments) \
  extern "C" __global__ void __launch_bounds__(threads, blocks) name(const __grid_constant__ Arguments a)

typedef unsigned short u16;
typedef unsigned u32;
typedef long long i64;

DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char bytes[];
  return bytes;
}
DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

template <class T> DEVICE T load(const T* from) { return __ldg(from); }

// One warp brings `bytes` (a multiple of 16) into L2.
DEVICE void prefetch(const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x % 32 == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#else
  for (int at = threadIdx.x % 32 * 64; at < bytes; at += 32 * 64) asm volatile("prefetch.global.L2 [%0];" ::"l"((const char*)from + at));
#endif
}

// Asynchronous copies to shared memory. Neighbouring lanes must write neighbouring bytes: when the halves of a
// 32-byte sector land apart, the memory system delivers half as much.
DEVICE void copy_16(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
DEVICE void copy_4(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Hopper's copy engine: one thread asks for a run of bytes, and a signal in shared memory flips when it is there.
// The bytes are read once a step, so they are the first that L2 gives up.
DEVICE void init_signal(i64* signal) { asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(shared_address(signal)) : "memory"); }
#if __CUDA_ARCH__ >= 900
// On sm_120, a copy to a cluster becomes a call into the driver. CUDA 12.8 brings both that card and the other form.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define DESTINATION "shared::cta"
#else
#define DESTINATION "shared::cluster"
#endif
DEVICE void order_before_bulk() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void copy_bulk(void* to, const void* from, int bytes, i64* signal) {
  asm volatile(
      "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
      "mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;\n"
      "cp.async.bulk." DESTINATION ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], policy;}"
      ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(signal)) : "memory");
}
DEVICE void await_bulk(i64* signal, u32 parity) {
  for (u32 done = 0; !done;)
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
        : "=r"(done) : "r"(shared_address(signal)), "r"(parity) : "memory");
}
#else
DEVICE void order_before_bulk() { __trap(); }
DEVICE void copy_bulk(void*, const void*, int, i64*) { __trap(); }
DEVICE void await_bulk(i64*, u32) { __trap(); }
#endif

DEVICE void sync_warp() { __syncwarp(); }
template <int ID, int THREADS> DEVICE void barrier() { asm volatile("bar.sync %0, %1;" ::"n"(ID), "n"(THREADS) : "memory"); }
template <class T> DEVICE T shuffle(T value, int lane) { return __shfl_sync(~0u, value, lane); }
template <class T> DEVICE T shuffle_xor(T value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE int warp_sum(int value) { return __reduce_add_sync(~0u, value); }
DEVICE u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }

// From Hopper on, the next kernel may start early and wait inside. Earlier cards simply run them in order.
DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE float exp2_fast(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

template <bool BRAIN> DEVICE u32 pack(float low, float high) {
  u32 pair;
  if (BRAIN) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
template <bool BRAIN> DEVICE float2 unpack(u32 pair) {
  float2 both;
  if (BRAIN) both = {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  else asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}" : "=f"(both.x), "=f"(both.y) : "r"(pair));
  return both;
}

// C[16, 8] += A[16, 16]·B[16, 8]. With g = lane / 4 and t = lane % 4, a lane holds
//   a0: A[g][2t, 2t+1]   a1: A[g+8][2t, 2t+1]   a2: A[g][2t+8, 2t+9]   a3: A[g+8][2t+8, 2t+9]
//   b0: B[2t, 2t+1][g]   b1: B[2t+8, 2t+9][g]   c: C[g][2t, 2t+1], C[g+8][2t, 2t+1]
template <bool BRAIN> DEVICE void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  if (BRAIN)
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
  else
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Four 8 × 8 matrices of half-words. Lane 8m + r names row r of matrix m, and receives [g][2t, 2t+1] of each.
template <bool TRANSPOSED> DEVICE void load_matrices(u32 (&m)[4], const void* row) {
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
        : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
        : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
}
DEVICE u32 transpose(u32 matrix) {
  u32 turned;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(turned) : "r"(matrix));
  return turned;
}
