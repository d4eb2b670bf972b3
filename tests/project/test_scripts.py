import runpy
import sys

import pytest
from helpers import ROOT, decode


@pytest.mark.parametrize(
    ("script", "outputs"),
    [("text_to_video.py", ["text_to_video.mp4"]), ("continue_a_clip.py", ["image_to_video.mp4", "video_to_video.gif"])],
)
def test_a_sample_script_writes_its_clips(script, outputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script])
    runpy.run_path(str(ROOT / "samples" / script), run_name="__main__")
    assert [decode(tmp_path / name).shape for name in outputs] == [(17, 64, 64, 3)] * len(outputs)
