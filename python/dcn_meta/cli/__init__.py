"""The `dcn` command. Its modules import torch only inside a command, so that help is quick."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence

import typer

from dcn_meta.cli.allocator import keep_freed_memory
from dcn_meta.cli.evaluate import evaluate
from dcn_meta.cli.export import export
from dcn_meta.cli.info import info
from dcn_meta.cli.plot import plot
from dcn_meta.cli.predict import predict
from dcn_meta.cli.terminal import note
from dcn_meta.cli.train import train

app = typer.Typer(
    help="Train, score and use few-shot learners.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
app.command("train")(train)
app.command("eval")(evaluate)
app.command("predict")(predict)
app.command("export")(export)
app.command("plot")(plot)
app.command("info")(info)


def run(arguments: Sequence[str]) -> int:
    """Run a command and return its exit status. A fault in the input is one line on standard error."""
    try:
        return app(list(arguments) or ["--help"], prog_name="dcn", standalone_mode=False) or 0
    except typer.TyperException as error:
        message, status = error.format_message(), error.exit_code
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        message, status = str(error), 1
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in ("out of memory", "allocate memory")):
            raise
        message, status = "out of memory: use more --chunks, or fewer --tasks, --shots or --queries", 1
    note("error: " + " ".join(message.splitlines()))
    return status


def main() -> None:
    keep_freed_memory()
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
    sys.exit(run(sys.argv[1:]))
