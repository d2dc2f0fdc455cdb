"""Fused attention kernels for GPUs with shared memory, and in `common` what they share with the CPU's."""
