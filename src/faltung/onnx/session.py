"""The session, with ONNX Runtime's interface. It imports neither `onnx` nor `onnxruntime` before it needs them.

`saved.py` opens the model: from the cache if an earlier session has planned it, and otherwise as a `LoadedModel`.
"""

import copy
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from faltung.core.cache import cached_property
from faltung.core.errors import DTypeError, FaltungError, ShapeError
from faltung.core.precision import Numerics
from faltung.core.settings import run_limits
from faltung.onnx import ort
from faltung.onnx.binding import IOBinding
from faltung.onnx.errors import ModelError, RunError, add_ort_classes
from faltung.onnx.interface import ModelMetadata, NodeArg
from faltung.onnx.options import HOST_PROVIDERS, MODEL_FORMAT, SessionConfig, named_providers
from faltung.onnx.ort_format import OrtFormatModel, is_ort_format
from faltung.onnx.ort_values import to_ort_value
from faltung.onnx.probes import AdapterProbe
from faltung.onnx.saved import ModelSource, SavedModel, open_model, open_state
from faltung.ops.stored import Stored

if TYPE_CHECKING:
    from faltung.graph.report import StepReport
    from faltung.graph.streaming.stream import NetworkStream
    from faltung.onnx.loaded import LoadedModel
    from faltung.onnx.profiling import Profiler
    from faltung.onnx.report import SessionReport


