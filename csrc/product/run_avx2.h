// One run of narrow sums with AVX2. Include it through tile.h.
//
// It takes all 16 registers: 0 to 11 for the sums, 12 and 13 for two of the right's three words, 14
// for the left's, and 15 for a product. A compiler spills, and is a third slower.
#pragma once

namespace minbert {

// `words`, `firsts` and `multiples` point into the tile's first strip.
template <int kRows, bool kLooksAhead>
MINBERT_INLINE void add_run(Ints (*wide)[3], const int32_t* left, Tile words, const Vec* firsts,
                            Tile multiples) {
  asm volatile(R"asm(
  .macro minbert_term w, sum, words, first
    .if \w == 0
      vpmaddubsw \words, %%ymm14, %%ymm\sum
      vpaddw \first, %%ymm\sum, %%ymm\sum
    .else
      vpmaddubsw \words, %%ymm14, %%ymm15
      vpaddw %%ymm15, %%ymm\sum, %%ymm\sum
    .endif
  .endm
  .macro minbert_row w, r, a, b, c
    .if \r < %c[rows]
      vpbroadcastd 32*\w+4*\r(%[left]), %%ymm14
      minbert_term \w, \a, %%ymm12, "(%[firsts])"
      minbert_term \w, \b, %%ymm13, "(%[firsts],%[stride])"
      minbert_term \w, \c, "32*\w(%[third])", "(%[firsts],%[stride],2)"
    .endif
  .endm
  .macro minbert_widen sum, multiple
    .if \sum < 3 * %c[rows]
      vpmaddwd %%ymm\multiple, %%ymm\sum, %%ymm\sum
      vpaddd 32*\sum(%[wide]), %%ymm\sum, %%ymm\sum
      vmovdqa %%ymm\sum, 32*\sum(%[wide])
    .endif
  .endm
  .irp w, 0, 1, 2, 3, 4, 5, 6, 7
    vmovdqa 32*\w(%[words]), %%ymm12
    vmovdqa 32*\w(%[words],%[stride]), %%ymm13
    .if (\w & 1) && %c[look]
      prefetcht0 32*\w+1024(%[left])
    .endif
    minbert_row \w, 0, 0, 1, 2
    minbert_row \w, 1, 3, 4, 5
    minbert_row \w, 2, 6, 7, 8
    minbert_row \w, 3, 9, 10, 11
  .endr
  vmovdqa (%[multiples]), %%ymm12
  vmovdqa (%[multiples],%[step]), %%ymm13
  vmovdqa (%[multiples],%[step],2), %%ymm14
  .irp sum, 0, 3, 6, 9
    minbert_widen \sum, 12
  .endr
  .irp sum, 1, 4, 7, 10
    minbert_widen \sum, 13
  .endr
  .irp sum, 2, 5, 8, 11
    minbert_widen \sum, 14
  .endr
  .purgem minbert_term
  .purgem minbert_row
  .purgem minbert_widen
  )asm"
               :
               : [rows] "i"(kRows), [look] "i"(int{kLooksAhead}), [wide] "r"(wide),
                 [left] "r"(left), [words] "r"(words[0]), [third] "r"(words[2]),
                 [firsts] "r"(firsts), [stride] "r"(words.stride * sizeof(Vec)),
                 [multiples] "r"(multiples.data), [step] "r"(multiples.stride * sizeof(Vec))
               : "memory", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8",
                 "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
}

}  // namespace minbert
