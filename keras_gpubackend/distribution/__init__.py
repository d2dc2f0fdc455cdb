"""Data parallelism: a step is traced for the whole batch, and each rank computes its own rows of that graph.

`routes` says how rows pass through one primitive, `layout` where each value of a graph lies, `order` when the
ranks exchange values, and `partition` writes one rank's graph. `exchange` and `world` carry the values.
"""
