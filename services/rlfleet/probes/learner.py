"""Measures a learner: the real network and optimiser, and real updates of a few sizes."""

import os
from collections.abc import Iterator

import numpy as np
import torch

from rlfleet.agents.batch import Batch
from rlfleet.core.errors import Refusal
from rlfleet.core.manifest import Manifest
from rlfleet.core.table import TableSpec
from rlfleet.learner.building import build_updater
from rlfleet.learner.device import choose_device, describe_free_memory
from rlfleet.learner.state import lasting_tensors
from rlfleet.planning.measurements import LearnerCosts, Line
from rlfleet.probes.growth import growing_sizes, peak_bytes


def measure(manifest: Manifest, shell: int) -> Iterator[LearnerCosts]:
    learner, table = manifest.settings.learner, manifest.table
    torch.set_num_threads(int(os.environ.get("RLFLEET_THREADS", 1)))
    try:
        device, refusal = choose_device(learner.device), None
    except Refusal as error:
        device, refusal = torch.device("cpu"), str(error)
    gpu = _GpuMeter(device) if device.type == "cuda" else None
    updater = build_updater(manifest, device)
    objective = updater.objective
    at_rest = peak_bytes()

    peaks: dict[int, int] = {}
    most_rows = min(table.batch_size, learner.micro_batch_rows or table.batch_size)
    for rows in growing_sizes(most_rows, slow_seconds=2.5):
        batch = blank_batch(table, rows)
        # The second update finds the heap as later ones will.
        for updates in range(2):
            updater.update(batch, updates)
        if updater.out_of_memory:
            return
        batch_bytes = table.batch_bytes * rows // table.batch_size
        peaks[rows] = peak_bytes() - batch_bytes
        yield LearnerCosts(
            shell=shell,
            weights=sum(t.nbytes for t in objective.modules["network"].state_dict().values()),
            state=sum(t.nbytes for t in lasting_tensors(objective).values()),
            at_rest=at_rest,
            by_rows=Line.through(peaks),
            device_refusal=refusal,
            gpu_by_rows=gpu.line_with(rows, batch_bytes) if gpu else None,
            gpu_free=gpu.free if gpu else None,
            gpu_holders=gpu.holders if gpu else "",
        )


def blank_batch(table: TableSpec, items: int) -> Batch:
    """Of the real shapes. What an update needs does not depend on the values."""

    def zeros(kept: str, *lead: int) -> dict[str, torch.Tensor]:
        return {
            name: torch.from_numpy(np.full((*lead, *column.shape), 0, column.dtype))
            for name, column in table.columns.items()
            if column.kept == kept
        }

    valid = torch.ones(table.window.rows, items, dtype=torch.bool)
    drawn = {"id": torch.arange(items), "probability": torch.ones(items)}
    return Batch(
        zeros("always", table.window.rows, items) | {"valid": valid},
        zeros("at_window_start", items) | drawn,
    )


class _GpuMeter:
    # What torch's own figures leave out. NVML would count other processes too.
    _CONTEXT_BYTES = 600 * 2**20

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._peaks: dict[int, int] = {}
        self.holders = describe_free_memory(device)
        self.free = torch.cuda.mem_get_info(device)[0] + self._CONTEXT_BYTES

    def line_with(self, rows: int, batch_bytes: int) -> Line:
        reserved = torch.cuda.max_memory_reserved(self._device)
        self._peaks[rows] = reserved + self._CONTEXT_BYTES - batch_bytes
        torch.cuda.empty_cache()
        return Line.through(self._peaks)
