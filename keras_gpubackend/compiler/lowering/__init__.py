"""Rewriting a traced graph into the primitives for which a target has kernels."""