class InferenceSession(Stored, kind="onnx.InferenceSession"):
    """Runs an ONNX model, given as a path or as bytes. Threads may share it.

    `algorithm` is "auto", or "exact" for convolutions that use direct summation. With `precision="bfloat16"`,
    the factors of convolutions and matrix products may be rounded to that type where the processor gains by it. The
    other arguments are those of ONNX Runtime's session.
    `enable_fallback` changes nothing, since the CPU is the only provider.

    Its methods are those of ONNX Runtime's session, and also `report`, `compile` and `stream`. Inputs may have any
    strides, and a run changes none of them. `io_binding` is for memory on the CPU, and a result is copied into a bound
    buffer. `get_outputs` shows the sizes that follow from the inputs. A session pickles with its weights, and keeps of
    `sess_options` the weights, the sizes and the number of threads.
    """

    _model: "LoadedModel | SavedModel | OrtFormatModel"
    _model_path: str | None = None
    _model_bytes: bytes | None = None
    _profiler: "Profiler | None" = None

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        algorithm: str = "auto",
        precision: str = "float32",
        disabled_optimizers: Any = None,
        enable_fallback: bool = True,
        **unknown: Any,
    ) -> None:
        numerics = Numerics.checked(algorithm, precision)
        if not isinstance(path_or_bytes, (str, os.PathLike, bytes)):
            raise DTypeError(f"a model is given as a path or as bytes, not as {type(path_or_bytes).__name__}")
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        self._model_path, self._model_bytes = (None, source) if isinstance(source, bytes) else (source, None)
        named = named_providers(providers, provider_options)
        _warn_of_providers(named)
        self._config = SessionConfig(sess_options, named.get(ort.CPU_PROVIDER), disabled_optimizers)
        self._config.warn_of_unmet(unknown)
        if sess_options is not None and sess_options.enable_profiling:
            from faltung.onnx.profiling import Profiler

            self._profiler = Profiler(sess_options.profile_file_prefix)
            self._write_profile = weakref.finalize(self, self._profiler.write)
        try:
            self._model = _load(source, numerics, self._config)
        except FaltungError as error:
            add_ort_classes(error)
            raise

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Return the named outputs as new arrays, or all of them if none is named."""
        if (profiler := self._profiler) is None:
            return self._run(output_names, input_feed, run_options, None)
        steps: list[StepReport] = []
        start = time.time_ns()
        results = self._run(output_names, input_feed, run_options, steps)
        profiler.record_run(start, steps)
        return results

    def _run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], run_options: Any, steps: "list[StepReport] | None"
    ) -> list[Any]:
        model, threads = self._model, self._config.threads
        try:
            names, given = model.signature.checked_names(names), model.signature.checked_feed(feed)
            if run_options is None and threads is None:
                return model.run(names, given, None, steps)
            poll = None if run_options is None else partial(_check_terminate, run_options)
            if poll:
                poll()
                if weights := self._adapters.weights(run_options):
                    # ONNX Runtime would feed them to the delegated nodes too, which do not have those inputs.
                    given, run_options = model.signature.checked_feed(given | weights), None
            with run_limits(threads, poll):
                return model.run(names, given, run_options, steps)
        except FaltungError as error:
            add_ort_classes(error)
            raise

    @cached_property
    def _adapters(self) -> AdapterProbe:
        signature = self._model.signature
        dtypes = {name: dtype for name, dtype in signature.dtypes.items() if name in signature.overridable}
        return AdapterProbe(dtypes, self._config.copy() if dtypes else None)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run in a new thread, and there call `callback(outputs, user_data, error)`. On success `error` is ""."""

        def finish(feed: Mapping[str, Any]) -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, message = [], str(error) or type(error).__name__
            callback(outputs, user_data, message)

        threading.Thread(target=finish, args=[dict(input_feed)], name="faltung.onnx.run_async").start()

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Like `run`, but each output is an `OrtValue`, and so must be a tensor of numbers."""
        return [to_ort_value(each) for each in self.run(output_names, input_dict_ort_values, run_options)]

    def io_binding(self) -> IOBinding:
        """Return an `IOBinding`, which names arrays on the CPU as the inputs and outputs of `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """Run on the bound inputs, and copy each result into the buffer that is bound to it, if there is one."""
        if not iobinding.targets:
            raise ShapeError("the binding has no output; call its bind_output")
        iobinding.store(self.run(list(iobinding.targets), iobinding.inputs, run_options))

    def compile(self, input_feed: Mapping[str, Any]) -> None:
        """Compile the kernels for a feed's sizes. A model that has delegated nodes runs for that."""
        with run_limits(threads=self._config.threads):
            self._model.compile(self._model.signature.checked_feed(input_feed))

    def report(self, input_feed: Mapping[str, Any] | None = None) -> "SessionReport":
        """Return the steps of the latest run. Given a feed, it runs that, and times each step.

        The report prints, and has `steps`, `delegated`, `plans`, `loaded_plans` and `plan_cause`. Steps that run depth
        first share one time, in proportion to their operations.
        """
        if input_feed is None:
            return self._model.report(None)
        steps: list[StepReport] = []
        self._run(None, input_feed, None, steps)
        return self._model.report(steps)

    def stream(self, axis: int = 2) -> "NetworkStream":
        """Return a stream that takes the model's one input in chunks along `axis`, and gives its one output."""
        stream = self._model.stream(axis)
        stream.threads = self._config.threads
        return stream

    def end_profiling(self) -> str:
        """Write the trace of the runs so far, and return the name of its file, or "" if there is no profiling."""
        profiler, self._profiler = self._profiler, None
        return (profiler and self._write_profile()) or ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profiler.start_ns if self._profiler else 0

    def get_inputs(self) -> list[NodeArg]:
        """Return the name, type and shape of each input that a feed must have."""
        return _copies(self._model.signature.inputs.values())

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return the weights that a feed may replace."""
        return _copies(self._model.signature.overridable.values())

    def get_outputs(self) -> list[NodeArg]:
        """Return the name, type and shape of each output."""
        signature = self._model.signature
        return _copies(map(signature.outputs.__getitem__, signature.listed_outputs))

    def get_modelmeta(self) -> ModelMetadata:
        """Return the model's producer, version, description and custom metadata."""
        return copy.deepcopy(self._model.signature.metadata)

    def get_session_options(self) -> Any:
        return ort.package().SessionOptions() if self._config.given is None else self._config.given

    def get_providers(self) -> list[str]:
        """Return a list of the CPU's provider alone."""
        return [ort.CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {ort.CPU_PROVIDER: {}}

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        """Warn of providers other than the CPU's, as ONNX Runtime does of those that it lacks."""
        _warn_of_providers(named_providers(providers, provider_options))

    def disable_fallback(self) -> None:
        """Do nothing, since there is no other provider to fall back on."""

    enable_fallback = disable_fallback

    def __getstate__(self) -> dict[str, Any]:
        """`SessionOptions` do not pickle. A copy keeps their weights, sizes and number of threads."""
        return self._model.state() | {"path": self._model_path, "threads": self._config.threads}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._model_path, self._config = state.get("path"), SessionConfig()
        self._config.threads = state.get("threads")
        if "ort" in state:
            self._model = OrtFormatModel(state["ort"], self._config)
        else:
            self._model = open_state(state, self._config)


def _load(
    source: str | bytes, numerics: Numerics, config: SessionConfig
) -> "LoadedModel | SavedModel | OrtFormatModel":
    if is_ort_format(source) or config.entry(MODEL_FORMAT) == "ORT":
        return OrtFormatModel(source, config)
    model = open_model(ModelSource(source, numerics, config))
    if config.given is not None and config.given.optimized_model_filepath:
        try:
            config.open(source, config.given)  # Opening it is what saves the optimised model.
        except Exception as error:
            raise ModelError(f"ONNX Runtime cannot write optimized_model_filepath: {error}") from error
    return model


def _copies(arguments: Iterable[NodeArg]) -> list[NodeArg]:
    """Copy the shapes, which callers edit to fill in free sizes."""
    return [NodeArg(each.name, each.type, list(each.shape)) for each in arguments]


def _check_terminate(run_options: Any) -> None:
    if run_options.terminate:
        raise RunError("the run was terminated, since RunOptions.terminate is set")


def _warn_of_providers(names: Mapping[str, Any]) -> None:
    if lacking := [name for name in names if name not in HOST_PROVIDERS]:
        warnings.warn(f"faltung.onnx runs on the CPU, and not with {', '.join(lacking)}", stacklevel=3)
