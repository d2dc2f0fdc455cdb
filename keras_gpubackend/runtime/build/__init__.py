"""Building kernels with the driver's compiler, and caching the results on disk."""
