import sys
import types

import pytest
import torch

from layerzoo.interop._cupy_bridge import import_cupy


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Pretends that torch is built for CUDA 13, beside the given CuPy and no other."""

    def install(distribution=None, version=None):
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(sys, "path", [str(tmp_path)])
        module = version and types.SimpleNamespace(__version__=version)
        monkeypatch.setitem(sys.modules, "cupy", module)
        if distribution:
            folder = tmp_path / f"{distribution}-{version}.dist-info"
            folder.mkdir()
            (folder / "METADATA").write_text(f"Name: {distribution}\n")
        return module

    return install


@pytest.mark.parametrize(
    ("distribution", "version", "message"),
    [
        (None, None, 'Run: pip install "cupy-cuda13x>=14"'),
        ("cupy_cuda12x", "14.0.0", 'CUDA 13. Run: pip uninstall cupy-cuda12x && .*"cupy-cuda13x'),
        ("cupy_cuda13x", "13.6.0", "14 or newer, got 13.6.0"),
    ],
)
def test_a_missing_or_mismatched_cupy_names_the_fix(install, distribution, version, message):
    install(distribution, version)
    with pytest.raises(ImportError, match=message):
        import_cupy()


def test_a_matching_cupy_is_accepted(install):
    module = install("cupy_cuda13x", "14.2.0")
    assert import_cupy() is module
