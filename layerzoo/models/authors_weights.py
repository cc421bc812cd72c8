"""Reads the weights of Pointcept's and LitePT's checkpoints into the scene networks."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from layerzoo.models.litept import LitePT
from layerzoo.models.point_transformer import PointTransformerV3
from layerzoo.models.spunet import SpUNet

# The authors' modules and ours. Each pattern is tried in turn on what the earlier ones left.
_SPUNET = {
    r"^conv_input\.0": "encoder.stem",
    r"^conv_input\.1": "encoder.stem.norm.norm",
    r"^down\.(\d+)\.0": r"encoder.stages.\1.down",
    r"^down\.(\d+)\.1": r"encoder.stages.\1.down.norm.norm",
    r"^up\.(\d+)\.0": r"head.stages.\1.up",
    r"^up\.(\d+)\.1": r"head.stages.\1.up.norm.norm",
    r"^enc\.(\d+)\.block": r"encoder.stages.\1.blocks.",
    r"^dec\.(\d+)\.block": r"head.stages.\1.blocks.",
    r"^final": "head.classifier",
    r"conv1": "first",
    r"bn1": "first.norm.norm",
    r"conv2": "second",
    r"bn2": "second.norm.norm",
    r"proj\.0": "shortcut.0",
    r"proj\.1": "shortcut.1.norm",
}
_TRANSFORMERS = {
    r"^embedding\.stem\.conv": "encoder.downs.0",
    r"^embedding\.stem\.norm": "encoder.downs.0.norm.norm",
    r"^enc\.enc(\d+)\.down\.proj": r"encoder.downs.\1.linear",
    r"^enc\.enc(\d+)\.down\.norm\.0": r"encoder.downs.\1.norm.norm",
    r"^enc\.enc(\d+)\.block": r"encoder.blocks.\1.",
    r"^dec\.dec(\d+)\.up\.proj\.": r"head.ups.\1.coarse.",
    r"^dec\.dec(\d+)\.up\.proj_skip\.": r"head.ups.\1.skip.",
    r"(coarse|skip)\.1": r"\1.1.norm",
    r"^dec\.dec(\d+)\.block": r"head.blocks.\1.",
    r"^seg_head": "head.classifier",
    r"cpe\.": "position.conv.",
    r"conv\.0": "conv",
    r"conv\.1": "linear",
    r"conv\.2": "norm",
    r"norm0\.0": "norm",
    r"norm1\.0": "transformer.attention_norm",
    r"attn\.qkv": "transformer.attention.qkv",
    r"attn\.proj": "transformer.attention.output",
    r"norm2\.0": "transformer.mlp_norm",
    r"mlp\.0\.fc1": "transformer.mlp.expand",
    r"mlp\.0\.fc2": "transformer.mlp.contract",
}


def load_authors_weights(
    model: nn.Module, state_dict: Mapping[str, Any], *, strict: bool = True
) -> list[str]:
    """Gives a `SpUNet`, `PointTransformerV3` or `LitePT` the weights of its authors' code.

    Args:
        model: built with the checkpoint's sizes and `voxel_size`.
        state_dict: a checkpoint or its weights, with or without `module.` and `backbone.`.
        strict: if False, entries of the model that the checkpoint lacks or has in another shape
            stay as they are, such as a classifier for other classes. Otherwise that is an error,
            and so is a weight that the model has no place for; the model is then unchanged.

    Returns:
        The names of the model's entries that were not loaded.
    """
    given, own = rename_authors_weights(model, state_dict), model.state_dict()
    fitting = {name: given[name] for name in own if _shape(given.get(name)) == _shape(own[name])}
    left = [name for name in own if name not in fitting]
    problems = [
        f"{name} is {_shape(given.get(name))} there and {_shape(own.get(name))} here"
        for name in [*left, *(name for name in given if name not in own)]
    ]
    if not fitting or (strict and problems):
        raise ValueError(
            f"the checkpoint doesn't fit this {type(model).__name__} in {len(problems)} entries: "
            + "; ".join(problems[:3])
            + (". With strict=False, the rest is loaded" if fitting else "")
        )
    model.load_state_dict(fitting, strict=False)
    return left


def rename_authors_weights(model: nn.Module, state_dict: Mapping[str, Any]) -> dict[str, Tensor]:
    """The weights under our names and in our layouts, whether or not they fit."""
    if not isinstance(model, SpUNet | PointTransformerV3 | LitePT):
        raise TypeError(
            f"model must be a SpUNet, PointTransformerV3 or LitePT, got {type(model).__name__}"
        )
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"state_dict must be what torch.load gives, got {type(state_dict).__name__}"
        )
    if isinstance(inner := state_dict.get("state_dict"), Mapping):
        state_dict = inner
    renamed = {}
    for name, value in state_dict.items():
        name = re.sub(r"^(module\.|backbone\.)+", "", str(name))
        if not isinstance(value, Tensor):
            raise TypeError(f"state_dict must hold tensors, got {type(value).__name__} as {name}")
        if "rpe_table" in name:
            raise ValueError("the checkpoint was trained with enable_rpe, which this model lacks")
        for theirs, ours in (_SPUNET if isinstance(model, SpUNet) else _TRANSFORMERS).items():
            name = re.sub(theirs, ours, name)
        renamed[name] = _from_spconv(value) if value.dim() == 5 else value
    return renamed


def _from_spconv(weight: Tensor) -> Tensor:
    """From (out, kx, ky, kz, in). spconv reads the memory of a kernel of side 1 as (in, out)."""
    if weight.shape[1:4] == (1, 1, 1):
        return weight.reshape(weight.shape[4], weight.shape[0]).T
    return weight.flatten(1, 3).permute(1, 2, 0)


def _shape(value: Tensor | None) -> tuple[int, ...] | str:
    return "absent" if value is None else tuple(value.shape)
