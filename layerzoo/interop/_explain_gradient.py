"""Says why a `.grad` is None."""

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

_CUTS = "detach(), NumPy or CuPy outside an array_op, torch.tensor(...) or torch.no_grad()"


def explain_gradient(output: Tensor, tensor: Tensor) -> str:
    """A sentence on why `output.backward()` leaves `tensor.grad` None, or that it fills it."""
    for name, value in (("output", output), ("tensor", tensor)):
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return (
            f"The tensor is {tensor.dtype}, and integer and boolean tensors have no gradient: "
            "start from to_leaf(tensor, dtype=torch.float32)."
        )
    if not tensor.requires_grad:
        return (
            "The tensor does not require grad: call requires_grad_() on it, or make it with "
            "to_leaf, before computing the output."
        )
    if not output.requires_grad:
        return (
            "The tensor is not connected to the output, which has no graph at all: look for "
            f"{_CUTS} on the way."
        )
    if not _reaches(output, tensor):
        return (
            "The tensor is not connected to the output: either the output doesn't use it, or "
            f"the graph was cut by {_CUTS}."
        )
    if tensor.grad_fn is not None and not tensor.retains_grad:
        maker = tensor.grad_fn.name()
        if maker.startswith("ToCopy"):
            maker += " (a move or cast, such as .to() or .cuda())"
        return (
            f"The tensor is not a leaf, as {maker} made it, and backward fills .grad only on "
            "leaves: make it with to_leaf, or call retain_grad() on it."
        )
    return "The tensor's .grad will be filled by output.backward()."


@torch.inference_mode(False)  # A leaf shows its node only while a graph can be recorded.
def _reaches(output: Tensor, tensor: Tensor) -> bool:
    start, goal = get_gradient_edge(output), get_gradient_edge(tensor)
    pending = [(start.node, start.output_nr)]
    seen = set()
    while pending:
        node, slot = pending.pop()
        if node is goal.node and slot == goal.output_nr:
            return True
        if node not in seen:
            seen.add(node)
            pending.extend((n, slot) for n, slot in node.next_functions if n is not None)
    return False
