// Runs CUDA kernels on a CPU, to find their mistakes without a GPU. It stands in for the PTX and CUDA's built-ins.
// Blocks run one after the other or, with SIDE_BY_SIDE, each on a thread of the host.
// Each thread of a block is a fiber, which runs until it must wait for its warp or block.
#ifdef SIDE_BY_SIDE
#define PER_BLOCK static thread_local
#else
#define PER_BLOCK static
#endif
#define DS4SERVE_PTX
#define DS4SERVE_SYSTEM_PTX
#define DEVICE inline
#define __global__
#define __device__
#define __host__
#define __noinline__
#define __shared__ PER_BLOCK
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))

struct __align__(16) uint4 {
  unsigned x, y, z, w;
};
struct __align__(8) uint2 {
  unsigned x, y;
};
struct __align__(8) float2 {
  float x, y;
};
struct dim3 {
  unsigned x, y, z;
};
PER_BLOCK dim3 threadIdx, blockIdx;
static dim3 blockDim, gridDim;

extern "C" {
float expf(float), logf(float), log1pf(float), sqrtf(float), rintf(float), fabsf(float), fmaxf(float, float);
float fmaf(float, float, float), copysignf(float, float);
double rint(double), ceil(double), sin(double), cos(double);
int pthread_create(unsigned long*, const void*, void*(*)(void*), void*), pthread_join(unsigned long, void**);
int clock_gettime(int, long*), usleep(unsigned);
void emulator_switch(void** from, void* to);
}

asm(R"(.text
.hidden emulator_switch
emulator_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret)");

