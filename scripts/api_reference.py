"""Writes docs/api.md from the docstrings. Run it with `make docs`; a test fails while the page is out of date."""

from __future__ import annotations

import ast
import dataclasses
import importlib
import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

import typer.main

from dcn_meta import cli
from dcn_meta.models import METHODS
from dcn_meta.training.schedule import Schedule
from dcn_meta.training.settings import DataSettings, FitSettings, OptimizerSettings

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
PACKAGES = (
    "dcn_meta",
    "dcn_meta.data",
    "dcn_meta.learners",
    "dcn_meta.models",
    "dcn_kernels",
    "dcn_kernels.nn",
    "dcn_kernels.tasks",
)


def is_ours(thing: Any) -> bool:
    return getattr(thing, "__module__", "").startswith(("dcn_meta", "dcn_kernels"))


def attribute_docs(owner: type | ModuleType) -> dict[str, str]:
    """The strings that follow assignments in a class or a module."""
    tree: Any = ast.parse(textwrap.dedent(inspect.getsource(owner)))
    docs = {}
    for first, second in pairwise(tree.body[0].body if isinstance(owner, type) else tree.body):
        target = first.targets[0] if isinstance(first, ast.Assign) else getattr(first, "target", None)
        if isinstance(target, ast.Name) and isinstance(second, ast.Expr) and isinstance(second.value, ast.Constant):
            docs[target.id] = " ".join(str(second.value.value).split())
    return docs


def signature(thing: Any) -> str:
    """Without annotations, which `help` shows."""
    parameters = []
    for parameter in inspect.signature(thing).parameters.values():
        default = parameter.default
        if inspect.isfunction(default):
            default = Name(default.__name__)
        if parameter.name not in ("self", "cls"):
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


class Name(str):
    __repr__ = str.__str__


def markdown(docstring: str | None) -> str:
    """With each section, such as Args, as a list."""

    def as_list(match: re.Match[str]) -> str:
        items = (" ".join(item.split()) for item in re.split(r"\n(?=\S)", textwrap.dedent(match[2])))
        return f"{match[1]}:\n\n" + "".join("- " + re.sub(r"^([\w*, ]+):", r"`\1`:", item) + "\n" for item in items)

    text = inspect.cleandoc(docstring or "") + "\n"
    return re.sub(r"^(Args|Returns|Raises):\n((?:    .*\n)+)", as_list, text, flags=re.MULTILINE).strip()


def members(kind: type) -> Iterator[str]:
    for name, doc in attribute_docs(kind).items():
        if not name.startswith("_"):
            yield f"- `.{name}`: {doc}"
    for name, member in vars(kind).items():
        function = getattr(member, "fget", getattr(member, "__func__", member))
        if not name.startswith("_") and inspect.isfunction(function) and function.__doc__:
            arguments = "" if isinstance(member, property) else signature(function)
            yield f"- `.{name}{arguments}`: " + textwrap.indent(markdown(function.__doc__), "  ").lstrip()


def entry(name: str, thing: Any, seen: list[Any]) -> Iterator[str]:
    """A function, or a class and then those of its bases that have not been described."""
    seen.append(thing)
    yield f"### `{name}`"
    bases = [base for base in getattr(thing, "__bases__", ()) if is_ours(base)]
    named = ", ".join(f"`{base.__name__}`" for base in bases if not base.__name__.startswith("_"))
    if not inspect.isclass(thing) or is_ours(thing.__init__):
        yield f"`{name}{signature(thing)}`" + (f", a subclass of {named}" if named else "")
    if not (thing.__doc__ or "").startswith(f"{name}("):  # what a dataclass has in place of none
        yield markdown(thing.__doc__)
    if inspect.isclass(thing):
        yield "\n".join(members(thing))
    for base in bases:
        if base not in seen and base.__doc__ and not base.__name__.startswith("_"):
            yield from entry(base.__name__, base, seen)


def packages() -> Iterator[str]:
    seen: list[Any] = []
    for package in map(importlib.import_module, PACKAGES):
        yield f"## `{package.__name__}`"
        yield markdown(package.__doc__)
        for name in package.__all__:
            thing = getattr(package, name)
            if not (callable(thing) or isinstance(thing, ModuleType)):
                yield f"### `{name}`"
                yield ", ".join(f"`{each}`" for each in thing) if isinstance(thing, tuple | dict) else f"`{thing!r}`"
            elif callable(thing) and thing not in seen:
                yield from entry(name, thing, seen)


def settings_table(group: type, prefix: str) -> str:
    docs = {
        name: doc for base in reversed(group.__mro__) if is_ours(base) for name, doc in attribute_docs(base).items()
    }
    rows = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for field in dataclasses.fields(group):
        if field.default is not dataclasses.MISSING:
            rows.append(f"| `{prefix}{field.name}` | `{json.dumps(field.default)}` | {docs.get(field.name, '')} |")
    return "\n".join(rows)


def settings() -> Iterator[str]:
    yield "## Settings"
    yield "The defaults are those of `fit`. Under `dcn train`, a recipe goes over them, and `capture` is on."
    groups = {"": FitSettings, "data.": DataSettings, "optimizer.": OptimizerSettings, "schedule.": Schedule}
    for prefix, group in groups.items():
        yield f"### `{prefix}*`" if prefix else "### The run"
        yield markdown(group.__doc__)
        yield settings_table(group, prefix)
    for name, config in METHODS.items():
        yield f"### `learner.*` of `{name}`"
        yield f"{markdown(config.__doc__)} Its networks are {', '.join(f'`{each}`' for each in config.networks)}."
        yield settings_table(config, "learner.")


def commands() -> Iterator[str]:
    yield "## Commands"
    group: Any = typer.main.get_command(cli.app)
    for name, command in group.commands.items():
        yield f"### `dcn {name}`"
        yield markdown(command.help)
        rows = (f"| `{'`, `'.join([*each.opts, *each.secondary_opts])}` | {each.help} |" for each in command.params)
        yield "\n".join(["| Argument | Meaning |", "|---|---|", *rows])


def page() -> str:
    title = (
        "# Reference\n\nGenerated from the docstrings by `make docs`: [settings](#settings), [commands](#commands) and:"
    )
    contents = "\n".join(f"- [`{name}`](#{name.replace('.', '')})" for name in PACKAGES)
    return "\n\n".join(filter(None, [title, contents, *packages(), *settings(), *commands()])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
