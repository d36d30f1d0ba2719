"""Where training runs, and in what precision."""

import logging

import torch

from pgcn.model.errors import ModelError


def choose_device(name: str) -> torch.device:
    """Resolve the `device` setting. Raises ModelError if it names a GPU that does not exist."""
    if name == "auto":
        name = "cuda" if _has_working_gpu() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ModelError(f"the device is set to {name}, but torch finds no such GPU")
    return device


def _has_working_gpu() -> bool:
    """torch also finds GPUs that its build has no kernels for, or whose driver is too old."""
    if not torch.cuda.is_available():
        return False
    try:
        probe = torch.ones(2, 2, device="cuda")
        return bool((probe @ probe).sum().item())
    except (RuntimeError, AssertionError) as error:
        logging.getLogger(__name__).warning("Training on the CPU, as the GPU fails: %s", error)
        return False


def choose_precision(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it, as its matrix products are several times faster."""
    if device.type == "cuda":
        supports_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        supports_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if supports_bfloat16 else torch.float32
