"""Fixtures for the tests of training and of the command. A conftest imports them."""

import warnings

import pytest

from dcn_meta import models
from dcn_meta.data import omniglot
from support.runs import Command, TinyLearner


@pytest.fixture
def dcn(capsys, tmp_path, monkeypatch):
    """The command, in an empty working directory, with no GPU and no address to download from."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(omniglot, "URL", "unset:")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "dcn_kernels is using its slow reference backend")
        yield Command(capsys)


@pytest.fixture
def tiny(monkeypatch):
    """Every run trains a `TinyLearner`."""
    monkeypatch.setattr(models, "build_learner", TinyLearner)
