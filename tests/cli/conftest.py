from tests.batch.conftest import shared_models  # noqa: F401
