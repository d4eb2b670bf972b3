import functools
import gc
import hashlib
import json
import os
import secrets
import shutil
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Else Ray keeps one in the home folder. It is read once in a process, so all tests share it.
os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tests are small, and run side by side.

import pytest
from filelock import FileLock
from hypothesis import settings

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# These take longest, so they start first. Else one worker would end the run alone.
SLOWEST = (
    "test_cluster",
    "test_serve_page",
    "test_kernels_compile",
    "test_parallel",
    "test_simulated_gpu",
    "test_manual",
    "test_review_page",
    "test_serve_limits",
    "test_install",
    "test_tune",
    "test_sensitivity",
)


def pytest_configure():
    gc.set_threshold(200_000)  # Imports make millions of objects and hardly any garbage.


def pytest_collection_finish():
    gc.freeze()  # Else every collection of garbage walks through all of torch and diffusers.


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Spares each `gc.collect` a walk through the pipelines that earlier tests have loaded."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def quick_subprocesses():
    """See `startup/sitecustomize.py`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent / "startup"), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def checkpoints():
    """`checkpoints(shape, clip) / variant` is a tiny random checkpoint, kept between runs. Do not edit it."""
    tests = Path(__file__).parent
    recipe = (tests / "make_fixtures.py").read_text() + version("diffusers") + version("torch")
    root = tests.parent / "build" / "fixtures" / hashlib.sha256(recipe.encode()).hexdigest()[:12]
    root.mkdir(parents=True, exist_ok=True)

    def folder(shape="a", clip=1.0):
        out = root / f"checkpoints-{shape}-{clip}"
        with FileLock(f"{out}.lock"):
            if not (out / "complete").exists():
                from make_fixtures import make_fixtures

                shutil.rmtree(out, ignore_errors=True)
                make_fixtures(out, shape_name=shape, clip=clip)
                (out / "complete").touch()
        return out.resolve()

    return folder


@pytest.fixture(scope="session")
def load():
    """Load a pipeline once per path. Tests that change one must load their own."""

    @functools.cache
    def cached(path, **options):
        from cosmos3 import Cosmos3Pipeline

        pipe = Cosmos3Pipeline.from_pretrained(path, enable_safety_checker=False, **options)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    return cached


@pytest.fixture
def editable(checkpoints, tmp_path):
    """A private copy of a checkpoint."""
    return lambda variant="fp8", shape="a": shutil.copytree(checkpoints(shape) / variant, tmp_path / "checkpoint")


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run the command line in this process, inside `tmp_path`."""
    from cosmos3.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*args):
        capsys.readouterr()
        code = main([str(arg) for arg in args])
        return Finished(code, *capsys.readouterr())

    return run
