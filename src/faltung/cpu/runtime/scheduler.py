"""The native half of threading: running a program's stages, and sharing each one's tasks among threads.

Every thread that joins a stage takes a seat, which gives it scratch memory and a contiguous share of the tasks.
When its share is done it takes from the others', so a stage ends even if no helper turns up.
"""

from enum import IntEnum

from faltung.core.dtypes import INT64
from faltung.cpu.jit import Kernel, Pointer, Value, minimum, routine, where
from faltung.cpu.runtime.memory import STATE_WORDS

# The words of the records that Python and the native code share.
Frame = IntEnum(
    "Frame", "STEPS FUNCTIONS FIRST LAST RESUME SEATS TEAM OPENMP BOARD SCRATCH SCRATCH_BYTES BASES", start=0
)
# What offsets count from. The packed weights follow these, and then the call's arrays.
Base = IntEnum("Base", "ZERO WORDS SHARED", start=0)
Step = IntEnum("Step", "ARGUMENTS TASKS SEATS", start=0)
Team = IntEnum("Team", "GATE BOARD CLAIMED ATTEND YIELD PATIENCE FORK MICROTASK PLACE", start=0)
Board = IntEnum("Board", "FRAME NUMBER BEGUN SEATS DEADLINE TAKEN ARRIVED", start=0)

# The board has a line for itself, then one for each seat's counter. Two cache lines, since they are fetched in pairs.
LINE_WORDS = 16
# The record of an OpenMP team, which lasts for one launch, lies in the second half of the board.
_CREW = LINE_WORDS // 2

# The gate's low bits count the workers inside; above the OPEN bit it counts the stages.
_OPEN = 1 << 20
_SPINS_BEFORE_YIELD = 2000
# About 0.2 ms: long enough to bridge the Python between two layers.
SPINS_BEFORE_SLEEP = 8000
_RETURNS_PER_SECOND = 8


def _words(k: Kernel, frame: Pointer) -> Pointer:
    return k.pointer(frame[Frame.BASES + Base.WORDS], INT64)


def _step(k: Kernel, frame: Pointer, number: Value) -> Pointer:
    return _words(k, frame) + frame[Frame.STEPS] + number * len(Step)


def _share(step: Pointer, seat: Value, seats: Value) -> Value:
    """The first task of a seat's share."""
    return step[Step.TASKS] * seat // seats


def _counter(board: Pointer, seat: Value) -> Pointer:
    return board + (seat + 1) * LINE_WORDS


@routine
def work(k: Kernel, board: Pointer) -> None:
    """Do tasks until none is left, or one ends after the deadline."""
    frame, seats, deadline = k.pointer(board[Board.FRAME], INT64), board[Board.SEATS], board[Board.DEADLINE]
    step, function = _step(k, frame, board[Board.NUMBER]), k.pointer(frame[Frame.FUNCTIONS], INT64)[board[Board.NUMBER]]
    arguments, seat = _words(k, frame) + step[Step.ARGUMENTS], (board + Board.TAKEN).atomic("add", 1)
    with k.when(seat < seats):
        scratch, in_time = frame[Frame.SCRATCH] + seat * frame[Frame.SCRATCH_BYTES], k.variable(True)
        k.pointer(scratch, INT64)[0] = k.constant(0, INT64, STATE_WORDS)
        for turn in k.range(seats):
            owner = (seat + turn) % seats
            last = _share(step, owner + 1, seats)
            for again in k.loop():
                with k.when(in_time.value & (_counter(board, owner).atomic_load() < last)):
                    task = _counter(board, owner).atomic("add", 1)
                    with k.when(task < last):
                        k.call_address(function, arguments.address(), frame.address(), scratch, task)
                        in_time.value = again.value = k.clock() < deadline


@routine
def launch(k: Kernel, frame: Pointer) -> None:
    """Run stages for a fraction of a second. The board tells how far they got, and a later call resumes there."""
    board, team = k.pointer(frame[Frame.BOARD], INT64), k.pointer(frame[Frame.TEAM], INT64)
    board[Board.FRAME], board[Board.DEADLINE] = frame.address(), k.clock() + k.clock_rate() // _RETURNS_PER_SECOND
    with k.when(frame[Frame.RESUME] == 0):
        board[Board.NUMBER], board[Board.BEGUN] = frame[Frame.FIRST], 0
    for case in k.cases(frame[Frame.OPENMP] != 0, True):
        if case == 0:
            # One parallel region for all stages, since OpenMP's threads may fall asleep between two.
            crew, board[Board.ARRIVED] = board + _CREW, 0
            crew[Team.GATE], crew[Team.CLAIMED], crew[Team.PATIENCE], crew[Team.YIELD] = 0, 1, 0, team[Team.YIELD]
            k.call_address(frame[Frame.OPENMP], team[Team.ATTEND], board.address(), frame[Frame.SEATS], 0)
        else:
            # The team serves one caller at a time; another works alone.
            claimed = k.variable(False)
            with k.when(frame[Frame.SEATS] > 1):
                claimed.value = (team + Team.CLAIMED).compare_and_swap(0, 1)
            _lead(k, board, team, where(claimed.value, 1, 0))


