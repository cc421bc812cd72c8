"""An ONNX file of standard operators.

Most ops become their plain PyTorch reference. The others are in `onnx_search` and `onnx_voxels`.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from onnx_ir.passes import common as passes
from onnxscript import ir, optimizer
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from layerzoo.errors import UserError
from layerzoo.inference.export import onnx_primitives, onnx_search, onnx_voxels
from layerzoo.inference.export.inputs import Inputs
from layerzoo.inference.export.program import our_ops
from layerzoo.ops._registry import DEFINITIONS

NAME = "ONNX"
_OPSET = 18
_TRANSLATIONS = onnx_search.TRANSLATIONS | onnx_primitives.TRANSLATIONS


def write(program: ExportedProgram, inputs: Inputs, path: Path, metadata: dict[str, str]) -> None:
    plain = {
        op: onnx_voxels.FORMS.get(op) or partial(_reference, op)
        for op in our_ops(program)
        if op not in _TRANSLATIONS
    }
    plain[torch.ops.aten.item.default] = torch.ops.aten._local_scalar_dense.default
    exported = torch.onnx.export(
        program.run_decompositions(plain),
        opset_version=_OPSET,
        custom_translation_table=_TRANSLATIONS,
        input_names=list(inputs.axes()),
        output_names=["prediction"],
        optimize=False,
        verbose=False,
    )
    assert exported is not None
    # torch copies only the functions that a translation calls itself.
    for helper in onnx_search.HELPERS:
        function = ir.serde.deserialize_function(helper.to_function_proto())
        exported.model.functions[function.identifier()] = function
    _simplify(exported.model)
    graph = exported.model.graph
    sizes = [size for value in graph.inputs for size in value.shape or ()]
    letters = [size for shape in inputs.axes().values() for size in shape]
    exported.rename_axes(
        {str(size): new for size, new in zip(sizes, letters, strict=True) if isinstance(new, str)}
    )
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    exported.model.metadata_props.update(metadata)
    exported.save(path, external_data=False)


def _reference(op: Any, *arguments: Any, **options: Any) -> Any:
    try:
        return DEFINITIONS[op].reference(*arguments, **options)
    except GuardOnDataDependentSymNode:
        raise UserError(
            f"The model calls {op.name()}, which has no form in ONNX: its steps depend on values, "
            "such as a packed batch's offsets. Export a .pt2, or take points of shape (B, N, 3)."
        ) from None


def _simplify(model: ir.Model) -> None:
    """onnxscript's `optimize` without its rewriting rules, which take `x + 1e-8` for `x`."""
    optimizer.inline(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)


def load(path: Path) -> Callable[..., Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> Tensor:
        arrays = {
            slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)
        }
        return torch.from_numpy(session.run(None, arrays)[0])

    return run
