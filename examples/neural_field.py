"""Meta-learns a neural field that fits a new image in three gradient steps, with plain layers and with DCN layers.

python examples/neural_field.py                 # downloads Omniglot
python examples/neural_field.py --data photos   # a folder or zip, with a subfolder for each of 15 or more classes
"""

import argparse
import copy
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as fn
from common import Batch, interval, race, train, tuned
from PIL import Image, ImageDraw
from torch import Tensor, nn

import dcn_kernels as dk
import dcn_meta

STEPS = 3
TASKS = 2
INNER = {"steps": STEPS, "lr": 2.0, "rates": "log", "per_step": True}  # a learned rate for each tensor and step
GRID = {"sgd": [0.5, 1, 2, 4, 8, 16], "adam": [0.001, 0.002, 0.004, 0.008, 0.016, 0.032]}


class Siren(nn.Module):
    """Maps a pixel's position to its colour, through sines (Sitzmann et al., 2020)."""

    def __init__(self, channels: int, width: int = 64) -> None:
        super().__init__()
        self.first = nn.Linear(2, width)
        self.hidden = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.last = nn.Linear(width, channels)

    def forward(self, positions: Tensor) -> Tensor:
        x = torch.sin(20 * self.first(positions))
        for layer in self.hidden:
            x = torch.sin(6**0.5 * layer(x))  # scales torch's initial weights to SIREN's
        return 0.1 * self.last(x) + 0.5


def as_tasks(images: Tensor) -> Batch:
    """Each image `[C, H, W]` is a task, whose support set and queries are both all its pixels."""
    positions = torch.cartesian_prod(*(torch.linspace(-1, 1, side) for side in images.shape[2:]))
    x, y = positions.repeat(len(images), 1, 1), images.flatten(2).mT.contiguous()
    return x, y, x, y


def fit(learner: dcn_meta.Learner, images: Tensor) -> Tensor:
    """The images as the field draws them after adapting to each."""
    drawn = []
    for part in images.split(TASKS):
        x, y, _, _ = as_tasks(part)
        drawn.append(learner.eval()(x, y, x).detach())
    return torch.cat(drawn).mT.reshape(images.shape).clamp(0, 1)


def psnr(learner: dcn_meta.Learner, images: Tensor) -> Tensor:
    return -10 * (fit(learner, images) - images).square().mean((1, 2, 3)).log10()


def training_batches(data: dcn_meta.data.TaskSet, seed: int) -> Iterator[Batch]:
    for episode in data.episodes("train", ways=TASKS, queries=1, seed=seed).stream(1):
        yield as_tasks(episode.support_x[0])


def held_out(data: dcn_meta.data.TaskSet, split: str, count: int, seed: int) -> Tensor:
    """Up to `count` distinct images from the classes of `split`, in random order."""
    images = data.episodes(split, ways=2, queries=1, seed=seed).batch(0, count).support_x.flatten(0, 1).unique(dim=0)
    return images[torch.randperm(len(images))[:count]]


def contenders(net: Siren) -> dict[str, tuple[dcn_meta.Learner, float]]:
    """Each learner, on its own copy of `net`, with its outer learning rate."""
    one = dk.nn.to_dcn(net, ["hidden.2"], dk.nn.Decoder(states=2))
    return {
        "Random start, learned rates": (dcn_meta.MAML(copy.deepcopy(net), **INNER), 0.0),
        "Meta-learned, plain layers": (dcn_meta.MAML(copy.deepcopy(net), **INNER), 0.01),
        "Meta-learned, one DCN layer": (dcn_meta.DCN(one, **INNER), 0.01),
    }


def save_picture(rows: dict[str, Tensor], path: Path, side: int = 64, margin: int = 200) -> None:
    picture = Image.new("RGB", (margin + side * max(map(len, rows.values())), side * len(rows)), "white")
    for row, (name, images) in enumerate(rows.items()):
        ImageDraw.Draw(picture).text((4, side * (row + 0.5)), name, "black", anchor="lm", font_size=12)
        for column, image in enumerate((255 * images).round().byte().expand(-1, 3, -1, -1)):
            tile = Image.fromarray(image.permute(1, 2, 0).numpy()).resize((side, side), Image.Resampling.NEAREST)
            picture.paste(tile, (margin + side * column, side * row))
    picture.save(path, optimize=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--data", type=Path, help="your own images, in place of Omniglot")
    source.add_argument("--omniglot", type=Path, help="a folder that holds Omniglot, in place of the download")
    parser.add_argument("--size", type=int, default=32, help="the side that your own images are resized to")
    parser.add_argument("--seconds", type=float, default=60, help="training time for each of the three learners")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("neural_field.png"))
    args = parser.parse_args(argv)

    torch.manual_seed(args.seed)
    data = dcn_meta.data.ImageFolder(args.data, args.size) if args.data else dcn_meta.data.Omniglot(args.omniglot)
    val, test = held_out(data, "val", 32, args.seed), held_out(data, "test", 200, args.seed)
    net = Siren(channels=test.shape[1])
    print(race(net, as_tasks(val[:TASKS]), STEPS, 0.5, fn.mse_loss, repeats=30))

    print(f"PSNR in dB after {STEPS} steps, on {len(test)} images of unseen classes:")
    best = tuned(net, STEPS, GRID, lambda learner: psnr(learner, val))
    label, baseline = "Random start, {optimizer} at {lr}".format(**best), dcn_meta.MAML(net, STEPS, **best)
    print(f"{label:32}{interval(psnr(baseline, test))}")
    rows = {"Test image": test[:8], "Random start, tuned rate": fit(baseline, test[:8])}
    for name, (learner, lr) in contenders(net).items():
        steps = train(learner, training_batches(data, args.seed), args.seconds, lr, rate_lr=0.1)
        print(f"{name:32}{interval(psnr(learner, test))}  ({steps} outer steps)", flush=True)
        rows[name] = fit(learner, test[:8])
    save_picture(rows, args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
