"""Where work goes when the user does not say."""

import torch

from normfast.ops import backend

Device = str | torch.device | None


def _accelerators() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    count = torch.get_device_module(kind).device_count() if kind else 0
    return [torch.device(kind.type, index) for index in range(count)] if kind else []


def usable_devices() -> list[torch.device]:
    """Return the CPU, and then each GPU that normfast has kernels for."""
    return [torch.device("cpu"), *filter(backend.candidates, _accelerators())]


def has_bf16(device: torch.device) -> bool:
    """Whether it multiplies in bfloat16 itself. Emulating that is many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    features = torch.cpu.get_capabilities()
    return device.type != "cpu" or any(map(features.get, ("amx_bf16", "avx512_bf16", "bf16")))


def choose_device(wanted: Device = None) -> torch.device:
    """Return `wanted`, or else torch's current GPU if normfast serves it, or else the CPU."""
    try:
        device = torch.device(usable_devices()[-1].type if wanted is None else wanted)
    except RuntimeError as error:
        raise ValueError(f"device must be such as 'cpu' or 'cuda:0', got {wanted!r}") from error
    if device.type != "cpu" and torch.device(device.type, device.index or 0) not in _accelerators():
        found = ", ".join(map(str, ["cpu", *_accelerators()]))
        raise ValueError(f"the device {device} is not available: torch finds only {found}")
    return device
