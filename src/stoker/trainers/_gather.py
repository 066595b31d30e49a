"""Gathering rows from ranks that have unequal numbers of them."""

from typing import Any

import torch
from accelerate.utils import gather, gather_object, recursively_apply


def gather_rows(values: Any, filling: tuple[int, int] | None, as_objects: bool = False, repeats: bool = False) -> Any:
    """Gather tensors in any structure, or a list of objects, rank after rank.

    `filling` is the batch's real rows and all its rows. With `repeats`, this process has the same rows as another,
    and adds none.
    """
    real, height = filling or (None, None)

    def kept(part: Any) -> Any:
        return part[:0] if repeats else part[:real] if len(part) == height else part

    # A rank with no rows has an empty list, and must do as the ranks that have objects do.
    if as_objects or (isinstance(values, list) and not values) or not _all_tensors(values):
        return gather_object(kept(values) if isinstance(values, list | torch.Tensor) else values)
    return recursively_apply(lambda tensor: _joined(kept(torch.atleast_1d(tensor))), values)


def _all_tensors(values: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, values, error_on_other_type=True)
    except TypeError:
        return False
    return True


def _joined(tensor: Any) -> Any:
    shapes = gather(torch.tensor([tensor.shape], device=tensor.device)).tolist()
    if len(shapes) == 1:
        return tensor
    # With no rows, a padded column has no width either.
    row_shapes = {tuple(shape[1:]) for shape in shapes if shape[0]} or {tuple(shapes[0][1:])}
    if len(row_shapes) > 1:
        raise ValueError(
            f"the ranks' tensors have the shapes {shapes}, and only their first axis may differ; "
            "pad them first, with accelerator.pad_across_processes(tensor, dim=1)"
        )
    tallest = max(shape[0] for shape in shapes)
    padded = tensor.new_zeros((max(tallest, 1), *row_shapes.pop()))
    if len(tensor):
        padded[: len(tensor)] = tensor.detach()
    parts = gather(padded).split(len(padded))
    return torch.cat([part[: shape[0]] for part, shape in zip(parts, shapes, strict=True)])
