"""The layouts of the records that Python and the runtime's native code share. Each field is a 64-bit word."""

from enum import IntEnum, auto

from faltung.core.symbolic import SymOp

LINE_WORDS = 16
"""The distance between words that different threads write: two cache lines, since they are fetched in pairs."""
LINE_BYTES = 8 * LINE_WORDS
SPINS_BEFORE_SLEEP = 8000
"""About 0.2 ms: long enough for a worker to bridge the Python between two layers."""


class Frame(IntEnum):
    """The arguments of one launch."""

    STAGES = 0
    """Where the stage records start among the program's words."""
    FUNCTIONS = auto()
    """The address of a table of each stage's code. The constants' addresses lie before it, in reverse order."""
    FIRST = auto()
    LAST = auto()
    RESUME = auto()
    SLOTS = auto()
    TEAM = auto()
    OPENMP = auto()
    JOB_STATE = auto()
    SCRATCH = auto()
    SCRATCH_BYTES = auto()
    BASES = auto()


class Base(IntEnum):
    """What a buffer's offset counts from. The packed weights follow these, and then the call's arrays.

    Constant number `n` has the base `-1 - n`.
    """

    JOB_STATE = 0
    WORDS = auto()
    SHARED = auto()


class StageRecord(IntEnum):
    ARGUMENTS = 0
    TASKS = auto()
    MOST_PARTS = auto()
    SLOTS = auto()


class Team(IntEnum):
    """The helper threads, which serve one launch at a time."""

    GATE = 0
    JOB_STATE = auto()
    CLAIMED = auto()
    ATTEND = auto()
    YIELD = auto()
    PATIENCE = auto()
    BUSY_FLAGS = auto()
    """The address of a line for each slot, whose first word is set while its helper may be at work."""
    FORK = auto()
    MICROTASK = auto()
    LOCATION = auto()


class JobState(IntEnum):
    """How far a run has got. It fills the workspace's first line, and a line for each slot's task counter follows."""

    FRAME = 0
    STAGE = auto()
    BEGUN = auto()
    SLOTS = auto()
    PARTS = auto()
    """Into how many parts each task is divided."""
    DEADLINE = auto()
    ARRIVED = auto()
    FAILURE = auto()
    """The lowest number of a failure that a task has reported, or `NO_FAILURE`."""


NO_FAILURE = 2**63 - 1

# A template's first word is set where the sizes fail a guard, or their arithmetic passes the limit. The inputs follow.
FAILED, FIRST_INPUT = 0, 1
LIMIT = 2**62
SCALE = len(SymOp)
"""The operation of a template's tape that adds a multiple of the constants which follow it to a run of words."""
