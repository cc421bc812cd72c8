import numpy as np
import pytest
from support.cli import train
from support.scenes import SMALL_SEGMENTER, write_villages

from layerzoo import io


@pytest.fixture(scope="session")
def villages(tmp_path_factory):
    return write_villages(tmp_path_factory.mktemp("villages"), train=3, val=1, test=2)


@pytest.fixture(scope="session")
def segmenter(villages, tmp_path_factory):
    """The folder of a run that has learnt the generated villages."""
    folder = tmp_path_factory.mktemp("segmenter")
    places = f"data.root={villages}", f"data.cache_dir={folder / 'cache'}"
    longer = "trainer.max_epochs=3", "data.samples_per_epoch=160", "optimizer.lr=0.01"
    train(folder / "run", *SMALL_SEGMENTER, *places, *longer)
    return folder / "run"


@pytest.fixture(scope="session")
def objects(tmp_path_factory):
    """Rods and plates, the first under a name that a spreadsheet would run."""
    root, rng = tmp_path_factory.mktemp("objects"), np.random.default_rng(0)
    for name, extent in (("=rod()", [0.02, 0.02, 1]), ("plate", [1, 1, 0.02])):
        for split, count in (("train", 16), ("test", 2)):
            for number in range(count):
                points = rng.uniform(-1, 1, (50, 3)) * extent * 300 + 5000
                io.write(root / name / split / f"{number}.npz", io.PointCloud(points))
    return root


@pytest.fixture(scope="session")
def classifier(objects, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    places = f"data.root={objects}", f"data.cache_dir={folder / 'cache'}"
    small = "data.num_points=32", "model.widths=[8]", "trainer.max_epochs=8", "optimizer.lr=0.01"
    train(folder / "run", "data=folder", *places, *small)
    return folder / "run"
