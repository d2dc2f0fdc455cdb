"""Every op against the JAX backend: values, dtypes and gradients.

Each `cases_*.py` here holds a list `CASES`, written with the helpers in `table.py`. `oracle.py` evaluates
the same cases on JAX in a subprocess, and `test_parity.py` compares.
"""
