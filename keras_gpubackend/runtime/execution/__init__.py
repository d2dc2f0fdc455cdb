"""Running a compiled executable on a device."""
