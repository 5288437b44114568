"""The device on which the networks run, and its precision."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Self

import torch
from torch import nn

from everlearn.config.precisions import check_precision
from everlearn.errors import UserError
from everlearn.runtime import distributed

_PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def _has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # Ask the CPU: oneDNN also calls bf16 "supported" where it would be emulated, and slow.
    native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return bool(native) and torch.backends.mkldnn.is_available()


@dataclass(frozen=True)
class Device:
    torch_device: torch.device
    dtype: torch.dtype  # of the backbone's arithmetic; weights and losses stay float32
    use_cuda_graphs: bool = False  # training steps are replayed as CUDA graphs

    @classmethod
    def resolve(cls, name: str = "auto", precision: str = "auto") -> Self:
        """Return the device `name` ("auto", "cpu", "cuda" or "cuda:N") with `precision`."""
        check_precision(precision)
        gpu_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        available_names = ["cpu", "cuda", *gpu_names] if gpu_names else ["cpu"]
        if name == "auto":
            name = "cuda" if gpu_names else "cpu"
        if name not in available_names:
            raise UserError(
                f"The device {name!r} is not available. "
                f"Choose from auto, {', '.join(available_names)}."
            )
        torch_device = torch.device(
            distributed.get_local_gpu(len(gpu_names)) if name == "cuda" else name
        )
        if precision == "auto":
            precision = "bfloat16" if _has_native_bf16(torch_device) else "float32"
        graphs = torch_device.type == "cuda" and os.environ.get("EVERLEARN_CUDA_GRAPHS") == "1"
        return cls(
            torch_device, _PRECISIONS[precision], graphs and distributed.get_world_size() == 1
        )

    @property
    def use_winograd(self) -> bool:
        """Whether training takes Winograd's convolutions, which pay where multiplying is slow."""
        is_avx2_cpu = (
            self.torch_device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2"
        )
        return is_avx2_cpu and self.dtype == torch.float32

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.torch_device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    @contextmanager
    def use_deterministic_kernels(self) -> Iterator[None]:
        """Restrict cuDNN to deterministic algorithms, so that a seed gives one result."""
        was_deterministic = torch.backends.cudnn.deterministic
        torch.backends.cudnn.deterministic = was_deterministic or self.torch_device.type == "cuda"
        try:
            yield
        finally:
            torch.backends.cudnn.deterministic = was_deterministic

    def move_module[Module: nn.Module](self, module: Module) -> Module:
        return module.to(self.torch_device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def describe_environment(self) -> dict[str, Any]:
        """What a result depends on, beside its data and settings."""
        on_gpu = self.torch_device.type == "cuda"
        processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        return {
            "everlearn": version("everlearn"),
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "device": str(self.torch_device),
            "hardware": torch.cuda.get_device_name(self.torch_device) if on_gpu else processor,
            "threads": torch.get_num_threads(),
            "processes": distributed.get_world_size(),
            "cuda_graphs": self.use_cuda_graphs,
            "precision": str(self.dtype).removeprefix("torch."),
        }
