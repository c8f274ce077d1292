"""A network's plans in the disk cache, so that another process or session neither plans nor compiles nor packs."""

import hashlib
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

from faltung.core.model_cache import ModelFolder, SavedRecord
from faltung.core.plan_cache import MOST_PLANS_OF_A_KIND
from faltung.graph.plan import GraphPlan, SizedPlan

PLAN_SUFFIX = ".plan"


def short_digest(value: object) -> str:
    """Return a word for a file's name, which tells values apart by their `repr`."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


class SavedPlan:
    """A plan whose weights are mapped from the cache. They are checked when it first serves a call."""

    def __init__(self, name: str, record: SavedRecord) -> None:
        self.name, self._record = name, record
        self._plan: GraphPlan = record.value
        self._is_checked = False

    @property
    def bytes(self) -> int:
        return self._plan.bytes

    def sized(self, values: Sequence[int]) -> SizedPlan | None:
        if (sized := self._plan.sized(values)) is None:
            return None
        self._is_checked = self._is_checked or self._record.is_intact()
        return sized if self._is_checked else None


class PlanStore:
    """The saved plans of one network, which `name` tells from all others in the folder."""

    def __init__(self, folder: ModelFolder, name: str) -> None:
        self._folder, self.name = folder, name

    def _suffix(self, kind: Hashable) -> str:
        return f".{short_digest((self.name, kind))}{PLAN_SUFFIX}"

    def load(self, kind: Hashable, known: Collection[object]) -> list[SavedPlan]:
        """Read all plans for this kind of inputs that are not among the `known`, so that later requests need not."""
        loaded = {plan.name for plan in known if isinstance(plan, SavedPlan)}
        names = [name for name in self._folder.names(self._suffix(kind))[:MOST_PLANS_OF_A_KIND] if name not in loaded]
        return [SavedPlan(name, record) for name in names if (record := self._folder.load(name))]

    def save(self, kind: Hashable, values: Sequence[int], plan: GraphPlan) -> SavedPlan | None:
        """Compile a new plan, pack its weights and save it. The result holds nothing else of the model."""
        is_full = not self._folder.takes_more or len(self._folder.names(self._suffix(kind))) >= MOST_PLANS_OF_A_KIND
        if is_full or (sized := plan.sized(values)) is None:
            return None
        name = short_digest(values) + self._suffix(kind)
        record = self._folder.save(name, replace(plan, program=sized.executable.sealed(), constants=()))
        return SavedPlan(name, record) if record else None
