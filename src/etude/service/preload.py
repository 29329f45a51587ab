"""The imports of the fork server. They must start no thread, and must not touch a GPU."""

import os
from importlib import import_module

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
for name in (
    "etude.service.jobs.runner",
    "etude.service.models.host",
    "etude.training.assembly",
    "matplotlib.figure",
    "matplotlib.backends.backend_agg",
):
    import_module(name)
