"""Torch modules with no computation, which hold the names and shapes of an MLX model's weights."""

from itertools import pairwise
from typing import Any, NoReturn

import torch

from ...errors import refuse


class Placeholder(torch.nn.Module):
    """Stands for a layer that MLX computes, so code that a node attaches to it would never run.

    The assignment itself is refused. So the error shows on that node, and the model, which ComfyUI keeps for later
    jobs, stays as it was.
    """

    path = ""  # from the top of the model, with a dot at the end

    def __setattr__(self, name: str, value: Any) -> None:
        if callable(value):  # a function, a layer or a class
            refuse(f"A node that replaces {self.path}{name}")
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        # Packs use `unittest.mock.patch`, which deletes a method that it could not set, and would raise its own error.
        if callable(getattr(self, name, None)):
            refuse(f"A node that replaces {self.path}{name}")
        super().__delattr__(name)

    def register_forward_hook(self, *args: Any, **options: Any) -> NoReturn:
        refuse(f"A node that hooks {self.path}forward")

    def register_forward_pre_hook(self, *args: Any, **options: Any) -> NoReturn:
        refuse(f"A node that hooks {self.path}forward")

    def add_weight(self, name: str, *shape: int) -> None:
        """A parameter without data, at any depth."""
        parent: Any = self
        parts = name.split(".")
        for part, following in pairwise(parts):
            if part not in parent._modules:
                child = PlaceholderList() if following.isdigit() else Placeholder()
                child.path = f"{parent.path}{part}."
                parent.add_module(part, child)
            parent = parent.get_submodule(part)
        weight = torch.nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)
        parent.register_parameter(parts[-1], weight)


class PlaceholderList(Placeholder, torch.nn.ModuleList):
    pass
