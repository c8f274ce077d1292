"""What the user's `SessionOptions`, providers and keywords ask of a session."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from faltung.core.errors import DTypeError, UnsupportedError
from faltung.core.settings import MAX_THREADS
from faltung.onnx import ort, probes

EXTERNAL_FOLDER = "session.model_external_initializers_file_folder_path"
MODEL_FORMAT = "session.load_model_format"
# Azure's provider is in every wheel for CPUs, and takes no standard operator.
HOST_PROVIDERS = (ort.CPU_PROVIDER, "AzureExecutionProvider")

_FATAL = 4
_PLAIN_ATTRIBUTES = (
    *("graph_optimization_level", "use_deterministic_compute", "use_per_session_threads", "logid"),
    *("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse"),
)
# The entries that would concern every kernel but reach only ONNX Runtime's, each with the value that asks for nothing.
_DELEGATED_ENTRIES = {
    "session.intra_op_thread_affinities": "",
    "session.intra_op.allow_spinning": "1",
    "session.set_denormal_as_zero": "0",
}


class SessionConfig:
    """The options of one session, as they were when it was opened.

    `SessionOptions` have no getters for the weights and sizes that they hold. `probes` reads those from a copy.
    """

    def __init__(self, given: Any = None, provider_options: Any = None, disabled_optimizers: Any = None) -> None:
        self.given = given
        self.provider = (ort.CPU_PROVIDER, dict(provider_options or {}))
        self.disabled_optimizers = disabled_optimizers
        self.threads: int | None = None
        """The most threads that a run may use, if the options limit them."""
        self.has_external_initializers = False
        if given is None:
            return
        if not isinstance(given, ort.package().SessionOptions):
            raise DTypeError(f"sess_options is a {type(given).__name__} but must be a SessionOptions")
        self.threads = min(given.intra_op_num_threads, MAX_THREADS) if given.intra_op_num_threads > 0 else None
        if self.entry(MODEL_FORMAT) == "ORT":  # Such options open no probe, and go to ONNX Runtime as they are.
            return
        try:
            self._snapshot = _quiet(_copied(given))
        except Exception as error:  # ONNX Runtime's errors share no other base.
            raise UnsupportedError(f"ONNX Runtime refuses sess_options: {error}") from error
        self.has_external_initializers = not probes.is_accepted(self._snapshot)

    @property
    def external_folder(self) -> str | None:
        """The folder that holds the external data of a model that is given as bytes."""
        return self.entry(EXTERNAL_FOLDER) or None

    def entry(self, key: str) -> str | None:
        """Return what `add_session_config_entry` has set."""
        try:
            return None if self.given is None else self.given.get_session_config_entry(key)
        except RuntimeError:
            return None

    def copy(self, external_initializers: bool = False) -> Any:
        """Return new `SessionOptions` with the user's settings, but for one thread, and with no log and no files.

        ONNX Runtime refuses external initializers that a model lacks, so they are left out unless asked for.
        """
        if self.given is not None and (external_initializers or not self.has_external_initializers):
            return _copied(self._snapshot)
        options = ort.package().SessionOptions()
        for name in _PLAIN_ATTRIBUTES if self.given is not None else ():
            setattr(options, name, getattr(self._snapshot, name))
        return _quiet(options)

    def open(self, model: str | bytes, options: Any) -> Any:
        """Open a session of ONNX Runtime with the user's provider options and keywords."""
        return ort.open_session(model, options, self.provider, disabled_optimizers=self.disabled_optimizers)

    def warn_of_unmet(self, keywords: Mapping[str, Any]) -> None:
        """Warn of each option and keyword that faltung's own kernels do not follow."""
        unmet = [f"the keyword {name}" for name, value in keywords.items() if value]
        unmet += [key for key, default in _DELEGATED_ENTRIES.items() if self.entry(key) not in (None, default)]
        if self.given is not None and not self.given.use_per_session_threads:
            unmet.append("use_per_session_threads")
        if has_own_providers(self.given):
            unmet.append("the providers in sess_options")
        if unmet:
            warnings.warn(f"the kernels of faltung.onnx do not follow {', '.join(unmet)}", stacklevel=3)


def has_own_providers(options: Any) -> bool:
    """Whether providers were added to `SessionOptions`, which older releases do not allow."""
    return hasattr(options, "has_providers") and bool(options.has_providers())


def named_providers(providers: Sequence[Any] | None, provider_options: Sequence[Any] | None) -> dict[str, Any]:
    """Return the options of each provider by its name, from either of the two ways to give them."""
    named = dict((each, {}) if isinstance(each, str) else each for each in providers or ())
    return named | dict(zip(named, provider_options or (), strict=False))


def _copied(options: Any) -> Any:
    """Copy `SessionOptions`, except for custom operators. Only a native session can, and it need not be initialised."""
    session = ort.native().InferenceSession(options, probes.EMPTY_MODEL, False, False)
    if options.enable_profiling:
        os.remove(session.end_profiling())
    return session.session_options


def _quiet(options: Any) -> Any:
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL
    options.enable_profiling, options.optimized_model_filepath = False, ""
    return options
