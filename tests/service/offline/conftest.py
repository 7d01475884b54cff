import shutil
from functools import partial
from pathlib import Path

import pytest

import vitforge


@pytest.fixture
def predict(named_original, images, tmp_path, monkeypatch):
    """Works in a folder whose `set` has five good images and a bad one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("vitforge.service.offline.storage.RETRY_SECONDS", (0, 0))
    Path("set").mkdir()
    for number in range(5):
        shutil.copy(images / f"00{number}.png", f"set/{number}.png")
    Path("set/bad.png").write_bytes(Path("set/0.png").read_bytes()[:300])
    return partial(vitforge.predict, named_original, device="cpu")
