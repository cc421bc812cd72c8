import pytest

from layerzoo.callbacks import confusion, curves


@pytest.fixture
def pictures():
    """For a test that wants a run's plots drawn."""


@pytest.fixture(autouse=True)
def blank_pictures(request, monkeypatch):
    """Drawing takes longer than the tiny runs do."""
    if "pictures" not in request.fixturenames:
        for module in (confusion, curves):
            monkeypatch.setattr(module, "_picture", lambda *given: b"")
