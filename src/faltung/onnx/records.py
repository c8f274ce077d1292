"""What a model's folder in the cache holds, beside its networks' plans. It is all plain data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from faltung.graph.network import Declared
from faltung.onnx.interface import ModelSignature
from faltung.onnx.overrides import OverrideSites


class Contents(NamedTuple):
    """A copy of the model. It stays mapped and unread until a new plan needs it, and outlasts the model's file."""

    structure: bytes
    """The encoded model without its weights."""
    weights: dict[str, np.ndarray]


class References(NamedTuple):
    """What a model's file leaves open, and what therefore extends its key: overrides, and files of external data."""

    sites: OverrideSites
    locations: list[str]


class RegionOutline(NamedTuple):
    """What it takes to run a region from its saved plans."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    declared: Sequence[Declared]
    name: str
    """Its name in its `NetworkGroup`."""


class SavedRoute(NamedTuple):
    """What it takes to check a feed, and to pass it through the saved plans."""

    signature: ModelSignature
    constant_outputs: dict[str, np.ndarray]
    scalars: list[str]
    """The inputs that are declared without axes."""
    regions: list[RegionOutline] | None
    """None if the model has delegated nodes or branches, and so must be parsed to run."""