namespace emulator {

struct Barrier {
  int arrived, members, round;
  void open_if_full() {
    if (arrived == members) arrived = 0, round++;
  }
};

struct Fiber {
  void* stack;
  const Barrier* barrier;
  int round, exchanges;
  bool done;
};

constexpr int MOST_SIDE_BY_SIDE = 4;
using Stacks = char[1024][16 << 10];
static __align__(16) Stacks all_stacks[MOST_SIDE_BY_SIDE];
PER_BLOCK __align__(128) unsigned char shared[227 << 10];
PER_BLOCK Fiber fibers[1024];
PER_BLOCK Barrier block, warps[32], named[16];
PER_BLOCK void* scheduler;
static void (*body)();
static unsigned shared_bytes;

static void wait(Barrier& barrier) {
  Fiber& self = fibers[threadIdx.x];
  self.barrier = &barrier, self.round = barrier.round;
  barrier.arrived++, barrier.open_if_full();
  if (barrier.round == self.round) emulator_switch(&self.stack, scheduler);
}

// Every lane's value. Two buffers take turns, so one barrier is enough.
template <class T>
const T* exchange(const T& value) {
  PER_BLOCK T values[32][2][32];
  T* of_warp = values[threadIdx.x / 32][fibers[threadIdx.x].exchanges++ % 2];
  of_warp[threadIdx.x % 32] = value;
  wait(warps[threadIdx.x / 32]);
  return of_warp;
}

static void run_thread() {
  body();
  fibers[threadIdx.x].done = true;
  block.members--, block.open_if_full();
  warps[threadIdx.x / 32].members--, warps[threadIdx.x / 32].open_if_full();
  emulator_switch(&fibers[threadIdx.x].stack, scheduler);
}

// False if the threads wait for each other forever.
static bool run_block(Stacks& stacks) {
  block = {0, (int)blockDim.x, 0};
  for (Barrier& barrier : named) barrier = {};
  for (unsigned i = 0; i < blockDim.x; i++) {
    warps[i / 32] = {0, int(i % 32 + 1), 0};
    void** top = (void**)(stacks[i] + sizeof stacks[i] - i % 32 * 64);
    top[-2] = (void*)run_thread;
    fibers[i] = {top - 8, nullptr, 0, 0, false};
  }
  for (bool moved = true; moved;) {
    moved = false;
    for (unsigned i = 0; i < blockDim.x; i++) {
      Fiber& fiber = fibers[threadIdx.x = i];
      if (fiber.done || (fiber.barrier && fiber.barrier->round == fiber.round)) continue;
      moved = true, emulator_switch(&scheduler, fiber.stack);
    }
  }
  return block.members == 0;
}

static bool shared_is_overrun() {
  for (unsigned i = shared_bytes; i < sizeof shared; i++)
    if (shared[i] != 0xff) return true;
  return false;
}

static int run_blocks() {
#ifdef SIDE_BY_SIDE
  auto run_one = [](void* index) {
    blockIdx = {unsigned((long)index), 0, 0};
    __builtin_memset(shared, 0xff, sizeof shared);
    return (void*)(!run_block(all_stacks[blockIdx.x]) ? 2l : shared_is_overrun() ? 3l : 0l);
  };
  unsigned long threads[MOST_SIDE_BY_SIDE];
  long worst = 0, fault;
  for (long i = 0; i < gridDim.x; i++) pthread_create(&threads[i], nullptr, run_one, (void*)i);
  for (long i = 0; i < gridDim.x; i++) pthread_join(threads[i], (void**)&fault), worst = fault ? fault : worst;
  return worst;
#else
  __builtin_memset(shared, 0xff, sizeof shared);
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
        if (!run_block(all_stacks[0])) return 2;
  return shared_is_overrun() ? 3 : 0;
#endif
}

template <class T>
T read(const char* at) {
  T value;
  __builtin_memcpy(&value, at, sizeof value);
  return value;
}

// launch is the grid, the threads, the shared bytes, the number of parameters and their sizes.
// Returns 1 if the parameters don't fit the kernel, 2 on a deadlock, and 3 if shared memory was overrun.
template <class... Parameters>
int run(void (*kernel)(Parameters...), const unsigned* launch, const char* parameters) {
  const unsigned* size = launch + 6;
  if (launch[5] != sizeof...(Parameters) || !((*size++ == sizeof(Parameters)) && ...)) return 1;
  static const char* first;
  static void (*function)(Parameters...);
  first = parameters, function = kernel;
  body = [] {
    struct Call {
      Call(Parameters... values) { function(values...); }
    };  // braces read the values in order
    const char* at = first;
    Call{read<Parameters>((at += sizeof(Parameters)) - sizeof(Parameters))...};
  };
  gridDim = {launch[0], launch[1], launch[2]}, blockDim = {launch[3], 1, 1}, shared_bytes = launch[4];
  return run_blocks();
}

inline float half_of(unsigned pair, int i) { return __builtin_bit_cast(_Float16, (unsigned short)(pair >> 16 * i)); }

}  // namespace emulator

