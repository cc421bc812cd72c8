import gc
import os
from pathlib import Path

# Before torch loads: idle threads that spin would take the cores of pytest-xdist's other workers.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import HealthCheck, settings

# A fallback to the reference must not hide a broken build.
os.environ.setdefault("LAYERZOO_BACKEND", "native")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests marked so")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that torch and Lightning have defined


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("exhaustive") and not item.config.getoption("--exhaustive"):
        pytest.skip("needs --exhaustive")


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """With several threads on the CPU, so that kernels divide their work."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads, 2))
    yield torch.device(request.param)
    torch.set_num_threads(threads)


@pytest.fixture
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("LAYERZOO_TEST_DATA")
    if not folder:
        pytest.skip("set LAYERZOO_TEST_DATA to a folder of real clouds")
    return Path(folder)
