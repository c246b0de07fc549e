"""The tables of docs/own-images.md: accuracy with and without meta-training, and what `known` lets through.

    python scripts/measure_prediction.py STRANGERS RUN...

Each RUN is from `dcn train folder --backbone`, on one folder and one backbone, and is scored on its test classes.
STRANGERS is a folder or zip archive of unrelated pictures, of which 1,000 are taken from the test split if it has one.
"""

from __future__ import annotations

import sys
from pathlib import Path

import torch

from dcn_meta import Score
from dcn_meta.data.layouts import split_folders
from dcn_meta.prediction.known import Known
from dcn_meta.prediction.ridge import Ridge
from dcn_meta.training.saved import SavedRun

TASKS = 1000


def accuracy(run: SavedRun, ways: int, shots: int) -> None:
    learner, scores = run.learner(run.find_snapshot()), []
    source = run.task_set.episodes("test", ways=ways, shots=shots)
    for task in range(TASKS):
        x, y, queries, labels = source.batch(task, 1).tensors()
        logits = torch.stack((Ridge(x[0], y[0])(queries[0]), learner(x, y, queries)[0]))
        scores.append((logits.argmax(-1) == labels).float().mean(1))
    alone, trained = (Score.of(each, True) for each in torch.stack(scores).T)
    print(f"{ways}-way {shots}-shot: backbone alone {alone}; {run.folder.path} {trained}")


def known(run: SavedRun, strangers: torch.Tensor, ways: int, shots: int) -> None:
    """Each episode has five more classes, which the classifier is not shown."""
    source, shares = run.task_set.episodes("test", ways=ways + 5, shots=shots), []
    for task in range(TASKS):
        x, y, queries, labels = (each[0] for each in source.batch(task, 1).tensors())
        rule = Known(x[y < ways], y[y < ways])
        shares.append(
            [rule(each).float().mean() for each in (queries[labels < ways], strangers, queries[labels >= ways])]
        )
    members, unrelated, others = torch.tensor(shares).mean(0).tolist()
    print(
        f"{ways}-way {shots}-shot, known: members {members:.1%}, unrelated {unrelated:.1%}, other classes {others:.1%}"
    )


@torch.no_grad()
def main(strangers: Path, *paths: Path) -> None:
    runs = [SavedRun(path, torch.device("cpu")) for path in paths]
    for run in runs:
        accuracy(run, run.settings.data.ways, run.settings.data.shots)
    classes, splits = split_folders(strangers)
    files = [file for name in (splits["test"] if splits else classes) for file in classes[name]]
    assert runs[0].preprocess
    features = runs[0].preprocess.read_cached(strangers, files[:: max(1, len(files) // 1000)])
    for ways, shots in ((5, 5), (2, 5), (10, 5), (5, 2), (5, 1), (2, 1)):
        known(runs[0], features, ways, shots)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