template <class A, class B>
auto min(A a, B b) {
  return a < b ? a : b;
}
template <class A, class B>
auto max(A a, B b) {
  return a > b ? a : b;
}
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float quick_inverse(float x) { return 1 / x; }
inline float __expf(float x) { return expf(x); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline void sincospif(float x, float* s, float* c) { *s = sin(x * 3.141592653589793), *c = cos(x * 3.141592653589793); }
template <class T>
T atomicAdd(T* at, T value) {
  return __atomic_fetch_add(at, value, __ATOMIC_RELAXED);
}
inline void atomicMin(int* at, int value) {
  for (int old = *at;
       value < old && !__atomic_compare_exchange_n(at, &old, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED);) {
  }
}
inline int atomicExch(int* at, int value) { return __atomic_exchange_n(at, value, __ATOMIC_RELAXED); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

inline void __syncthreads() { emulator::wait(emulator::block); }

inline void meet() { __syncthreads(); }

inline int __syncthreads_or(int own) {
  PER_BLOCK int any;
  any |= own != 0, __syncthreads();
  int result = any;
  __syncthreads(), any = 0, __syncthreads();
  return result;
}

template <class T>
T __shfl_sync(unsigned, T value, int lane, int width = 32) {
  return emulator::exchange(value)[threadIdx.x % 32 / width * width + lane % width];
}
template <class T>
T __shfl_xor_sync(unsigned, T value, int bits) {
  return __shfl_sync(0, value, threadIdx.x ^ bits);
}
template <class T>
T __shfl_up_sync(unsigned, T value, int distance) {
  return __shfl_sync(0, value, threadIdx.x % 32 < distance ? threadIdx.x : threadIdx.x - distance);
}

inline unsigned __ballot_sync(unsigned, bool own) {
  const bool* all = emulator::exchange(own);
  unsigned bits = 0;
  for (int i = 0; i < 32; i++) bits |= unsigned(all[i]) << i;
  return bits;
}

inline long long load_acquire(const long long& word) { return __atomic_load_n(&word, __ATOMIC_ACQUIRE); }
inline void store_release(long long& word, long long value) { __atomic_store_n(&word, value, __ATOMIC_RELEASE); }
inline uint4 load_fresh(const void* address) { return *(const uint4*)address; }
inline void __threadfence() {}
inline void __threadfence_system() {}
inline void nap() { usleep(20); }
inline long long nanoseconds() {
  long time[2];
  return clock_gettime(1, time), time[0] * 1000000000 + time[1];
}

inline void __syncwarp() {}
inline void let_next_start() {}
inline void await_previous() {}
inline unsigned char* dynamic_shared() { return emulator::shared; }
inline unsigned shared_address(const void* at) { return (const unsigned char*)at - emulator::shared; }
inline const void* shared_at(unsigned address) { return emulator::shared + address; }
inline unsigned twice(unsigned pair, bool second) { return __byte_perm(pair, 0, second ? 0x3232 : 0x1010); }
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int i = 0; i < 32; i += 8) sum += (a >> i & 255) * (b >> i & 255);
  return sum;
}
inline void prefetch(const void*, int) {}
inline uint4 load_once(const void* address) { return *(const uint4*)address; }
inline uint2 load_two_once(const void* address) { return *(const uint2*)address; }
inline uint4 load_past_l1(const void* address) { return *(const uint4*)address; }
template <int BYTES>
uint2 load_small(const void* at) {
  return BYTES == 8 ? *(const uint2*)at : uint2{BYTES == 4 ? *(const unsigned*)at : *(const unsigned short*)at};
}
inline void copy_async(void* shared, const void* global) { *(uint4*)shared = *(const uint4*)global; }
inline void commit_copies() {}
template <int PENDING>
void await_copies() {}
inline unsigned mask_xor(unsigned a, unsigned mask, unsigned b) { return (a & mask) ^ b; }
inline unsigned make_pair(float first, float second) {
  return __builtin_bit_cast(unsigned short, (_Float16)first) | __builtin_bit_cast(unsigned short, (_Float16)second)
                                                                   << 16;
}

inline float2 split_pair(unsigned pair) { return {emulator::half_of(pair, 0), emulator::half_of(pair, 1)}; }

inline unsigned pair_fma(unsigned a, unsigned b, unsigned c) {
  using emulator::half_of;
  return make_pair(fmaf(half_of(a, 0), half_of(b, 0), half_of(c, 0)),
                   fmaf(half_of(a, 1), half_of(b, 1), half_of(c, 1)));
}

inline unsigned pair_multiply(unsigned a, unsigned b) { return pair_fma(a, b, 0x80008000); }
inline unsigned pair_subtract(unsigned a, unsigned b) { return pair_fma(b, 0xbc00bc00, a); }

inline unsigned transpose(unsigned pair) {
  const unsigned* all = emulator::exchange(pair);
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  auto at = [&](int row) { return all[4 * row + g / 2] >> g % 2 * 16 & 0xffff; };
  return at(2 * t) | at(2 * t + 1) << 16;
}

inline float quick_exp(float x) { return __expf(x); }

inline uint4 load_squares(const void* row) {
  const void* const* rows = emulator::exchange(row);
  auto pair = [&](int square) { return ((const unsigned*)rows[8 * square + threadIdx.x % 32 / 4])[threadIdx.x % 4]; };
  return {pair(0), pair(1), pair(2), pair(3)};
}

