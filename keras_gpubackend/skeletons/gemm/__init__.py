"""Matrix multiplication kernels that both dialects share. Convolutions use them as implicit GEMM."""
