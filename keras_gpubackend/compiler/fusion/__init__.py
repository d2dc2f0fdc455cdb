"""Deciding which values are materialized, and which nodes share a kernel."""
