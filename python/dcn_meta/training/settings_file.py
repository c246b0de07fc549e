"""`settings.json`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from dcn_meta.models.methods.base import Values
from dcn_meta.training.migration import FORMAT, migrate
from dcn_meta.training.settings import DERIVED, FitSettings, flatten


def to_text(settings: FitSettings) -> str:
    """The file's content. It leaves out what follows from the data."""
    nested: dict[str, Any] = {"format": FORMAT}
    for name, value in settings.values().items():
        group, _, leaf = name.rpartition(".")
        if name not in DERIVED:
            (nested.setdefault(group, {}) if group else nested)[leaf] = value
    return json.dumps(nested, indent=2) + "\n"


def read_values(path: Path, method: object = None) -> Values:
    """The settings that a file names, which need not be all of them. `method` is as in `migrate`."""
    try:
        nested = json.loads(path.read_bytes(), object_pairs_hook=_unique)
    except ValueError as error:
        raise ValueError(f"cannot read {path} as JSON: {error}") from None
    if not isinstance(nested, dict):
        raise ValueError(f"{path} must hold one JSON object, as a run's settings.json does")
    # A file with no format was written by hand, perhaps for an earlier release. The recipe fills in all that it omits.
    if (found := nested.pop("format", 2)) not in range(1, FORMAT + 1):
        raise ValueError(f"{path} has format {found!r}, but this release needs a whole number up to {FORMAT}")
    return migrate(flatten(nested), found, method)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            raise ValueError(f"{name!r} is given twice")
        members[name] = value
    return members
