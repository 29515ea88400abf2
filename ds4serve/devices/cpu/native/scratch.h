// Memory for the length of one op or task.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

// It starts at its planned size. If that is ever too small it grows, once, rather than fail a request.
class alignas(64) Scratch {
 public:
  explicit Scratch(size_t bytes) : capacity_(lines(bytes)), block_(new Line[capacity_]) {}

  // Uninitialized, and aligned to a cache line.
  template <class T>
  T* take(size_t count) {
    size_t start = used_, size = lines(count * sizeof(T));
    used_ += size;
    if (used_ <= capacity_) return reinterpret_cast<T*>(block_.get() + start);
    return reinterpret_cast<T*>(overflow_.emplace_back(std::unique_ptr<Line[]>(new Line[size])).get());
  }

  void clear() {
    overflow_.clear();
    if (used_ > capacity_) {
      block_.reset(new Line[used_]);
      capacity_ = used_;
    }
    used_ = 0;
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  static size_t lines(size_t bytes) { return (bytes + sizeof(Line) - 1) / sizeof(Line); }

  size_t capacity_, used_ = 0;
  std::unique_ptr<Line[]> block_;
  std::vector<std::unique_ptr<Line[]>> overflow_;
};
