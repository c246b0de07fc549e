from support.backbones import small_backbone  # noqa: F401
from support.run_fixtures import dcn, tiny  # noqa: F401
