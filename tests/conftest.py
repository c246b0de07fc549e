import logging
import os
import sys
from pathlib import Path

import pytest
import torch

# The hub's HTTP client overflows on a timeout of more than 2**31 milliseconds, which some set to mean "never".
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "0")) > 2_000_000:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "2000000"

sys.path.append(str(Path(__file__).parents[1]))  # for `bench`; last, so that it hides no installed package


@pytest.fixture(scope="session")
def shared():
    """The folder that holds `golden/` and `data/`, which are not distributed with the project."""
    folder = os.environ.get("DCN_TEST_DATA")
    if not folder:
        pytest.skip("set DCN_TEST_DATA to a folder with golden/ and data/")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """One for all the workers, so that a data set is decoded once."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DCN_CACHE", str(folder / "cache"))
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def detours(caplog):
    """A function that lists why any network has so far run one task at a time, or unfused."""
    caplog.set_level(logging.INFO, "dcn_kernels.tasks")
    return lambda: [record.getMessage() for record in caplog.get_records("call") if record.name == "dcn_kernels.tasks"]


@pytest.fixture
def together(detours):
    """Fails a test in which the tasks did not all run at once, fused."""
    yield
    assert detours() == []
