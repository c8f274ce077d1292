"""Opening a model through the cache. If an earlier process has planned it, neither `onnx` nor a planner is imported.

Only a model that was read from files is put into the cache, since one that is given in memory may have been decrypted.
Bytes do find what a file with the same content has left there.
"""

import copy
import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from faltung.core import model_cache
from faltung.core.backend import graph_backend
from faltung.core.cache import cached_property
from faltung.core.collector import collector_paused
from faltung.core.fingerprint import source_digest
from faltung.core.model_cache import ModelFolder, SavedRecord
from faltung.core.precision import Numerics
from faltung.graph.group import NetworkGroup
from faltung.onnx import digests, external
from faltung.onnx.errors import ModelError
from faltung.onnx.options import SessionConfig
from faltung.onnx.overrides import Overrides, OverrideSites
from faltung.onnx.records import Contents, References, SavedRoute

if TYPE_CHECKING:
    from faltung.graph.report import StepReport
    from faltung.graph.streaming.stream import NetworkStream
    from faltung.onnx.loaded import LoadedModel
    from faltung.onnx.report import SessionReport


class ModelSource(NamedTuple):
    """A model as a session is given it."""

    data: str | bytes
    """The path of its file, or its bytes."""
    numerics: Numerics
    config: SessionConfig

    @property
    def anchor(self) -> str | None:
        """The path beside which its external data lies."""
        if isinstance(self.data, str):
            return self.data
        return os.path.join(folder, "model") if (folder := self.config.external_folder) else None

    def overrides(self, sites: OverrideSites) -> Overrides:
        return sites.overrides(self.config, self.anchor and (os.path.dirname(self.anchor) or os.curdir))

    def external_files(self, locations: Sequence[str]) -> dict[str, str]:
        """Return the path of each of these files that exists. The options may stand in for the others."""
        paths = {}
        for location in locations if self.anchor else ():
            with suppress(ValueError):
                paths[location] = external.locate(str(self.anchor), location)
        return paths


