"""Fused attention kernels for GPUs with shared memory."""
