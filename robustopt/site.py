"""Where in a model an adversary acts."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from robustopt._torch.trees import tensors
from robustopt.tasks import Inputs, Scored, is_graph


@dataclass(frozen=True)
class Site:
    """Where an adversary acts.

    Attributes:
        input: The position or key of the attacked input, where there are several.
        layer: The name of a layer whose output is attacked instead.
        embedding: The layer to attack if neither is given, and the inputs are token ids.
    """

    input: int | str | None = None
    layer: str | None = None
    embedding: str | None = None

    def at(self, x: Inputs) -> "Site":
        """Return the site for these inputs, which decide it if the user has not."""
        if self.input is not None or self.layer is not None:
            return self
        if is_graph(x := x.x if isinstance(x, Scored) else x):
            return Site("x")
        if self.embedding is None:
            return self
        ids = x["input_ids"] if isinstance(x, Mapping) and "input_ids" in x else x
        has_floats = any(tensor.is_floating_point() for tensor in tensors(ids))
        return self if has_floats else Site(layer=self.embedding)

    def read(self, x: Inputs) -> Tensor:
        """Return the attacked input."""
        if isinstance(x, Scored):
            return self.read(x.x)
        if self.input is None and not isinstance(x, Tensor):
            raise TypeError(
                f"The model takes a {type(x).__name__} of inputs. Say which one to attack, with "
                "attack_input=<position or key>."
            )
        value = x if isinstance(x, Tensor) else x[self.input]
        if not value.is_floating_point():
            raise TypeError(
                f"Inputs of type {value.dtype} have no gradient. Attack their embedding instead, "
                "with attack_layer=<name of the layer>."
            )
        return value

    def write(self, x: Inputs, value: Tensor) -> Inputs:
        """Return the inputs with the attacked one replaced."""
        if isinstance(x, Tensor):
            return value
        if isinstance(x, Scored):
            return x._replace(x=self.write(x.x, value))
        changed: Any = list(x) if isinstance(x, tuple) else copy.copy(x)
        changed[self.input] = value
        return tuple(changed) if isinstance(x, tuple) else changed


def input_embedding(model: nn.Module | None) -> str | None:
    """Name the layer that embeds token ids, if the model is or holds one of Hugging Face's."""
    layers = {} if model is None else {layer: name for name, layer in model.named_modules()}
    for layer in layers:
        with suppress(NotImplementedError, AttributeError):
            return layers.get(layer.get_input_embeddings())
    return None