@routine
def fork(k: Kernel, _attend: Value, board: Pointer) -> None:
    """Stands in for `GOMP_parallel` where the runtime has only `__kmpc_fork_call`, as Intel's has on Windows."""
    team = k.pointer(k.pointer(board[Board.FRAME], INT64)[Frame.TEAM], INT64)
    k.call_address(team[Team.FORK], team[Team.PLACE], 1, team[Team.MICROTASK], board.address())


@routine
def microtask(k: Kernel, _thread: Value, _number: Value, board: Pointer) -> None:
    attend(k, board)


@routine
def attend(k: Kernel, board: Pointer) -> None:
    """What each of OpenMP's threads does. The first to arrive leads."""
    for case in k.cases((board + Board.ARRIVED).atomic("add", 1) == 0, True):
        if case == 0:
            _lead(k, board, board + _CREW, k.index(1))
        else:
            serve(k, board + _CREW)


@routine
def _lead(k: Kernel, board: Pointer, team: Pointer, claimed: Value) -> None:
    frame = k.pointer(board[Board.FRAME], INT64)
    for again in k.loop():
        with k.when(board[Board.NUMBER] < frame[Frame.LAST]):
            done = _run_stage(k, frame, board, team, claimed != 0)
            board[Board.NUMBER] += where(done, 1, 0)
            board[Board.BEGUN] = where(done, 0, 1)
            again.value = k.clock() < board[Board.DEADLINE]
    with k.when(claimed != 0):
        (team + Team.CLAIMED).atomic("xchg", 0)


def _run_stage(k: Kernel, frame: Pointer, board: Pointer, team: Pointer, claimed: Value) -> Value:
    """Return whether all its tasks are done."""
    step = _step(k, frame, board[Board.NUMBER])
    seats = minimum(step[Step.SEATS], frame[Frame.SEATS])
    board[Board.SEATS], board[Board.TAKEN] = seats, 0
    for seat in k.range(where(board[Board.BEGUN] == 0, seats, 0)):
        _counter(board, seat)[0] = _share(step, seat, seats)
    for case in k.cases((seats > 1) & claimed, True):
        if case == 0:
            _work_with_team(k, board, team)
        else:
            work(k, board)
    done = k.variable(True)
    for seat in k.range(seats):
        done.value &= _counter(board, seat)[0] >= _share(step, seat + 1, seats)
    return done.value


def _work_with_team(k: Kernel, board: Pointer, team: Pointer) -> None:
    gate, spins = team + Team.GATE, k.variable(0)
    team[Team.BOARD] = board.address()
    gate.atomic("add", 2 * _OPEN + _OPEN)
    work(k, board)
    gate.atomic("and", ~_OPEN)
    for again in k.loop():
        spins.value += 1
        _wait(k, team, spins.value)
        again.value = (gate.atomic_load() & (_OPEN - 1)) != 0


def _wait(k: Kernel, team: Pointer, spins: Value) -> None:
    """After a while the core is offered to other threads, one of which may be what is waited for."""
    k.pause()
    with k.when((spins > _SPINS_BEFORE_YIELD) & (team[Team.YIELD] != 0)):
        k.call_address(team[Team.YIELD])


@routine
def serve(k: Kernel, team: Pointer) -> None:
    """A worker's loop: join each stage that opens, and return once no call has been under way for a while."""
    gate, served, idle = team + Team.GATE, k.variable(-1), k.variable(0)
    for again in k.loop():
        state = gate.atomic_load()
        stage = state // (2 * _OPEN)
        with k.when(((state & _OPEN) != 0) & (stage != served.value)), k.when(gate.compare_and_swap(state, state + 1)):
            work(k, k.pointer(team[Team.BOARD], INT64))
            gate.atomic("add", -1)
            served.value, idle.value = stage, k.index(0)
        idle.value += 1
        _wait(k, team, idle.value - SPINS_BEFORE_SLEEP)
        again.value = (idle.value < team[Team.PATIENCE]) | ((team + Team.CLAIMED).atomic_load() != 0)
