"""torch's generators, which a learner draws dropout masks and sampled weights from."""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch


def seed_torch(device: torch.device, seed: int) -> None:
    """Seed the host's and the device's. `torch.manual_seed` visits every device, which is too slow for each step."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    if device.type == "mps":
        torch.mps.manual_seed(seed)


def keeping_random_state(device: torch.device) -> AbstractContextManager[object]:
    """Put the same two back afterwards."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)
