"""Judges our CUDA kernels by the machine code (SASS) that NVIDIA's compiler makes of them. Nothing is run."""
