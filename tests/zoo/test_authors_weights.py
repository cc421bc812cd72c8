import runpy

import numpy
import pytest
import torch

from layerzoo.errors import UserError
from layerzoo.models import LitePT, PointTransformerV3, SpUNet, load_authors_weights
from layerzoo.runner.fine_tuning import start_from

NETWORKS = {"spunet": SpUNet, "ptv3": PointTransformerV3, "litept": LitePT}


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_the_authors_weights_give_the_authors_logits(device, real_data, name):
    folder = real_data / "scene_goldens"
    golden, fill = numpy.load(folder / f"{name}.npz"), runpy.run_path(folder / "fill.py")["fill"]
    weights = {
        f"module.{key}": torch.from_numpy(fill(key, shape.split(",") if shape else ()))
        for key, shape in zip(golden["keys"].tolist(), golden["shapes"].tolist(), strict=True)
    }
    with torch.device("meta"):
        model = NETWORKS[name](19, in_features=4, voxel_size=0.25)
    assert load_authors_weights(model.to_empty(device=device), {"state_dict": weights}) == []
    points, features, expected = (
        torch.from_numpy(golden[key]).to(device) for key in ("grid_coord", "feat", "logits")
    )
    batch = points / 4 - 7.1, features, torch.tensor([0, *golden["offset"]], device=device)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(*batch), expected, rtol=0, atol=2e-4)
        if device.type == "cuda":  # where half types have kernels of their own
            with torch.autocast("cuda", torch.float16):
                assert (model(*batch) - expected).norm() < 0.005 * expected.norm()


@pytest.fixture
def model():
    sizes = {"widths": [4, 4], "depths": [1], "decoder_widths": [2], "decoder_depths": [1]}
    return SpUNet(3, in_features=1, **sizes)


@pytest.mark.parametrize("prefix", ["", "backbone.", "module.backbone."])
def test_spconvs_layouts_are_converted(model, prefix):
    stem, final = torch.zeros(4, 5, 5, 5, 1), torch.arange(6.0).view(3, 1, 1, 1, 2)
    stem[3, 1, 0, 2] = 1
    given = {f"{prefix}conv_input.0.weight": stem, f"{prefix}final.weight": final}
    left = load_authors_weights(model, given, strict=False)
    assert model.state_dict().keys() - left == {"encoder.stem.weight", "head.classifier.weight"}
    assert model.encoder.stem.weight.nonzero().tolist() == [[27, 0, 3]]
    assert model.head.classifier.weight.tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_checkpoint_that_does_not_fit_changes_nothing(model):
    given = {"final.bias": torch.ones(3), "conv_input.0.weight": torch.ones(4, 5, 5, 5, 6)}
    with pytest.raises(ValueError, match=r"stem.weight is \(125, 6, 4\) there and \(125, 1, 4\)"):
        load_authors_weights(model, given)
    assert not model.head.classifier.bias.any()
    with pytest.raises(ValueError, match="doesn't fit this SpUNet"):
        load_authors_weights(model, {"seg_head.bias": torch.ones(3)}, strict=False)
    with pytest.raises(ValueError, match="enable_rpe"):
        load_authors_weights(model, {"enc.enc0.block0.attn.rpe.rpe_table": torch.ones(3)})
    with pytest.raises(TypeError, match=r"what torch\.load gives, got str"):
        load_authors_weights(model, "model_best.pth")
    with pytest.raises(TypeError, match="model must be a SpUNet"):
        load_authors_weights(model.encoder, given)


class Harmful:
    def __reduce__(self):
        return print, ("ran",)


def test_init_from_takes_the_authors_file_and_runs_none_of_it(model, tmp_path, capsys):
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 5)
    weights = {"final.bias": torch.ones(20), "conv_input.1.bias": torch.ones(4)}
    contents = {
        "state_dict": {f"module.backbone.{name}": value for name, value in weights.items()},
        "scheduler": {"anneal_func": schedule._annealing_cos, "step": schedule.get_lr},
        "best_metric_value": numpy.float64(0.7),
        "other": Harmful(),
    }
    torch.save(contents, path := tmp_path / "model_best.pth")
    report = start_from(str(path), model, None)
    assert "Loaded 1 of" in report and "(of another shape): head.classifier" in report
    assert model.encoder.stem.norm.norm.bias.tolist() == [1] * 4
    assert capsys.readouterr().out == ""
    torch.save({"seg_head.bias": torch.ones(3)}, path)
    with pytest.raises(UserError, match="model=spunet, ptv3 or litept"):
        start_from(str(path), model, None)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(UserError, match="truncated or damaged"):
        start_from(str(path), model, None)
