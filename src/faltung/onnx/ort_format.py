"""Models in ONNX Runtime's own format (.ort), which it runs whole."""

import io
import os
from collections.abc import Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, NoReturn

from faltung.core.errors import UnsupportedError
from faltung.onnx.errors import ModelError, RunError
from faltung.onnx.interface import ModelMetadata, ModelSignature, NodeArg
from faltung.onnx.options import SessionConfig

if TYPE_CHECKING:
    from faltung.graph.report import StepReport
    from faltung.onnx.report import SessionReport

# The identifier of a FlatBuffer follows the offset of its root.
_IDENTIFIER, _START = b"ORTM", 4


def is_ort_format(source: str | bytes) -> bool:
    if isinstance(source, bytes):
        return source.startswith(_IDENTIFIER, _START)
    if not os.path.isfile(source) or not os.access(source, os.R_OK):
        return False
    with open(source, "rb") as file:
        return is_ort_format(file.read(_START + len(_IDENTIFIER)))


class OrtFormatModel:
    """Stands in for a `LoadedModel`. ONNX Runtime gets the user's options as they are, and checks the feed."""

    def __init__(self, source: str | bytes, config: SessionConfig) -> None:
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            self._data = file.read()
        try:
            self._session = session = config.open(self._data, config.given)
        except ImportError as error:
            raise UnsupportedError("a .ort file needs ONNX Runtime: pip install onnxruntime") from error
        except Exception as error:  # Its errors share no other base.
            raise ModelError(f"ONNX Runtime refuses the .ort file: {error}") from error
        metadata = ModelMetadata(*(getattr(session.get_modelmeta(), each.name) for each in fields(ModelMetadata)))
        groups = (session.get_inputs(), session.get_overridable_initializers(), session.get_outputs())
        inputs, overridable, outputs = ({e.name: NodeArg(e.name, e.type, e.shape) for e in each} for each in groups)
        self.signature = ModelSignature(inputs, overridable, outputs, {}, metadata, tuple(outputs))

    def state(self) -> dict[str, Any]:
        return {"ort": self._data}

    def run(self, names: Sequence[str], feed: dict[str, Any], run_options: Any, steps: object) -> list[Any]:
        try:
            return self._session.run(list(names), feed, run_options) if names else []
        except Exception as error:
            raise RunError(str(error)) from error

    def compile(self, feed: dict[str, Any]) -> None:
        """Do nothing, since no kernel is faltung's."""

    def report(self, steps: "Sequence[StepReport] | None") -> "SessionReport":
        from faltung.graph.report import StepReport
        from faltung.onnx.report import SessionReport

        return SessionReport((StepReport("delegated", "onnxruntime", ""),), [".ort"])

    def stream(self, axis: int) -> NoReturn:
        raise UnsupportedError("a .ort file cannot stream, since ONNX Runtime runs it whole; use the .onnx file")
