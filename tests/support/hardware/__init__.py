"""Made-up GPU nodes: a stand-in NVML library that the real pynvml loads, and a sysfs tree beside it."""
