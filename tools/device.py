"""Prints the device that a program would use, and says so if that is not a real GPU."""

from keras_gpubackend.runtime.selection import current_device

NO_GPU = "This is not a GPU, so its times say nothing about one."

if __name__ == "__main__":
    device = current_device()
    print("device:", f"{device.label} {device.driver.profile.name}" if device else "reference NumPy")
    # Only simulators ask for buffers of exact size, and they call themselves GPUs.
    if not device or not device.driver.is_gpu or device.driver.profile.exact_buffers:
        print(NO_GPU)
