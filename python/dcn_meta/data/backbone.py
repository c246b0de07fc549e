"""A pretrained timm model as a frozen feature extractor."""

from __future__ import annotations

import functools
import hashlib

import torch
from PIL import Image
from torch import Tensor, nn

_MAX_ASPECT = 8


class Backbone(nn.Module):
    """From uint8 pixels `[N, 3, H, W]` to a model's pooled features, normalising them as it was published to."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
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
        self.size: tuple[int, int] = config["input_size"][2], config["input_size"][1]
        """The width and height of its pictures."""
        self.resample = Image.Resampling[config["interpolation"].upper()]
        self.crop_steps = timm.data.create_transform(**config).transforms[:-2]
        """The resizing and cropping that it was published with."""
        self.model = model.to(memory_format=torch.channels_last)
        for statistic in ("mean", "std"):
            self.register_buffer(statistic, torch.tensor(config[statistic], dtype=torch.float32).view(-1, 1, 1))
        self.eval().requires_grad_(False)

    def crop(self, image: Image.Image) -> Image.Image:
        # The steps resize the short side before they crop the centre, which would blow a thin strip up.
        width, height = (min(side, _MAX_ASPECT * min(image.size)) for side in image.size)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
        for step in self.crop_steps:
            image = step(image)
        return image

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model((pixels.float() / 255 - self.mean) / self.std).flatten(1)


@functools.lru_cache(maxsize=1)
def load_backbone(name: str, device: str) -> Backbone:
    return Backbone(name).to(device)
