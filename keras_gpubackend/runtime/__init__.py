"""Devices, their memory, their programs, and running a plan on them."""
