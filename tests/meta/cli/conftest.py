from support.run_fixtures import dcn, tiny  # noqa: F401