inline uint4 load_transposed(const void* row) {
  const void* const* rows = emulator::exchange(row);
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  auto at = [&](int index) -> unsigned { return static_cast<const unsigned short*>(rows[index])[g]; };
  auto pair = [&](int square) { return at(8 * square + 2 * t) | at(8 * square + 2 * t + 1) << 16; };
  uint4 squares = {pair(0), pair(1), pair(2), pair(3)};
  return squares;
}

[[gnu::noinline]] inline void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
                                  unsigned b1) {
  using emulator::half_of;
  struct Fragments {
    float a[2][4], b[4];
  } own;
  for (int k = 0; k < 4; k++) {
    own.a[0][k] = half_of(k < 2 ? a0 : a2, k % 2), own.a[1][k] = half_of(k < 2 ? a1 : a3, k % 2);
    own.b[k] = half_of(k < 2 ? b0 : b1, k % 2);
  }
  const Fragments* all = emulator::exchange(own);
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; i++) {
    double sum = c[i];  // as on Hopper, the order of an mma's products doesn't matter
    for (int part = 0; part < 4; part++)
      for (int k = 0; k < 4; k++) sum += all[4 * g + part].a[i / 2][k] * all[4 * (2 * t + i % 2) + part].b[k];
    c[i] = sum;
  }
}

// Two numbers of a matrix in Hopper's layout. They follow each other in a line, or with `across` in adjacent lines.
inline unsigned swizzled_pair(unsigned start, unsigned line, unsigned within, bool across = false) {
  auto number = [&](unsigned line, unsigned within) -> unsigned {
    unsigned at = start + 8 * line + within / 8;
    return ((const unsigned short*)shared_at(16 * (at ^ at / 8 % 8)))[within % 8];
  };
  return number(line, within) | number(line + across, within + !across) << 16;
}

template <bool TRANSPOSED = false, int COUNT>
void start_mmas(float (&c)[COUNT][4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b, int adds = 1) {
  auto pair = [&](int k, int column) {
    return TRANSPOSED ? swizzled_pair(b, k, column, true) : swizzled_pair(b, column, k);
  };
  for (int n = 0, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4; n < COUNT; n++) {
    if (!adds) c[n][0] = c[n][1] = c[n][2] = c[n][3] = 0;
    mma(c[n], a0, a1, a2, a3, pair(2 * t, 8 * n + g), pair(2 * t + 8, 8 * n + g));
  }
}

template <int COLUMNS>
void start_wide_mmas(float (&c)[16][4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b) {
  start_mmas((float (&)[COLUMNS / 8][4])c, a0, a1, a2, a3, b);
}

inline void start_narrow_mmas(float (&c)[4][4], unsigned a, unsigned b, int adds) {
  auto own = [&](int i) {
    return swizzled_pair(a, threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + i % 2 * 8,
                         threadIdx.x % 4 * 2 + i / 2 * 8);
  };
  start_mmas(c, own(0), own(1), own(2), own(3), b, adds);
}

template <int BYTES>
void copy_or_clear(unsigned shared, const void* global, bool copies) {
  for (int i = 0; i < BYTES; i++) emulator::shared[shared + i] = copies ? ((const unsigned char*)global)[i] : 0;
}

template <int THREADS>
void arrive(int number) {
  emulator::exchange(0);  // a warp arrives as one
  emulator::Barrier& barrier = emulator::named[number];
  barrier.members = THREADS, barrier.arrived++, barrier.open_if_full();
}
template <int THREADS>
void arrive_and_wait(int number) {
  emulator::named[number].members = THREADS, emulator::wait(emulator::named[number]);
}
template <int COUNT>
void set_registers() {}

inline void open_mmas() {}
inline void commit_mmas() {}
template <int PENDING>
void await_mmas() {}
template <class T>
void hold(T&) {}
inline void publish_copies() {}
