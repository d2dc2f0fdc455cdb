"""From fused groups to a plan: kernels, their launch order, and their buffers."""
