"""Enqueuing kernel launches, within the device's limits."""
