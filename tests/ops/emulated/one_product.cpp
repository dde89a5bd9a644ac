// One product of fp32 matrices, from stdin to stdout, for a processor that runs under qemu.
// Arguments: m, n, depth, whether each operand is transposed, and whether outliers are spared.
#include <cstdio>

#include "product/product.cpp"

namespace minbert {
extern "C" int32_t minbert_features();
extern "C" void minbert_share_threads(int32_t (*)(int64_t, int64_t, int64_t,
                                                  void (*)(int64_t, int64_t, void*), void*));
}  // namespace minbert

int main(int count, char** arguments) {
  using namespace minbert;
  if (count == 1) return std::printf("%d", minbert_features()) < 0;
  minbert_share_threads([](int64_t begin, int64_t end, int64_t, auto body, void* context) {
    body(begin, end, context);
    return 0;
  });
  const auto number = [&](int index) { return std::atoi(arguments[index]); };
  const int64_t m = number(1), n = number(2), depth = number(3);
  std::vector<float> inputs((m + n) * depth), out(m * n);
  if (std::fread(inputs.data(), sizeof(float), inputs.size(), stdin) != inputs.size()) return 1;
  const auto operand = [&](float* data, int64_t lines, int32_t transposed) {
    const int64_t rows = transposed ? depth : lines, columns = transposed ? lines : depth;
    return Operand{{{data}}, rows, rows, columns, transposed, false, number(6), Dtype::kFloat32};
  };
  const Operand left = operand(inputs.data(), m, number(4));
  const Operand right = operand(inputs.data() + m * depth, n, number(5));
  std::vector<Vec> workspace(minbert_product_workspace_bytes(left) / sizeof(Vec));
  minbert_product(left, right, {{out.data()}, nullptr, {}, m, n, false}, workspace.data(), 1);
  return std::fwrite(out.data(), sizeof(float), out.size(), stdout) != out.size();
}
