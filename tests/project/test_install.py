"""The package as users get it, outside the checkout. Its dependencies are this environment's."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, decode


def run(*command, **options):
    return subprocess.run(
        [str(part) for part in command], check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


@pytest.mark.skipif(not (ROOT / ".git").exists() or not shutil.which("git"), reason="needs a git checkout")
def test_a_wheel_built_from_the_git_url_generates_a_clip(tmp_path, monkeypatch):
    pip, target = (sys.executable, "-m", "pip", "--quiet"), tmp_path / "site"
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, f"git+{ROOT.as_uri()}")
    run(*pip, "install", "--no-deps", "--no-compile", "--target", target, *tmp_path.glob("*.whl"))
    assert {path.name for path in target.iterdir() if not path.name.endswith(".dist-info")} == {"bin", "cosmos3"}
    assert sum(file.stat().st_size for file in (target / "cosmos3" / "tiny_world").rglob("*")) < 10**7
    source, installed = (root / "cosmos3" / "tiny_sim" for root in (ROOT, target))
    assert all((installed / path.relative_to(source)).exists() for path in source.rglob("*"))

    code = (
        "import sys; from cosmos3.cli import main; assert main(sys.argv[1:]) == 0;"
        "print(*(m.__file__ for name, m in sys.modules.items() if name.startswith('cosmos3')))"
    )
    command = (sys.executable, "-c", code, "generate", "--prompt", "A red ball falls.", "-o", "clip.mp4")
    monkeypatch.setenv("PYTHONPATH", str(target), prepend=os.pathsep)
    modules = run(*command, cwd=tmp_path).splitlines()[-1].split()
    assert all(module.startswith(str(target)) for module in modules)
    assert decode(tmp_path / "clip.mp4").shape == (17, 64, 64, 3)
