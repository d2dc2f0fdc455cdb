"""Devices, their memory, and running compiled plans on them. From the top down:

- `LoadedExecutable` is a compiled function that is ready to run on one device.
- `Run` is one run of it, whose caller may donate arguments' buffers to be overwritten.
- `Replayer` keeps the buffers of a repeated plan at fixed addresses, so that its launches can be replayed.
- `PlanRunner` goes through one plan's launches and control flow.
- `LaunchSequence` is consecutive launches that reach the driver in one call, such as a CUDA graph.
- `BoundKernel` is one kernel with its arguments and launch size, checked against the device's limits.
- `CommandQueue` is the device's one in-order queue, with its lock and its handling of faults.
- `Driver` is the thin layer over OpenCL or CUDA.
"""
