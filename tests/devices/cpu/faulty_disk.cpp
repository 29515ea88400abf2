// Preloaded into a test's process, this spoils the reads of one range of one file. Nothing of that file is ever cached.
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

namespace {

enum Fault { NONE, FAIL, HANG, DRIBBLE };

std::atomic<long> fault{NONE}, inode, first, end, hanging, calls;

bool is_faulty(int descriptor) {
  struct stat status;
  return fault != NONE && !fstat(descriptor, &status) && long(status.st_ino) == inode;
}

ssize_t fail(int cause) {
  errno = cause;
  return -1;
}

}  // namespace

extern "C" {

void spoil(long new_fault, long new_inode, long new_first, long new_end) {
  inode = new_inode, first = new_first, end = new_end, fault = new_fault;
}

long hanging_reads() { return hanging; }

ssize_t pread(int descriptor, void* out, size_t bytes, off_t offset) {
  if (is_faulty(descriptor) && offset < end && offset + long(bytes) > first) {
    if (fault == FAIL) return fail(EIO);
    if (fault == DRIBBLE) {  // late, interrupted, and cut short at an unaligned place
      long call = calls++;
      usleep(call % 5 * 100);
      if (call % 3 == 0) return fail(EINTR);
      if (call % 3 == 1 && bytes > 5000) bytes = 4096 + call % 2;
    }
    hanging++;
    while (fault == HANG) usleep(1000);
    hanging--;
  }
  return syscall(SYS_pread64, descriptor, out, bytes, offset);
}

ssize_t preadv2(int descriptor, const iovec* targets, int count, off_t offset, int flags) {
  return is_faulty(descriptor) ? fail(EAGAIN) : syscall(SYS_preadv2, descriptor, targets, count, offset, 0, flags);
}
}
