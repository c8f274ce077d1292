"""The session of ONNX Runtime in which all delegated subgraphs of a model run, so that they share a thread pool."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from faltung.core.cache import cached_property
from faltung.core.errors import FaltungError, UnsupportedError
from faltung.core.settings import get_num_threads
from faltung.onnx import ort
from faltung.onnx.errors import ModelError
from faltung.onnx.options import SessionConfig
from faltung.onnx.ort_values import to_ort_value
from faltung.onnx.submodels import Assembly, Ports, Submodel, assemble, unseeded_nodes

_BUILT_IN_DOMAINS = ("", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")
_LACKING = "NOT_IMPLEMENTED|not a registered|under development|Unsupported model IR"


class OpenSubmodel(NamedTuple):
    session: Any
    ports: Ports
    process: int
    """The process that opened the session, and that has its threads."""


class DelegateHost:
    """Collects the submodels of one model, and opens them together.

    A session of ONNX Runtime cannot share its threads with another, so the submodels are branches of one model. A
    submodel that is added later, or a run in a forked child, opens that anew. A copy of a host has the default `config`
    until it is given another.
    """

    def __init__(self, config: SessionConfig) -> None:
        self.config = config
        self._parts: list[Submodel] = []
        self._opened: dict[Submodel, OpenSubmodel] = {}

    def add(self, part: Submodel) -> None:
        self._parts.append(part)

    def find(self, part: Submodel) -> OpenSubmodel:
        found = self._opened.get(part)
        return found if found and found.process == os.getpid() else self.open()[part]

    def open(self) -> dict[Submodel, OpenSubmodel]:
        """Open all submodels. Of those that cannot be branches of one model, only the largest gets threads."""
        parts, opened = list(self._parts), {}
        threads = self.config.threads or get_num_threads()
        if len(branches := [part for part in parts if part.has_only_tensors]) > 1:
            # An old opset's `If` refuses some results. If a submodel itself is at fault, it fails again below.
            with suppress(FaltungError):
                opened, threads = self._open(branches, threads), 1
        for part in sorted(parts, key=_weight, reverse=True):
            if part not in opened:
                opened[part], threads = self.open_alone(part, threads), 1
        self._opened = opened
        return opened

    def open_alone(self, part: Submodel, threads: int = 1, optimise: bool = True) -> OpenSubmodel:
        """Open one submodel in a session of its own."""
        if optimise:
            # ONNX Runtime's optimiser fails on some valid models, such as a float64 Relu before a Clip.
            with suppress(FaltungError):
                return self._open([part], threads)[part]
        return self._open([part], threads, optimise=False)[part]

    def _open(self, parts: Sequence[Submodel], threads: int, optimise: bool = True) -> dict[Submodel, OpenSubmodel]:
        try:
            ort.package()
        except ImportError as error:
            node = parts[0].nodes[0]
            message = f"{node.op_type} node {node.name!r} needs ONNX Runtime: pip install onnxruntime"
            raise UnsupportedError(message) from error
        # Operators that a user has registered come only with the user's own options.
        custom = any(node.domain not in _BUILT_IN_DOMAINS for part in parts for node in part.nodes)
        borrowed = custom and self.config.given is not None
        assembly = assemble(parts, embed_all=borrowed)
        try:
            for node in unseeded_nodes(assembly.model.graph):
                node.attribute.append(helper.make_attribute("seed", float(self._seeds.integers(1, 1 << 30))))
            weights = [to_ort_value(value) for value in assembly.beside.values()]
            options = self.config.given if borrowed else self._options(assembly, weights, threads, optimise)
            session = self.config.open(assembly.model.SerializeToString(), options)
        except Exception as error:  # Its errors share no other base.
            kind = UnsupportedError if re.search(_LACKING, str(error)) else ModelError
            raise kind(f"ONNX Runtime refuses its nodes: {error}") from error
        session.weights_beside = weights  # It may go on reading them.
        ports = zip(parts, assembly.ports, strict=True)
        return {part: OpenSubmodel(session, each, os.getpid()) for part, each in ports}

    def _options(self, assembly: Assembly, weights: list[Any], threads: int, optimise: bool) -> Any:
        options = self.config.copy()
        options.intra_op_num_threads = threads
        if not optimise:
            options.graph_optimization_level = ort.package().GraphOptimizationLevel.ORT_DISABLE_ALL
        if weights:
            options.add_external_initializers(list(assembly.beside), weights)
        # Threads that spun on after its run would take the cores from faltung's, and without the second entry its sums
        # of bytes saturate on processors that lack VNNI.
        for key in ("session.force_spinning_stop", "session.x64quantprecision"):
            if self.config.entry(key) is None:
                options.add_session_config_entry(key, "1")
        return options

    @cached_property
    def _seeds(self) -> "np.random.Generator":  # Naming it would import the module.
        """A source of seeds that starts from ONNX Runtime's own noise, and so follows `onnxruntime.set_seed`."""
        node = helper.make_node("RandomUniform", [], ["noise"], shape=[4])
        graph = helper.make_graph([node], "seed", [], [onnx.ValueInfoProto(name="noise")])
        model = helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])
        (noise,) = ort.open_session(model.SerializeToString(), self.config.copy()).run(None, {})
        return np.random.default_rng(noise.view(np.uint32))

    def __getstate__(self) -> dict[str, Any]:
        return {"config": SessionConfig(), "_parts": self._parts, "_opened": {}}


def _weight(part: Submodel) -> tuple[int, int]:
    """A guess at a submodel's share of the work."""
    return sum(value.nbytes for value in part.constants.values()), len(part.nodes)
