"""Starting a run from the weights of another."""

from __future__ import annotations

import torch

from dcn_meta.data import ImageFolder, TaskSet
from dcn_meta.learners import Learner
from dcn_meta.training.saved import SavedRun
from dcn_meta.training.settings import DataSettings


def start_from(run: str, learner: Learner, data: DataSettings, task_set: TaskSet) -> None:
    """Give `learner` the weights of `run`. A classifier for another number of classes takes the rows that both have."""
    origin = SavedRun(run, torch.device("cpu"))
    _check_held_out(origin, data, task_set)
    own, stored = learner.state_dict(), origin.read(origin.find_snapshot()).learner
    for name in sorted(own.keys() | stored.keys()):
        if name not in own or name not in stored or own[name].shape[1:] != stored[name].shape[1:]:
            spec = origin.settings.learner
            raise ValueError(
                f"--init needs the same learner, but {run} is a {spec.method} on the {spec.network} network, "
                f"which differs in {name!r}"
            )
    for name, tensor in own.items():
        target, source = torch.atleast_1d(tensor, stored[name])
        target[: len(source)] = source[: len(target)]


def _check_held_out(origin: SavedRun, data: DataSettings, task_set: TaskSet) -> None:
    """Raises if the new run would be scored on classes that `origin` trained on."""
    before = origin.settings.data
    if before.name != data.name:
        return
    if data.name == "omniglot" and before.split != data.split:
        raise ValueError(
            f"{origin.folder.path} trained on the {before.split} split, and so on test characters of {data.split}"
        )
    if isinstance(task_set, ImageFolder):
        if before.path != data.path:
            return
        classes = origin.checkpoint.data["classes"]
        if seen := {*classes["train"]} & {*task_set.classes["val"], *task_set.classes["test"]}:
            raise ValueError(f"{origin.folder.path} trained on the class {min(seen)!r}, which is now held out")
    if before.with_val and not data.with_val:
        raise ValueError(f"{origin.folder.path} trained on its validation classes: start from the run that it repeats")
