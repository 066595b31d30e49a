"""PyTorch's `DataLoader`, with its arguments, attributes and rules, on Stoker's engine."""

from stoker import arguments

arguments.need("torch", "torch", "torch")

from torch.utils.data import default_collate, default_convert, get_worker_info  # noqa: E402

from stoker.compat.torch._loader import DataLoader  # noqa: E402

__all__ = ["DataLoader", "default_collate", "default_convert", "get_worker_info"]
