"""Kernel source from index functions. Nothing here depends on a dialect beyond `target.Dialect`."""
