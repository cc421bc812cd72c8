import os
from pathlib import Path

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


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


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
