"""Deciding which values are stored in memory, and which nodes share a kernel."""
