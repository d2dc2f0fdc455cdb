"""Data parallelism. As in GSPMD, a step is traced for the whole batch and then partitioned among the ranks.

`ir.sharding` propagates shardings through one node, and `layout` through a graph. `order` schedules the
*exchanges* (all-reduces and all-gathers), `partition` builds one rank's graph, and `exchange` and `world`
communicate over MPI.
"""
