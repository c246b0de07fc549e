import pytest

from dcn_meta.data import omniglot


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    """An empty cache for each module, and no address to download from."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DCN_CACHE", str(folder))
        patch.setattr(omniglot, "URL", "unset:")
        yield folder
