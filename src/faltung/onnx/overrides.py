"""The weights and sizes that `SessionOptions` put in the place of a model's own. Both records are plain data."""

import os
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from faltung.onnx import probes
from faltung.onnx.errors import ModelError
from faltung.onnx.options import EXTERNAL_FOLDER, SessionConfig

if TYPE_CHECKING:
    import onnx


class Overrides(NamedTuple):
    """All that options change in a model. `any(overrides)` tells whether there is anything."""

    sizes: dict[tuple[str, str], int]
    weights: dict[str, np.ndarray]

    def fix_sizes(self, graph: "onnx.GraphProto") -> None:
        for dimension in _free_dimensions(graph):
            if (size := self.sizes.get((dimension.dim_param, dimension.denotation))) is not None:
                dimension.dim_value = size


class OverrideSites(NamedTuple):
    """All that options could change in a model."""

    dimensions: list[tuple[str, str]]
    """The name and the denotation of each free dimension of the inputs."""
    initializers: list[str]
    external: dict[str, bytes]
    """The encoded `TensorProto` of each initializer whose data is external."""
    samples: list[str]
    """One initializer from each file of external data."""

    @staticmethod
    def of(graph: "onnx.GraphProto") -> "OverrideSites":
        external = [tensor for tensor in graph.initializer if tensor.data_location == tensor.EXTERNAL]
        files = {each.value: t.name for t in external for each in t.external_data if each.key == "location"}
        return OverrideSites(
            list(dict.fromkeys((each.dim_param, each.denotation) for each in _free_dimensions(graph))),
            [tensor.name for tensor in graph.initializer],
            {tensor.name: tensor.SerializeToString() for tensor in external},
            list(files.values()),
        )

    def overrides(self, config: SessionConfig, folder: str | None) -> Overrides:
        """Ask the options what they change. `folder` holds the model's external data."""
        if config.given is None or not (self.dimensions or self.initializers or config.has_external_initializers):
            return Overrides({}, {})
        external = self.external if config.has_external_initializers or self._has_files_in_memory(config) else {}
        options = config.copy(external_initializers=True)
        options.add_session_config_entry(EXTERNAL_FOLDER, str(folder or os.devnull))
        try:
            return Overrides(*probes.apply_options(options, self.dimensions, self.initializers, external))
        except Exception as error:  # ONNX Runtime's errors share no other base.
            raise ModelError(f"the weights or sizes in sess_options do not fit the model: {error}") from error

    def _has_files_in_memory(self, config: SessionConfig) -> bool:
        """Whether the options hold a file of external data, so that its tensors load without a folder."""
        options = config.copy()
        options.add_session_config_entry(EXTERNAL_FOLDER, os.devnull)
        return any(probes.is_accepted(options, {name: self.external[name]}) for name in self.samples)


def _free_dimensions(graph: "onnx.GraphProto") -> list["onnx.TensorShapeProto.Dimension"]:
    dimensions = [each for value in graph.input for each in value.type.tensor_type.shape.dim]
    return [each for each in dimensions if not each.HasField("dim_value") and (each.dim_param or each.denotation)]
