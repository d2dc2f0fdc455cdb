"""Matrix multiplication (GEMM): out[m, n] = sum over k of a[m, k] * b[k, n], for a batch of matrices.

Every GEMM kernel, here and in the targets' packages, works on these terms.

Operands  Only their index functions know strides and padding, so a convolution is an implicit GEMM. K comes
          as `runs` runs of `run` terms, and strides are constant within a run. A plain matmul has one run.
          So a is (batch, m, runs, run), b is (batch, runs, run, n), and out is (splits, batch, m, n).
Format    An operand's `format` is its dtype, or the name of an encoding such as float32 split into bfloat16.
Tiling    A tile has `block_m` x `block_n` results, and the main loop advances by `block_k`. A work-item
          (CUDA's thread) holds `thread_m` x `thread_n` accumulators in registers.
Split-K   If `chunk` is not 0, each split sums that many runs (or terms, if there is one run) into a matrix of
          its own, and a later kernel adds those up.
Epilogue  Fused elementwise ops run on each result before it is stored. For a binary layer, the epilogue may
          also pack the signs of each 32 results into a word.
Gates     In a step of an LSTM or a GRU, the columns are the cell's gates side by side, each `gate_width`
          wide. Any other matmul counts as one gate of width n.
"""
