// The C interface that `../library.py` loads. No exception crosses it: a failure comes back as a message.
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>

#include "calls.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace {

// A step is a list of calls, each this and then its fields.
struct CallHeader {
  char name[24];
  Int bytes;
};

template <class Call>
void decode_and_run(Machine& machine, const byte* fields) {
  Call call;
  std::memcpy(&call, fields, sizeof call);
  call.run(machine);
}

struct Kind {
  std::string_view name;
  Int bytes;
  void (*run)(Machine&, const byte*);
};

#define KIND(Call) \
  Kind { #Call, sizeof(Call), decode_and_run<Call> }
constexpr Kind KINDS[] = {
    KIND(Matmul), KIND(Normalize), KIND(RopeStore), KIND(Attention),    KIND(Route),           KIND(Experts),
    KIND(Embed),  KIND(Gather),    KIND(Sample),    KIND(HyperConnect), KIND(LatentAttention), KIND(Compress),
    KIND(Index),  KIND(Quantize),  KIND(Load),      KIND(Scan)};

const Kind& kind_of(const CallHeader& header) {
  for (const Kind& kind : KINDS) {
    if (kind.name == header.name && kind.bytes == header.bytes) return kind;
  }
  throw std::runtime_error("the CPU kernels were built from other sources than this package's; run `make build`");
}

template <class Function>
const char* failure_of(Function function) {
  thread_local std::string message;
  try {
    function();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return "the CPU kernels ran out of memory";
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace

// Those that this processor runs, the best first.
EXPORTED const char* instruction_sets() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "avx2 portable";
#endif
  return "portable";
}

EXPORTED const char* open_machine(Int threads, Int thread_bytes, Int shared_bytes, const byte* grid, Machine** out) {
  return failure_of([&] { *out = new Machine{Pool(threads, thread_bytes), Scratch(shared_bytes), Codebook(grid)}; });
}

EXPORTED void close_machine(Machine* machine) { delete machine; }

EXPORTED const char* run_step(Machine* machine, const byte* calls, Int bytes) {
  const char* failure = failure_of([&] {
    for (Int at = 0; at < bytes;) {
      CallHeader header;
      std::memcpy(&header, calls + at, sizeof header);
      machine->shared.clear();
      kind_of(header).run(*machine, calls + at + sizeof header);
      at += sizeof header + header.bytes;
    }
  });
  machine->pool.rest();
  return failure;
}
