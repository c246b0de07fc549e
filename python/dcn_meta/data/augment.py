"""Image transforms on whole batches `[T, N, C, H, W]`. Their random numbers never depend on a label."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as fn
from torch import Tensor

from .draws import Draws


def as_inputs(x: Tensor, draws: Draws | None = None, name: str = "") -> Tensor:
    """Stored samples as inputs: bytes are pixels, and become float32 in [0, 1]."""
    return x.float().mul_(1 / 255) if x.dtype == torch.uint8 else x


def centre_crop(x: Tensor, draws: Draws | None = None, name: str = "", *, size: int) -> Tensor:
    top, left = ((side - size) // 2 for side in x.shape[-2:])
    return as_inputs(x[..., top : top + size, left : left + size].contiguous())


def random_shift(x: Tensor, draws: Draws, name: str, *, limit: int, fill: str = "constant") -> Tensor:
    """Move each image by up to `limit` pixels along each axis, filling with zeros or by another mode of `pad`."""
    tasks, samples, channels, height, width = x.shape
    down, right = draws.integers(f"{name} shift", 2 * limit + 1, 2, samples, 1, 1).unbind(1)
    padded = fn.pad(x.flatten(0, 1), (limit,) * 4, fill)
    lines = torch.arange(tasks * samples * channels, device=x.device).view(tasks, samples, channels, 1)
    lines = lines * (height + 2 * limit) + down + torch.arange(height, device=x.device)
    windows = padded.flatten().unfold(0, width, 1)
    return as_inputs(windows.index_select(0, (lines * (width + 2 * limit) + right).flatten()).view(x.shape))


def photo_augment(x: Tensor, draws: Draws, name: str, *, size: int) -> Tensor:
    """The DCN paper's augmentation of square RGB images: flip, random resized crop, colour jitter of 0.4."""
    samples = x.shape[1]
    flip = draws.integers(f"{name} flip", 2, samples) == 1
    jitter = (
        draws.uniform(f"{name} jitter", 0.6, 1.4, samples, 3),
        draws.permutation(f"{name} jitter order", samples, 3),
    )
    each_image = x, crop_boxes(draws, name, samples), flip, *jitter
    images, boxes, flip, factors, order = (each.flatten(0, 1) for each in each_image)
    # On a CPU, a few images at a time stay in cache and need no large temporaries.
    step = 16 if x.is_cpu else len(boxes)
    out = torch.empty(len(boxes), 3, size, size, dtype=torch.float32, device=x.device)
    for start in range(0, len(out), step):
        part = slice(start, start + step)
        cropped = resized_crop(as_inputs(images[part]), boxes[part], flip[part], size)
        out[part] = colour_jitter(cropped, factors[part], order[part])
    return out.unflatten(0, x.shape[:2])


def random_distortion(x: Tensor, draws: Draws, name: str, *, limit: float, shift: int) -> Tensor:
    """Turn, shear, stretch and bend each drawing in its own way, and move it by up to `shift` pixels.

    An affine map, whose entries differ from the identity's by up to `limit`, places a grid of 4x4 points. Each then
    moves by up to a quarter of `limit` times the side, and the pixels follow smoothly.
    """
    images, samples = as_inputs(x).flatten(0, 1), x.shape[1]
    linear = draws.uniform(f"{name} distortion", -limit, limit, samples, 2, 2) + torch.eye(2, device=x.device)
    offset = draws.uniform(f"{name} shift", -1, 1, samples, 2, 1) * (2 * shift / x.shape[-1])
    points = fn.affine_grid(torch.cat((linear, offset), -1).flatten(0, 1), [len(images), 1, 4, 4], align_corners=True)
    points += draws.uniform(f"{name} bend", -limit / 2, limit / 2, samples, 4, 4, 2).flatten(0, 1)
    grid = fn.interpolate(points.movedim(3, 1), x.shape[-2:], mode="bilinear", align_corners=True).movedim(1, 3)
    return fn.grid_sample(images, grid, align_corners=True).view(x.shape)


def task_augment(x: Tensor, draws: Draws, name: str, *, poses: int = 2) -> Tensor:
    """Augmentation that keeps a task's classes apart, whatever tells them apart.

    All images of a task, support and queries alike, take the same pose: mirrored or not and, with 8 `poses`, in one of
    four quarter turns. Each moves by up to a tenth of its side.
    """
    pose = task_pose(draws, poses).view(-1, 1, 1, 1, 1)
    x = torch.where(pose & 1 > 0, x.flip(-1), x)
    if poses > 2:
        x = torch.where(pose & 2 > 0, x.flip(-2), x)
        x = torch.where(pose & 4 > 0, x.mT, x)
    return random_shift(x, draws, name, limit=x.shape[-1] // 10, fill="replicate")


def task_pose(draws: Draws, poses: int) -> Tensor:
    """The pose that `task_augment` gives each task, `[T, 1]`."""
    return draws.integers("task flip", poses, 1)


def crop_boxes(draws: Draws, name: str, samples: int) -> Tensor:
    """`[T, N, (left, top, width, height)]` in the unit square, distributed as torchvision's RandomResizedCrop.

    That is the first of ten tries, of 8% to 100% of the area and an aspect of 3/4 to 4/3, that fits; else the whole.
    """
    area = draws.uniform(f"{name} area", 0.08, 1, samples, 10)
    aspect = draws.uniform(f"{name} aspect", math.log(3 / 4), math.log(4 / 3), samples, 10).exp()
    tries = fn.pad(torch.stack((area * aspect, area / aspect), -1).sqrt(), (0, 0, 0, 1), value=1.0)
    first = (tries <= 1).all(-1).int().argmax(-1)
    sides = tries.gather(2, first[..., None, None].expand(-1, -1, 1, 2))[:, :, 0]
    return torch.cat((draws.uniform(f"{name} corner", 0, 1, samples, 2) * (1 - sides), sides), -1)


def resized_crop(x: Tensor, boxes: Tensor, flip: Tensor, size: int) -> Tensor:
    """Bilinear samples of each image's box, mirrored where `flip`: `[B, C, H, W] -> [B, C, size, size]`."""
    centres = (torch.arange(size, dtype=x.dtype, device=x.device) + 0.5) / size
    columns, rows = (2 * (boxes[:, :2, None] + boxes[:, 2:, None] * centres) - 1).unbind(1)
    columns = torch.where(flip[:, None], columns.flip(1), columns)
    grid = torch.stack(torch.broadcast_tensors(columns[:, None], rows[:, :, None]), -1)
    return fn.grid_sample(x, grid, padding_mode="border", align_corners=False)


def colour_jitter(x: Tensor, factors: Tensor, order: Tensor) -> Tensor:
    """Scale brightness (0), contrast (1) and saturation (2) by `factors[:, j]`, in each image's own `order`.

    Each blends the image with something: black, its mean grey, or its grey. Works in place on `[B, 3, H, W]`.
    """
    for kind in order.unbind(1):
        factor, kind = factors.gather(1, kind[:, None])[..., None, None], kind.view(-1, 1, 1, 1)
        grey = x[:, :1] * 0.2989 + x[:, 1:2] * 0.587 + x[:, 2:] * 0.114
        mean = grey.mean((2, 3), keepdim=True) * ((1 - factor) * (kind == 1))
        x.mul_(factor).add_(grey.mul_((1 - factor) * (kind == 2)).add_(mean)).clamp_(0, 1)
    return x
