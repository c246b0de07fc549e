import pytest

from dcn_meta.data import omniglot


@pytest.fixture(scope="module", autouse=True)
def _no_address_to_download_from():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(omniglot, "URL", "unset:")
        yield
