"""The trace that `SessionOptions.enable_profiling` asks for, in Chrome's format as ONNX Runtime writes it."""

import json
import os
import threading
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from faltung.graph.report import StepReport

_MOST_EVENTS = 1_000_000


class Profiler:
    """Records an event for each run and for each of its steps."""

    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._events: list[dict[str, Any]] = []

    def record_run(self, start_ns: int, steps: "Sequence[StepReport]") -> None:
        start = (start_ns - self.start_ns) // 1000
        for step in steps:
            duration, name = round((step.seconds or 0) * 1e6), step.names[0] if step.names else step.operation
            provider = "CPUExecutionProvider" if step.algorithm == "onnxruntime" else "faltung"
            details = {
                "op_name": step.operation,
                "provider": provider,
                "algorithm": step.algorithm,
                "nodes": step.names,
            }
            self._record("Node", f"{name}_kernel_time", start, duration, details)
            start += duration
        self._record(
            "Session", "model_run", (start_ns - self.start_ns) // 1000, (time.time_ns() - start_ns) // 1000, {}
        )

    def write(self) -> str:
        """Write the trace, and return the name of its file."""
        Path(self._path).write_text(json.dumps(self._events))
        return self._path

    def _record(self, category: str, name: str, start: int, duration: int, details: dict[str, Any]) -> None:
        if len(self._events) < _MOST_EVENTS:
            place = {"pid": os.getpid(), "tid": threading.get_native_id()}
            times = {"ph": "X", "ts": start, "dur": duration}
            self._events.append({"cat": category, "name": name, **place, **times, "args": details})
