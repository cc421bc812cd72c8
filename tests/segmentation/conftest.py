import pytest
from support.cli import train
from support.scenes import SMALL_SEGMENTER, write_villages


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
