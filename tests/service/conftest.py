import pytest

import vitforge
from tests.support.serving import running


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("VITFORGE_API_KEY", raising=False)


@pytest.fixture(scope="session")
def pets(named_original):
    with vitforge.load(named_original, device="cpu") as classifier:
        yield classifier


@pytest.fixture
def client(pets):
    with running({"pets": pets}) as client:
        yield client


@pytest.fixture(scope="session")
def files(images):
    return [path.read_bytes() for path in sorted(images.iterdir())]
