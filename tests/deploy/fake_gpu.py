"""Serves a learner's resource metrics from a fake torch and NVML. Runs in the slim image."""

import os
import sys
from types import SimpleNamespace

import pynvml
from prometheus_client import CollectorRegistry

from rlfleet.runtime import http
from rlfleet.runtime.resource_metrics import register_resource_metrics

GIB = 2**30

cuda = SimpleNamespace(
    is_initialized=lambda: True,
    device_count=lambda: 1,
    memory_allocated=lambda _: 1 * GIB,
    max_memory_allocated=lambda _: 2 * GIB,
    memory_reserved=lambda _: 3 * GIB,
    max_memory_reserved=lambda _: 3 * GIB,
    get_device_properties=lambda _: SimpleNamespace(uuid="fake"),
)
sys.modules["torch"] = SimpleNamespace(cuda=cuda)
pynvml.nvmlInit = lambda: None
pynvml.nvmlDeviceGetHandleByUUID = lambda uuid: uuid
pynvml.nvmlDeviceGetMemoryInfo = lambda _: SimpleNamespace(used=4 * GIB, total=16 * GIB)
pynvml.nvmlDeviceGetUtilizationRates = lambda _: SimpleNamespace(gpu=80)

registry = CollectorRegistry()
register_resource_metrics(registry, uses_gpu=True)
labels = {"run": os.environ["RLFLEET_RUN_NAME"], "role": "learner"}
app = http.create_app(is_live=bool, is_ready=bool, status=dict, registry=registry, labels=labels)
http.serve_forever(app, http.listen("", 8080))
