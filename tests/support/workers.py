"""Calls in another process, for settings that are read once at import, such as TRITON_INTERPRET."""

import functools
import multiprocessing
import os
import runpy
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager


def _set_environment(variables):
    os.environ.update(variables)


@contextmanager
def worker(**variables):
    """Yield `call(function, *arguments)`, which runs an importable function in a process with these variables."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _set_environment, (variables,)) as pool:
        yield lambda function, *arguments, **keywords: pool.submit(function, *arguments, **keywords).result()


_load = functools.cache(runpy.run_path)


def call_in_file(path, name, keywords):
    """Call a function of a file that cannot be imported by name, such as a test."""
    _load(path)[name](**keywords)
