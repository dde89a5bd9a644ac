// A linear layer's three matrix products.
//
// Every call packs both operands afresh, and rounds or quantises them as it does. That stands in
// for autocast's casts, and leaves no copy of a weight to go stale. The left operand is packed
// whole. The right is packed a slab at a time, by the thread that then uses it.
#include <numeric>
#include <vector>

#include "product/output.h"

namespace minbert {
namespace {

constexpr int64_t kRowStep = std::max<int64_t>(kLineStep, kTileRows);
constexpr int64_t kMaxWaitingRows = 1024;  // Their totals stay in the L2 cache between slabs.
constexpr int64_t kRowsTogether = 64;      // They reuse a tile's columns while those are in L1.
constexpr int64_t kTasksPerThread = 3;

// How the summed axis is cut.
struct Slabs {
  const int64_t depth, count;

  explicit Slabs(Range all)
      : depth(all.piece_size(all.pieces(kSlabDepth), kSlabStep)), count(all.pieces(depth)) {}

  int64_t vectors() const { return kHeaderVectors + depth / kPerWord; }
};

// Adds one slab's terms to a block of the output. Between slabs they wait in `totals`. Returns
// the sum of squares of what it stored.
double multiply_slab(Tile left, Tile slab, Range rows, Range columns, Range depth, bool is_last,
                     Totals* totals, const Output& out, Prefetches prefetches) {
  const int64_t words = round_up(depth.size(), kDepthStep) / kPerWord;
  double squares = 0;
  for (int64_t first = rows.begin; first < rows.end; first += kRowsTogether) {
    for (int64_t column = 0; column < columns.size(); column += kTileColumns) {
      for (int64_t row = first; row < std::min(first + kRowsTogether, rows.end); row += kTileRows) {
        if (is_last) out.prefetch(row, columns.begin + column);
        multiply_tile(*totals, depth.begin == 0, left.from_row(row / kWidth), row % kWidth,
                      slab.from_row(column / kWidth), words, prefetches);
        if (is_last) squares += out.store(*totals, row, columns.begin + column);
        if (depth.begin || !is_last) ++totals;  // With one slab, one tile's room serves them all.
      }
    }
  }
  return squares;
}

// Each block of rows packs the right operand again, so the threads share its lines first.
int64_t lines_per_task(Range columns, int64_t threads) {
  constexpr int64_t kStep = std::lcm<int64_t>(kLineStep, kTileColumns);
  int64_t lines = kSlabLines;
  while (columns.pieces(lines) < kTasksPerThread * threads && lines / 2 % kStep == 0) lines /= 2;
  return lines;
}

}  // namespace

MINBERT_EXPORT int64_t minbert_product_workspace_bytes(Operand left) {
  const Slabs slabs(left.depth());
  const int64_t strips = round_up(left.lines().size(), kRowStep) / kWidth;
  return strips * padded(slabs.count * slabs.vectors()) * sizeof(Vec);
}

// out[i, j] = left's line i . right's line j. Neither operand is empty. One thread sums an element
// from end to end, so no result depends on their number. Returns the sum of the output's squares,
// if it is wanted.
MINBERT_EXPORT double minbert_product(Operand left, Operand right, Output out, Vec* workspace,
                                      int64_t threads) {
  const Range rows = left.lines(), columns = right.lines(), depth = left.depth();
  const Slabs slabs(depth);
  const Tile packed{workspace, padded(slabs.count * slabs.vectors())};
  pack_left(packed, left, slabs.depth);

  const int64_t task_lines = lines_per_task(columns, threads), across = columns.pieces(task_lines);
  const int64_t down = std::max(slabs.count > 1 ? rows.pieces(kMaxWaitingRows) : 1,
                                ceil_div(kTasksPerThread * threads, across));
  const int64_t task_rows = rows.piece_size(down, kRowStep);
  const int64_t tasks = across * rows.pieces(task_rows),
                stride = padded(right_vectors(slabs.depth));
  const int64_t waiting_rows = slabs.count > 1 ? task_rows : kTileRows;
  std::vector<double> squares(tasks);
  parallel_for_with_next(tasks, [&](int64_t task, int64_t next) {
    [[maybe_unused]] const UnitInUse unit;
    const Tile slab{scratch((stride + waiting_rows) * task_lines / kWidth), stride};
    const Range lines = columns.piece(task % across, task_lines);
    for (int64_t s = 0; s < slabs.count; ++s) {
      const bool is_last = s + 1 == slabs.count;
      pack_right(slab, right, lines, depth.piece(s, slabs.depth));
      // Weights come from main memory: at 200 tokens, waiting for them would take a third of the
      // time.
      Prefetches upcoming{};
      if (!is_last || next < tasks) {
        upcoming = right.sources(columns.piece((is_last ? next : task) % across, task_lines),
                                 depth.piece((s + 1) % slabs.count, slabs.depth));
      }
      squares[task] = multiply_slab(
          {packed.data + s * slabs.vectors(), packed.stride}, slab,
          rows.piece(task / across, task_rows), lines, depth.piece(s, slabs.depth), is_last,
          reinterpret_cast<Totals*>(slab[task_lines / kWidth]), out, upcoming);
    }
  });
  return std::accumulate(squares.begin(), squares.end(), 0.0);
}

// The benchmarks' arithmetic ceiling. Returns the operations that it did.
MINBERT_EXPORT int64_t minbert_spin_dot_products(int64_t tasks) {
  std::atomic<int64_t> words{0};
  parallel_for(tasks, 4, [&](int64_t) {
    [[maybe_unused]] const UnitInUse unit;
    words += spin(1000);
  });
  return words * kPerWord * 2;
}

}  // namespace minbert
