"""The native half of threading: running a program's stages, and sharing each one's tasks among threads.

Every thread that joins a stage takes a seat, which gives it scratch memory and a contiguous share of the tasks.
When its share is done it takes from the others', so a stage ends even if no helper turns up.
"""

from enum import IntEnum

from faltung.core.dtypes import INT64
from faltung.cpu.jit import Kernel, Pointer, Value, routine, where
from faltung.cpu.runtime.memory import STATE_WORDS

# The words of the records that Python and the native code share.
Frame = IntEnum("Frame", "STAGES COUNT SEATS TEAM OPENMP BOARD SCRATCH SCRATCH_BYTES SHARED PACKED ARRAYS", start=0)
Step = IntEnum("Step", "FUNCTION ARGUMENTS FIRST LAST PARALLEL", start=0)
Team = IntEnum("Team", "GATE BOARD CLAIMED WORK YIELD", start=0)
Board = IntEnum("Board", "FRAME STEP SEATS TAKEN", start=0)

# The board has a line for itself, then one for each seat's counter. Two cache lines, since they are fetched in pairs.
LINE_WORDS = 16

# The gate's low bits count the workers inside; above the OPEN bit it counts the stages.
_OPEN = 1 << 20
_SPINS_BEFORE_YIELD = 2000
# About 0.2 ms: long enough to bridge the Python between two layers.
_SPINS_BEFORE_SLEEP = 8000


def _share(step: Pointer, seat: Value, seats: Value) -> Value:
    """The first task of a seat's share."""
    return step[Step.FIRST] + (step[Step.LAST] - step[Step.FIRST]) * seat // seats


@routine
def work(k: Kernel, board: Pointer) -> None:
    frame, step, seats = k.pointer(board[Board.FRAME], INT64), k.pointer(board[Board.STEP], INT64), board[Board.SEATS]
    seat = (board + Board.TAKEN).atomic("add", 1)
    with k.when(seat < seats):
        scratch = frame[Frame.SCRATCH] + seat * frame[Frame.SCRATCH_BYTES]
        k.pointer(scratch, INT64)[0] = k.constant(0, INT64, STATE_WORDS)
        for turn in k.range(seats):
            owner = (seat + turn) % seats
            last = _share(step, owner + 1, seats)
            for again in k.loop():
                task = (board + (owner + 1) * LINE_WORDS).atomic("add", 1)
                again.value = task < last
                with k.when(again.value):
                    k.call_address(step[Step.FUNCTION], step[Step.ARGUMENTS], frame.address(), scratch, task)


@routine
def launch(k: Kernel, frame: Pointer) -> None:
    board, team = k.pointer(frame[Frame.BOARD], INT64), k.pointer(frame[Frame.TEAM], INT64)
    for number in k.range(frame[Frame.COUNT]):
        step = k.pointer(frame[Frame.STAGES], INT64) + number * len(Step)
        seats = where(step[Step.PARALLEL] != 0, frame[Frame.SEATS], 1)
        board[Board.FRAME], board[Board.STEP] = frame.address(), step.address()
        board[Board.SEATS], board[Board.TAKEN] = seats, 0
        for seat in k.range(seats):
            board[(seat + 1) * LINE_WORDS] = _share(step, seat, seats)
        for case in k.cases(seats == 1, frame[Frame.OPENMP] != 0, True):
            if case == 0:
                work(k, board)
            elif case == 1:
                k.call_address(frame[Frame.OPENMP], team[Team.WORK], board.address(), seats, 0)
            else:
                _work_with_team(k, board, team)


def _work_with_team(k: Kernel, board: Pointer, team: Pointer) -> None:
    """The team serves one caller at a time; another works alone."""
    gate, claimed = team + Team.GATE, (team + Team.CLAIMED).compare_and_swap(0, 1)
    with k.when(claimed):
        team[Team.BOARD] = board.address()
        gate.atomic("add", 2 * _OPEN + _OPEN)
    work(k, board)
    with k.when(claimed):
        gate.atomic("and", ~_OPEN)
        spins = k.variable(0)
        for again in k.loop():
            k.pause()
            spins.value += 1
            with k.when((spins.value > _SPINS_BEFORE_YIELD) & (team[Team.YIELD] != 0)):
                k.call_address(team[Team.YIELD])
            again.value = (gate.atomic_load() & (_OPEN - 1)) != 0
        (team + Team.CLAIMED).atomic("xchg", 0)


@routine
def serve(k: Kernel, team: Pointer) -> None:
    """A worker's loop: join each stage that opens, and return once none has for a while."""
    gate, served, idle = team + Team.GATE, k.variable(-1), k.variable(0)
    for again in k.loop():
        state = gate.atomic_load()
        stage = state // (2 * _OPEN)
        with k.when(((state & _OPEN) != 0) & (stage != served.value)), k.when(gate.compare_and_swap(state, state + 1)):
            work(k, k.pointer(team[Team.BOARD], INT64))
            gate.atomic("add", -1)
            served.value, idle.value = stage, k.index(0)
        k.pause()
        idle.value += 1
        again.value = idle.value < _SPINS_BEFORE_SLEEP
