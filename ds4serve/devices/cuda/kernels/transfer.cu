// A step's inputs and results are small, and a kernel moves them over the link sooner than a copy engine does.
// It is launched without PDL on either side.
template <int THREADS>
__global__ void transfer(const unsigned* source, unsigned* target, int words) {
  if (int at = blockIdx.x * THREADS + threadIdx.x; at < words) target[at] = *(const volatile unsigned*)(source + at);
}
