"""Matrix multiplication (GEMM): out[m, n] = sum over k of a[m, k] * b[k, n], for a batch of matrices.

Every GEMM kernel, here and in the targets' packages, works on these terms.

Operands  Only their index functions know strides and padding, so a convolution is an implicit GEMM. K comes
          as `runs` runs of `run` terms, and strides are constant within a run. A plain matmul has one run.
Tiling    A tile has `block_m` x `block_n` results, and the main loop advances by `block_k`. A work-item
          (CUDA's thread) holds `thread_m` x `thread_n` accumulators in registers.
Split-K   If `chunk` is not 0, each split sums that many runs (or terms, if there is one run) into a matrix of
          its own, and a later kernel adds those up.
Epilogue  Fused elementwise ops run on each result before it is stored. For a binary layer, the epilogue may
          also pack the signs of each 32 results into a word.
"""
