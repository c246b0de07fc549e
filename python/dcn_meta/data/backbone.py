"""A pretrained timm model as a frozen feature extractor."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence

import torch
from PIL import Image
from rich.console import Console
from rich.progress import track
from torch import Tensor

from .files import File
from .images import decode

_MAX_ASPECT = 8


class Backbone:
    """The pooled features of a model, under the preprocessing that it was published with."""

    def __init__(self, name: str, device: str) -> None:
        try:
            import timm
        except ImportError as error:
            raise ImportError("a backbone needs timm: install dcn-kernels with its `vision` extra") from error
        try:
            with torch.random.fork_rng(devices=[]):
                model = timm.create_model(name, pretrained=True, num_classes=0)
        except Exception as error:  # timm, the hub client and its HTTP library each have their own kinds
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(f"cannot load the backbone {name!r}: {cause}; see timm.list_pretrained()") from error
        config = timm.data.resolve_model_data_config(model)
        digest = hashlib.sha256(repr(sorted(config.items())).encode())
        for tensor in model.state_dict().values():
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
        self.fingerprint = digest.hexdigest()
        """Changes with the weights or the preprocessing."""
        self._device = torch.device(device)
        self._model = model.eval().requires_grad_(False).to(self._device, memory_format=torch.channels_last)
        self._transform = timm.data.create_transform(**config)
        self._side = max(config["input_size"][1:])

    def _convert(self, image: Image.Image) -> Tensor:
        # The transform resizes the short side before it crops the centre, which would blow a thin strip up.
        width, height = (min(side, _MAX_ASPECT * min(image.size)) for side in image.size)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        return self._transform(image.crop((left, top, left + width, top + height)))

    @torch.no_grad()
    def features(self, files: Sequence[File]) -> Tensor:
        """float32 `[N, features]`, on the host."""
        step = 8 if self._device.type == "cpu" else 128
        console = Console(stderr=True)
        quiet = not console.is_terminal or len(files) < 100
        out = torch.empty(0)
        for start in track(range(0, len(files), step), "Features", console=console, transient=True, disable=quiet):
            images = decode(files[start : start + step], self._side, self._convert)
            features = self._model(images.to(self._device, memory_format=torch.channels_last)).flatten(1)
            if start == 0:
                out = torch.empty(len(files), features.shape[1], dtype=torch.float32)
            out[start : start + step] = features
        return out


@functools.lru_cache(maxsize=1)
def load_backbone(name: str, device: str) -> Backbone:
    return Backbone(name, device)
