"""`dcn eval`."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dcn_meta.cli.options import Backend, Device, Json, MovedData, Run, Snapshot, backend_option, settings_of
from dcn_meta.cli.terminal import note, say

if TYPE_CHECKING:
    from dcn_meta.data import Source
    from dcn_meta.training.settings import Settings


def evaluate(
    context: typer.Context,
    run: Run,
    episodes: Annotated[
        int | None, typer.Option(help="Tasks to score; by default the data set's usual number.", min=1, max=10**7)
    ] = None,
    ensemble: Annotated[bool, typer.Option("--ensemble", help="Score the snapshot ensemble.")] = False,
    snapshot: Snapshot = None,
    on: Annotated[str, typer.Option(help="The classes to draw from: test or val.")] = "test",
    ways: Annotated[int | None, typer.Option(help="Classes in a task, if not as in training.")] = None,
    shots: Annotated[int | None, typer.Option(help="Support samples of each class.")] = None,
    queries: Annotated[int | None, typer.Option(help="Queries of each class.")] = None,
    eval_steps: Annotated[int | None, typer.Option("--inner-steps", "--eval-steps", help="Inner steps.")] = None,
    transductive: Annotated[bool | None, typer.Option(help="Normalise queries together.")] = None,
    turn_test: Annotated[bool | None, typer.Option("--turn-test/--upright", help="Omniglot: rotate them.")] = None,
    within_alphabet: Annotated[bool | None, typer.Option(help="Omniglot: one alphabet in each task.")] = None,
    weight_samples: Annotated[int | None, typer.Option(help="LGM-Net: average this many sampled weights.")] = None,
    seed: Annotated[int, typer.Option(help="Chooses the episodes, the same for every run.", min=0)] = 0,
    data: MovedData = None,
    device: Device = "auto",
    backend: Backend = "auto",
    as_json: Json = False,
) -> None:
    """Score a run on held-out tasks, with a 95% interval."""
    if on not in ("test", "val"):
        raise ValueError(f"--on must be test or val, not {on!r}")
    if ensemble and snapshot:
        raise ValueError("--ensemble and --snapshot contradict each other")
    import torch

    from dcn_meta.training import evaluation
    from dcn_meta.training.folder import to_json
    from dcn_meta.training.saved import SavedRun
    from dcn_meta.training.world import pick_device

    saved = SavedRun(run, pick_device(device), settings_of(context.params))
    if shots and not queries and saved.settings.data.name == "folder":
        saved.settings = saved.settings.replace({"data.queries": None})  # as many as the classes can now spare
    if on == "val" and saved.settings.data.with_val:
        raise ValueError(f"{run} trained on its validation classes: score it on the test classes")
    step = saved.find_snapshot(snapshot)
    learner, source = saved.learner(step), saved.episodes(on, seed)
    saved.check_ways(learner, source.outputs)
    with backend_option(backend):
        torch.manual_seed(seed)
        members = saved.ensemble_steps() if ensemble else None
        if members:
            learner = saved.ensemble(members)
        score = evaluation.evaluate(learner, source, episodes or saved.task_set.test_episodes)

    weights = {"step": saved.checkpoint.step if step is None else step, "ensemble": members}
    protocol = {"on": on, **_protocol(saved.settings, source), **weights, "seed": seed}
    if as_json:
        say(to_json({**dataclasses.asdict(score), **protocol}))
    else:
        say(f"{'Test' if on == 'test' else 'Validation'} {score}")
        say(", ".join(f"{name}={value}" for name, value in protocol.items() if value is not None and name != "on"))
    if score.non_finite:
        counted = "as wholly wrong" if source.classification else "as an infinite error"
        note(f"warning: {score.non_finite:,} tasks gave outputs that are not finite; each counts {counted}")


def _protocol(settings: Settings, source: Source) -> dict[str, Any]:
    """All that another score must share with this one to be comparable, and what was scored."""
    data, spec = settings.data, settings.learner
    protocol: dict[str, Any] = {"dataset": data.name, "ways": source.ways if source.classification else None}
    protocol |= {"shots": source.shots, "queries": source.queries}
    if data.name == "omniglot":
        within = data.split == "lake" if data.within_alphabet is None else data.within_alphabet
        protocol |= {"split": data.split, "turn_test": data.turn_test, "within_alphabet": within}
    if data.name == "folder":
        protocol |= {"backbone": data.backbone} if data.backbone else {"size": data.size}
    protocol |= {"method": spec.method, "network": spec.network, "recipe": settings.recipe, "with_val": data.with_val}
    return protocol | {"transductive": False} | spec.config.protocol()
