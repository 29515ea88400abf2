// All inline PTX. The tests' emulator replaces this one file, and runs the others unchanged on a CPU.
#ifndef DS4SERVE_PTX
#define DS4SERVE_PTX

#define DEVICE __device__ __forceinline__

// Programmatic dependent launch (PDL): on sm_90 and later a kernel may start while those before it still run. Until it
// has called await_previous() it may read only what no other kernel of its step writes (dense weights, the step's
// positions and slots, its own layer's earlier state), and may not write to global memory. At least one
// block of every kernel must call it, so that a kernel's end implies that of all before it.
DEVICE void let_next_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// `__syncthreads` for warps that reach it in different places.
DEVICE void meet() { asm volatile("barrier.sync 0;" ::: "memory"); }

DEVICE unsigned char* dynamic_shared() {
  extern __shared__ __align__(128) unsigned char memory[];
  return memory;
}

DEVICE unsigned shared_address(const void* at) { return __cvta_generic_to_shared(at); }
DEVICE const void* shared_at(unsigned address) { return __cvta_shared_to_generic(address); }

// A whole warp asks for the same range. Address and size are multiples of 16.
DEVICE void prefetch(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("{.reg .pred one; elect.sync _|one, -1; @one cp.async.bulk.prefetch.L2.global [%0], %1;}" ::"l"(address),
               "r"(bytes));
#else
  for (int at = threadIdx.x % 32 * 128; at < bytes; at += 32 * 128)
    asm volatile("prefetch.global.L2 [%0];" ::"l"((const char*)address + at));
#endif
}

// For weights that a step reads once. They pass L1 by and leave L2 first, so that code, activations and KV stay there.
DEVICE uint4 load_once(const void* address) {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address), "l"(policy));
  return v;
}

// The same for 8 bytes.
DEVICE uint2 load_two_once(const void* address) {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  uint2 v;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v2.u32 {%0,%1}, [%2], %3;"
               : "=r"(v.x), "=r"(v.y)
               : "l"(address), "l"(policy));
  return v;
}

// For weights that other blocks read too.
DEVICE uint4 load_past_l1(const void* address) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

