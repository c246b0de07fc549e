"""Triton reads TRITON_INTERPRET as it is imported, so the interpreter and the compiler each get a process."""

import importlib.util
import inspect
from unittest import mock

import pytest

from dcn_kernels.ops import verdicts
from support.devices import GPU, tf32
from support.triton_cases import trust_every_kernel
from support.triton_memory import watch_interpreter
from support.workers import call_in_file, worker


def _needs_triton():
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")


@pytest.fixture(scope="package")
def _interpreter():
    _needs_triton()
    with worker(TRITON_INTERPRET="1") as call:
        call(watch_interpreter)
        call(trust_every_kernel)
        yield call


@pytest.fixture
def kernels(request):
    """A test that uses this runs on the GPU, or else in the interpreter's process. It can take no other fixture."""
    with tf32(), mock.patch.object(verdicts, "trusted", return_value=True):
        yield None if GPU else request.getfixturevalue("_interpreter")


@pytest.fixture(scope="package")
def compiler():
    _needs_triton()
    with worker(TRITON_INTERPRET="0") as call:
        yield call


def pytest_pyfunc_call(pyfuncitem):
    if (call := pyfuncitem.funcargs.get("kernels")) is None:
        return None
    keywords = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.function).parameters}
    call(call_in_file, str(pyfuncitem.path), pyfuncitem.originalname, keywords)
    return True