def _key(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def _library_key(numerics: Numerics) -> bytes:
    return _key(
        [source_digest(name) for name in ("ops", "graph", "onnx")], graph_backend().plan_fingerprint(), numerics
    )


@collector_paused()
def open_model(source: ModelSource) -> "LoadedModel | SavedModel":
    """Open a model from what the cache has of it, or else read it and leave it there."""
    identity = _identify(source)
    if identity and (record := ModelFolder(identity.key).load("references")):
        folder = _folder_of(source, identity, record.value, source.overrides(record.value.sites))
        if folder and (model := _reopen(folder, source)):
            return model
    return _read(source, identity)


def open_state(state: dict[str, Any], config: SessionConfig) -> "LoadedModel":
    """Open a model from what a pickled session holds."""
    numerics = Numerics(**{name: state[name] for name in Numerics._fields if name in state})
    return _plan_and_save(Contents(state["model"], state["weights"]), numerics, config, None)


class _Identity(NamedTuple):
    key: bytes
    """A digest of the library, the processor, the algorithm, the precision and the model's own file."""
    revisions: dict[str, object]
    """The state of each file before it was hashed. If one has changed since, the key is not that of what was read."""

    def digest_of(self, data: str | bytes) -> bytes:
        if isinstance(data, str):
            self.revisions.setdefault(data, digests.revision(data))
        return digests.content_digest(data)

    def holds(self) -> bool:
        return all(digests.revision(path) == revision for path, revision in self.revisions.items())


def _identify(source: ModelSource) -> _Identity | None:
    """Return None if the model is not to be cached, or cannot be read, which parsing then explains."""
    if model_cache.limit_bytes() and (isinstance(source.data, bytes) or os.path.isfile(source.data)):
        identity = _Identity(_library_key(source.numerics), {})
        with suppress(OSError):
            return identity._replace(key=_key(identity.key, identity.digest_of(source.data)))
    return None


def _folder_of(
    source: ModelSource, identity: _Identity, refers: References, overrides: Overrides
) -> ModelFolder | None:
    if overrides.weights:
        return None
    if not (refers.locations or overrides.sizes):
        return ModelFolder(identity.key)
    try:
        data = {name: identity.digest_of(path) for name, path in source.external_files(refers.locations).items()}
    except OSError:
        return None
    return ModelFolder(_key(identity.key, data, overrides.sizes), ModelFolder(identity.key))


def _read(source: ModelSource, identity: _Identity | None) -> "LoadedModel":
    """Parse a model, with the weights and sizes that the options override."""
    from faltung.onnx import files

    model = files.parse(source.data)
    references = References(OverrideSites.of(model.graph), files.external_locations(model))
    overrides = source.overrides(references.sites)
    folder = _folder_of(source, identity, references, overrides) if identity and isinstance(source.data, str) else None
    overrides.fix_sizes(model.graph)
    contents = Contents(*files.split(model, source.anchor, overrides.weights))
    del model  # Its memory is freed before planning takes more.
    if not (folder and identity and identity.holds() and ModelFolder(identity.key).save("references", references)):
        folder = None
    return _plan_and_save(contents, source.numerics, source.config, folder)


def _plan_and_save(
    contents: Contents, numerics: Numerics, config: SessionConfig, folder: ModelFolder | None
) -> "LoadedModel":
    from faltung.onnx.loaded import LoadedModel

    record = folder and folder.save("contents", contents)
    if not (folder and record):
        return LoadedModel(contents, numerics, config, None)
    contents = record.value  # The mapped weights take the place of those in memory.
    model = LoadedModel(contents, numerics, config, folder)
    folder.save("route", model.route)
    return model


def _reopen(folder: ModelFolder, source: ModelSource) -> "LoadedModel | SavedModel | None":
    """Return None unless the folder has all that it takes."""
    if not ((route := folder.load("route")) and route.is_intact() and (contents := folder.load("contents"))):
        return None
    model = SavedModel(route.value, contents, folder, source)
    if route.value.regions is not None:
        return model
    return model.loaded if contents.is_intact(resident=False) else None


class _NotSavedError(Exception):
    """No saved plan serves these sizes."""


def _refuse(*_: object) -> NoReturn:
    raise _NotSavedError


class SavedModel:
    """Runs a model from its saved plans. For anything else it becomes a `LoadedModel`, and leaves all to that."""

    def __init__(self, route: SavedRoute, contents: SavedRecord, folder: ModelFolder, source: ModelSource) -> None:
        self.signature, self.folder, self.route, self._contents = route.signature, folder, route, contents
        self._source, self._loaded_before = source, 0
        group = NetworkGroup(source.numerics, folder)
        self._networks = [(each, group.add(each.name, _refuse, each.declared)) for each in route.regions or ()]

    @cached_property
    def loaded(self) -> "LoadedModel":
        from faltung.onnx.loaded import LoadedModel

        if self._contents.is_intact(resident=False):
            model = LoadedModel(self._contents.value, self._source.numerics, self._source.config, self.folder)
        else:
            model = _read(self._source, _identify(self._source))
            if self._source.anchor and getattr(model.folder, "name", None) != self.folder.name:
                raise ModelError("the cache's copy of the model is damaged, and its file has changed; open it again")
        self._networks, self._loaded_before = [], sum(network.plans_loaded for _, network in self._networks)
        return model

    def _serves(self, feed: dict[str, Any]) -> bool:
        """Whether the saved route applies: the feed replaces no initializer, and has no axes for a scalar."""
        is_plain = not any(name in feed and feed[name].ndim for name in self.route.scalars)
        return is_plain and feed.keys().isdisjoint(self.signature.overridable)

    def run(
        self, names: Sequence[str], feed: dict[str, Any], run_options: Any, steps: "list[StepReport] | None"
    ) -> list[Any]:
        if (networks := self._networks) and steps is None and self._serves(feed):
            with suppress(_NotSavedError):
                values = dict(feed)
                for region, network in networks:
                    values.update(zip(region.outputs, network.run([values[n] for n in region.inputs]), strict=True))
                unowned = self.route.constant_outputs | feed
                return [copy.deepcopy(unowned[name]) if name in unowned else values[name] for name in names]
        return self.loaded.run(names, feed, run_options, steps)

    def compile(self, feed: dict[str, Any]) -> None:
        networks = self._networks
        if len(networks) > 1:  # It tells its inner sizes only by running.
            self.run((), feed, None, None)
            return
        for region, network in networks if self._serves(feed) else ():
            with suppress(_NotSavedError):
                network.compile([feed[name] for name in region.inputs])
                return
        self.loaded.compile(feed)

    def report(self, steps: "Sequence[StepReport] | None") -> "SessionReport":
        from faltung.onnx.report import SessionReport

        networks = [network for _, network in self._networks]
        if steps is None and networks and all(network.latest for network in networks):
            return SessionReport.of((step for network in networks for step in network.steps()), [], networks)
        report = self.loaded.report(steps)
        return replace(report, loaded_plans=report.loaded_plans + self._loaded_before)

    def stream(self, axis: int) -> "NetworkStream":
        return self.loaded.stream(axis)

    def state(self) -> dict[str, Any]:
        return self.loaded.state()
