import pytest

from cosmos3.engine import local

MODELS = {}


@pytest.fixture(autouse=True)
def shared_models(monkeypatch):
    """Each command would load its model again, which takes longer than its tiny clips do."""
    load = local.Model

    def shared(checkpoint, placement, weights):
        key = checkpoint.source.root, checkpoint.source.digest, placement
        if key not in MODELS:
            MODELS[key] = load(checkpoint, placement, weights)
        return MODELS[key]

    monkeypatch.setattr(local, "Model", shared)
