import itertools

import pytest
import torch

from dcn_meta.data.augment import colour_jitter, crop_boxes, photo_augment, resized_crop
from dcn_meta.data.draws import Draws

transforms = pytest.importorskip("torchvision.transforms")
tv = transforms.functional


def test_colour_jitter_equals_torchvision():
    order = torch.tensor(list(itertools.permutations(range(3))))
    x, factors = torch.rand(6, 3, 9, 9), torch.empty(6, 3).uniform_(0.6, 1.4)
    for result, image, factor, kinds in zip(colour_jitter(x.clone(), factors, order), x, factors, order, strict=True):
        for kind in kinds:
            image = (tv.adjust_brightness, tv.adjust_contrast, tv.adjust_saturation)[kind](image, factor[kind].item())
        torch.testing.assert_close(result, image)


def test_resized_crop_equals_torchvision_inside_the_border():
    x = torch.rand(2, 3, 100, 100)
    result = resized_crop(x, torch.tensor([[0.1, 0.3, 0.6, 0.5]] * 2), torch.tensor([False, True]), 84)
    expected = tv.resized_crop(x, top=30, left=10, height=50, width=60, size=[84, 84])
    expected[1] = expected[1].flip(-1)
    torch.testing.assert_close(result[..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1], atol=1e-4, rtol=0)


def test_crop_boxes_are_distributed_as_torchvision():
    image, count = torch.empty(1, 1000, 1000), 3000
    theirs = [transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(count)]
    ours = crop_boxes(Draws.of(0, "train", torch.arange(count)), "x", 1)[:, 0]
    levels = torch.linspace(0.05, 0.95, 10)
    assert (ours.quantile(levels, 0) - (torch.tensor(theirs) / 1000).quantile(levels, 0)).abs().max() < 0.03
    assert (ours[:, :2] + ours[:, 2:]).max() <= 1


def test_half_the_images_are_flipped():
    ramp = torch.arange(60, 160, 5, dtype=torch.uint8).expand(20, 50, 3, 20, 20)
    x = photo_augment(ramp, Draws.of(0, "train", torch.arange(20)), "x", size=8)
    assert (x[..., 0, 0, 0] > x[..., 0, 0, -1]).float().mean() == pytest.approx(0.5, abs=0.05)
