"""What a patched `onnxruntime` holds in the place of `InferenceSession`."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from faltung.core.cache import cached_property
from faltung.core.errors import FaltungError
from faltung.core.originals import replaced
from faltung.onnx import InferenceSession, IOBinding, ort
from faltung.onnx.options import HOST_PROVIDERS, has_own_providers, named_providers

_ORIGINAL_FIELDS = ("_sess", "_sess_options", "_inputs_meta", "_outputs_meta", "_providers", "_provider_options")
_log = logging.getLogger("faltung")


class _SessionType(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        """Count the original's sessions too, since programs ask this of those that were opened before the patch."""
        return super().__instancecheck__(instance) or (
            cls is PatchedSession and isinstance(instance, ort.session_class())
        )


class PatchedSession(InferenceSession, metaclass=_SessionType):
    """faltung's session, which becomes ONNX Runtime's for an accelerator or for a model that faltung refuses."""

    _keywords: dict[str, Any] | None = None
    """An unpickled session has none, nor the options that ONNX Runtime would need to run it alike."""

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **keywords: Any,
    ) -> None:
        self._keywords = keywords
        is_patched = ("onnxruntime", "InferenceSession") in replaced
        if is_patched and not has_own_providers(sess_options) and not _names_accelerator(providers):
            try:
                super().__init__(path_or_bytes, sess_options, providers, provider_options, **keywords)
                return
            except FaltungError as error:
                # ONNX Runtime takes the model, or raises the error that its callers expect.
                _log.info("ONNX Runtime opens a model that faltung refuses: %s", error)
        self._become_original(path_or_bytes, sess_options, providers, provider_options)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        try:
            return super().run(output_names, input_feed, run_options)
        except FaltungError as error:
            if self._keywords is None or getattr(run_options, "terminate", False):
                raise
            _log.info("ONNX Runtime runs a feed that faltung refuses: %s", error)
        return self._fallback.run(output_names, input_feed, run_options)

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        if _names_accelerator(providers):
            source = self._model_path or self._model_bytes
            self._become_original(source, self._config.given, providers, provider_options)
        else:
            super().set_providers(providers, provider_options)

    def __getattr__(self, name: str) -> Any:
        """Leave to ONNX Runtime what only its session has, such as its memory infos and its native object."""
        if "_model" in vars(self) and self._keywords is not None and _is_originals(name):
            return getattr(self._fallback, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @cached_property
    def _fallback(self) -> Any:
        """ONNX Runtime's session of the whole model, for the feeds that faltung refuses."""
        return self._config.open(self._model_path or self._model_bytes or b"", self._config.given)

    def _become_original(self, *arguments: Any) -> None:
        """Change this object's class, which also works for a library's subclass, and open it as ONNX Runtime does."""
        if self._profiler:
            self._write_profile.detach()
        vars(self).pop("_model", None)
        self.__class__ = _with_original_first(type(self))
        ort.session_class().__init__(self, *arguments, **self._keywords or {})

    @classmethod
    def kind(cls) -> Any:
        return InferenceSession.kind() if cls is PatchedSession else cls


class PatchedBinding(IOBinding):
    """Makes the binding that suits a session, whether that is faltung's or ONNX Runtime's."""

    def __new__(cls, session: Any) -> Any:
        return super().__new__(cls) if hasattr(session, "_model") else session.io_binding()


SUBSTITUTES = {"InferenceSession": PatchedSession, "IOBinding": PatchedBinding}


@cache
def _with_original_first(kind: type) -> Any:
    """Return a subclass of `kind` in which ONNX Runtime's methods come before faltung's, but after a subclass's own."""
    bases = (ort.session_class(), kind) if kind is PatchedSession else (kind, _with_original_first(PatchedSession))
    return _SessionType(kind.__name__, bases, {})


def _is_originals(name: str) -> bool:
    return name in _ORIGINAL_FIELDS or (not name.startswith("_") and hasattr(ort.session_class(), name))


def _names_accelerator(providers: Sequence[Any] | None) -> bool:
    """Whether a provider other than the CPU's is wanted and installed."""
    available = ort.package().get_available_providers()
    return any(name in available and name not in HOST_PROVIDERS for name in named_providers(providers, None))
