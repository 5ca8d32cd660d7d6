"""A GPU's memory as the driver sees it. Asking CUDA instead would leave a context on the GPU.

GPUs go by UUID, because NVML's order need not be CUDA's.
"""

import os
from contextlib import suppress

import pynvml

from rlfleet.core.units import format_size


def free_gpu_bytes(uuid: str) -> int | None:
    with suppress(pynvml.NVMLError):
        return int(pynvml.nvmlDeviceGetMemoryInfo(_handle(uuid)).free)
    return None


def describe_gpu(uuid: str, name: str) -> str:
    """A sentence on how much is free, and who holds the rest."""
    with suppress(pynvml.NVMLError):
        handle = _handle(uuid)
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        holders = [
            f"process {process.pid}{' (this learner)' if process.pid == os.getpid() else ''} "
            f"holds {format_size(process.usedGpuMemory or 0)}"
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        ]
        listed = f": {', '.join(holders)}" if holders else ""
        return f"{name} has {format_size(memory.free)} free of {format_size(memory.total)}{listed}."
    return f"NVML cannot say who holds {name}; try nvidia-smi."


def _handle(uuid: str) -> object:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(uuid)
