"""Generates kernel source from index functions. It knows a language only through `target.Dialect`."""
