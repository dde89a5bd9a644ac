#include "cpu/runtime.h"

#include <vector>

namespace minbert {
namespace {

// torch_parallel_for, from torch's stable C ABI. A thread pool of our own would fight with torch's
// spinning one, and linking to torch would tie the build to it.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t, int64_t, void*), void* context);
ParallelFor torch_parallel_for = nullptr;

}  // namespace

MINBERT_EXPORT int32_t minbert_abi_version() { return kAbiVersion; }

MINBERT_EXPORT void minbert_share_threads(ParallelFor function) { torch_parallel_for = function; }

void run_on_threads(int64_t limit, void (*work)(void*), void* context) {
  if (limit <= 1) return work(context);
  std::pair call{work, context};
  const auto body = [](int64_t, int64_t, void* pointer) {
    const auto& [work, context] = *static_cast<decltype(call)*>(pointer);
    work(context);
  };
  // It fails only when `work` throws, which means that scratch memory ran out.
  if (torch_parallel_for(0, limit, 1, body, &call) != 0) throw std::bad_alloc();
}

Vec* scratch(int64_t vectors) {
  thread_local std::vector<Vec> buffer;
  if (static_cast<int64_t>(buffer.size()) < vectors) buffer.resize(vectors);
  return buffer.data();
}

}  // namespace minbert