// 2, 4 or 8 bytes. A plain load through a slot's address would not know that it is in global memory.
template <int BYTES>
DEVICE uint2 load_small(const void* address) {
  uint2 v = {};
  if (BYTES == 2) asm volatile("ld.global.u16 %0, [%1];" : "=r"(v.x) : "l"(address));
  if (BYTES == 4) asm volatile("ld.global.u32 %0, [%1];" : "=r"(v.x) : "l"(address));
  if (BYTES == 8) asm volatile("ld.global.v2.u32 {%0,%1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(address));
  return v;
}

DEVICE void copy_async(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// c[16][8] += a[16][16] b[16][8]. With g = lane / 4 and t = lane % 4, a lane holds
// c: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1);
// a: pairs at (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8);   b: pairs at (2t, g), (2t + 8, g).
DEVICE void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// Starts eight mmas in each of four adjacent warps: c[n] += a b[16][8n to 8n + 7]. The columns of b are 128 bytes apart
// in shared memory, and piece i of 16 bytes of column j lies at i ^ j % 8. `b` counts pieces, as if none moved.
// If TRANSPOSED, the same goes for the rows of b instead. Unless it `adds`, c starts from zero.
template <bool TRANSPOSED = false>
DEVICE void start_mmas(float (&c)[8][4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b, int adds = 1) {
  constexpr unsigned long long LAYOUT = 1ull << 62 | 1024ull / 16 << 32 | (TRANSPOSED ? 1024 / 16 : 1) << 16;
#define FOUR(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
  asm volatile(
      "{.reg .pred adds; setp.ne.b32 adds, %37, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,"
      "%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, adds, 1, 1, %38;}"
      : FOUR(0), FOUR(1), FOUR(2), FOUR(3), FOUR(4), FOUR(5), FOUR(6), FOUR(7)
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(LAYOUT | b), "r"(adds), "n"(int(TRANSPOSED)));
}

// The same for 32 columns of b, with the rows of a in shared memory like those.
DEVICE void start_narrow_mmas(float (&c)[4][4], unsigned a, unsigned b, int adds) {
  constexpr unsigned long long LAYOUT = 1ull << 62 | 1024ull / 16 << 32 | 1 << 16;
  asm volatile(
      "{.reg .pred adds; setp.ne.b32 adds, %18, 0;"
      "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, "
      "%16, %17, adds, 1, 1, 0, 0;}"
      : FOUR(0), FOUR(1), FOUR(2), FOUR(3)
      : "l"(LAYOUT | a), "l"(LAYOUT | b), "r"(adds));
}

// `start_mmas` for the first COLUMNS of 128 columns, a multiple of 16 from 32 on. The rest of c takes no part.
template <int COLUMNS>
DEVICE void start_wide_mmas(float (&c)[16][4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b) {
  constexpr unsigned long long LAYOUT = 1ull << 62 | 1024ull / 16 << 32 | 1 << 16;
#define SUMS_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define SUMS_48 SUMS_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define SUMS_64 SUMS_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_80 SUMS_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define SUMS_96 SUMS_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define SUMS_112 SUMS_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define SUMS_128 SUMS_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define START(N)                                                                                                       \
  if constexpr (COLUMNS == N)                                                                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" SUMS_##N                                   \
                 "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 0;"                                                              \
                 : FOUR(0), FOUR(1), FOUR(2), FOUR(3), FOUR(4), FOUR(5), FOUR(6), FOUR(7), FOUR(8), FOUR(9), FOUR(10), \
                   FOUR(11), FOUR(12), FOUR(13), FOUR(14), FOUR(15)                                                    \
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(LAYOUT | b));
  START(32) START(48) START(64) START(80) START(96) START(112) START(128)
}
#undef START
#undef FOUR

DEVICE void open_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_mmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void await_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a register's use across the calls above.
DEVICE void hold(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void hold(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void hold(float (&sums)[8][4]) {
#pragma unroll
  for (int i = 0; i < 32; i++) hold(sums[i / 4][i % 4]);
}

// Starts to copy 8 or 16 bytes, or to write zeros in their place.
template <int BYTES>
DEVICE void copy_or_clear(unsigned shared, const void* global, bool copies) {
  if constexpr (BYTES == 8)
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared), "l"(global), "r"(8 * copies) : "memory");
  else
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global), "r"(16 * copies)
                 : "memory");
}

// One of a block's 16 barriers, which opens once THREADS have come. Those that only `arrive` go on at once.
template <int THREADS>
DEVICE void arrive(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}
template <int THREADS>
DEVICE void arrive_and_wait(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

// Four adjacent warps trade registers with the others of their block, so that each thread has COUNT.
template <int COUNT>
DEVICE void set_registers() {
  if constexpr (COUNT < 128)
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
  else
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Lets those mmas see what the thread has copied to shared memory.
DEVICE void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
#endif

// Transposes 8 x 8 fp16 numbers, of which a lane holds the pair at (g, 2t).
DEVICE unsigned transpose(unsigned pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Four squares of 8 x 8 fp16 numbers from shared memory. Lane 8i + j points at row j of square i.
DEVICE uint4 load_squares(const void* row) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(shared_address(row)));
  return v;
}

// The same, each transposed.
DEVICE uint4 load_transposed(const void* row) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(shared_address(row)));
  return v;
}

// A pair is two fp16 numbers in one register, the first in the low bits.
DEVICE unsigned make_pair(float first, float second) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

DEVICE float2 split_pair(unsigned pair) {
  float2 v;
  asm("{.reg .f16 a, b; mov.b32 {a,b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}" : "=f"(v.x), "=f"(v.y) : "r"(pair));
  return v;
}

// One of a pair's numbers in both places, which costs no instruction if the result goes to arithmetic on pairs.
DEVICE unsigned twice(unsigned pair, bool second) {
  unsigned short halves[2];
  asm("mov.b32 {%0,%1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1,%1};" : "=r"(pair) : "h"(second ? halves[1] : halves[0]));
  return pair;
}

DEVICE unsigned pair_subtract(unsigned a, unsigned b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE unsigned pair_multiply(unsigned a, unsigned b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE unsigned pair_fma(unsigned a, unsigned b, unsigned c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// 1 / x, to within a unit of the last place.
DEVICE float quick_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// `__expf`, without its three instructions for results below 2^-126, which become 0.
DEVICE float quick_exp(float x) {
  x *= 1.44269502f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// (a & mask) ^ b as one instruction, which the compiler doesn't find when two of them are constants.
DEVICE unsigned mask_xor(unsigned a, unsigned mask, unsigned b) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}

#endif
