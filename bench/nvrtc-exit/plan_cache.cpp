// Stands in for cuDNN's per-thread plan cache: it opens the real libnvrtc and closes it when its
// thread ends. Waits force the order that real runs hit by chance: the autograd thread unloads
// NVRTC while the main thread is walking the exit handlers.
#include <cxxabi.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>
#include <malloc.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <cstring>

namespace {

std::atomic<bool> exiting{false}, closing{false}, reused{false};

bool on_main_thread() { return getpid() == syscall(SYS_gettid); }

void wait_for(const std::atomic<bool>& flag) {
  for (int ms = 0; ms < 5000 && !flag; ++ms) usleep(1000);
}

struct PlanCache {
  void* nvrtc = nullptr;
  ~PlanCache() {
    if (!nvrtc) return;
    if (!on_main_thread()) wait_for(exiting);
    dlclose(nvrtc);
    if (!on_main_thread()) closing = true;
  }
};
thread_local PlanCache cache;

// Runs among NVRTC's own destructors and holds the unloading thread there.
void linger(void*) {
  if (on_main_thread()) return;
  closing = true;
  wait_for(reused);
}

// Runs on the main thread once it has freed the block of the exit list that `linger` is in. What a
// free block holds depends on the heap's addresses, and with it where the process dies; taking all
// free memory, which M_PERTURB fills, makes that the same place every time.
void reuse_freed_memory() {
  void* end = sbrk(0);
  for (int i = 0; i < 1'000'000 && sbrk(0) == end; ++i) {
    [[maybe_unused]] void* volatile block = malloc(1024);
  }
  reused = true;
  usleep(100'000);  // or the process might end before the other thread has gone on
}

void wait_for_close() {
  exiting = true;
  wait_for(closing);
}

struct Search {
  const char* path;
  void* dso_handle;
};

// A library's __dso_handle is the word in its data segment that points at itself.
int find_dso_handle(dl_phdr_info* library, size_t, void* data) {
  auto search = static_cast<Search*>(data);
  // The whole path, because a CUDA build of torch has loaded an NVRTC of its own.
  if (strcmp(library->dlpi_name, search->path)) return 0;
  for (int i = 0; i < library->dlpi_phnum; ++i) {
    const auto& segment = library->dlpi_phdr[i];
    if (segment.p_type != PT_LOAD || !(segment.p_flags & PF_W)) continue;
    auto word = reinterpret_cast<void**>((library->dlpi_addr + segment.p_vaddr + 7) & ~7ul);
    for (auto end = word + segment.p_filesz / sizeof(void*) - 1; word < end; ++word) {
      if (*word != word) continue;
      search->dso_handle = word;
      return 1;
    }
  }
  return 0;
}

void print_backtrace(int number) {
  void* frames[4];  // this handler, the signal's frame, the crash and its caller
  backtrace_symbols_fd(frames, backtrace(frames, 4), STDERR_FILENO);
  signal(number, SIG_DFL);
  raise(number);
}

void compile_kernel(void* nvrtc) {
  using Create = int(void**, const char*, const char*, int, const char**, const char**);
  void* program = nullptr;
  reinterpret_cast<Create*>(dlsym(nvrtc, "nvrtcCreateProgram"))(
      &program, "__global__ void k(float* x) { *x += 1; }", "k.cu", 0, nullptr, nullptr);
  reinterpret_cast<int (*)(void*, int, const char**)>(dlsym(nvrtc, "nvrtcCompileProgram"))(
      program, 0, nullptr);
  reinterpret_cast<int (*)(void**)>(dlsym(nvrtc, "nvrtcDestroyProgram"))(&program);
}

}  // namespace

extern "C" int build_plan(const char* nvrtc_path) {
  if (!(cache.nvrtc = dlopen(nvrtc_path, RTLD_NOW))) return 1;
  compile_kernel(cache.nvrtc);
  if (!on_main_thread()) return 0;

  Search search{nvrtc_path, nullptr};
  if (!dl_iterate_phdr(find_dso_handle, &search)) return 2;
  mallopt(M_PERTURB, 165);  // freed memory is overwritten, so its use cannot go unnoticed
  void* frame;
  backtrace(&frame, 1);  // its first call loads a library, which a signal handler cannot do
  signal(SIGSEGV, print_backtrace);
  atexit(reuse_freed_memory);
  for (int i = 0; i < 32; ++i) atexit([] {});  // a fresh heap block of glibc's exit list
  abi::__cxa_atexit(linger, nullptr, search.dso_handle);
  atexit(wait_for_close);
  return 0;
}
