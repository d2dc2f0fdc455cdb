"""Device memory: a caching allocator, and the scratch buffers that all executables share."""
