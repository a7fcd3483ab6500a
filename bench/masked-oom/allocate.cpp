// Asks torch's real caching allocator for one layer's attention probabilities.
#include <c10/core/Allocator.h>

#include <atomic>
#include <iostream>

// As in CUDACachingAllocator.h, which would need the CUDA toolkit's headers.
namespace c10::cuda::CUDACachingAllocator {
struct CUDAAllocator : Allocator {
  virtual void* raw_alloc(size_t) = 0;
  virtual void* raw_alloc_with_stream(size_t, void*) = 0;
  virtual void raw_delete(void*) = 0;
  virtual void init(int devices) = 0;
};
extern std::atomic<CUDAAllocator*> allocator;
}  // namespace c10::cuda::CUDACachingAllocator

int main() {
  auto* allocator = c10::cuda::CUDACachingAllocator::allocator.load();
  try {
    allocator->init(1);
    allocator->raw_alloc(size_t{32} * 12 * 1024 * 1024 * 2);
  } catch (const c10::OutOfMemoryError& error) {
    std::cout << error.what_without_backtrace() << "\n";
    return 0;
  } catch (const c10::Error& error) {
    std::cout << "RuntimeError: " << error.what_without_backtrace() << "\n";
  }
  return 1;
}
