"""The native half of threading: running a program's stages, and sharing each one's tasks among threads.

Each thread has a slot, which gives it scratch memory and a contiguous share of the tasks. It keeps that slot from stage
to stage, and so mostly reads what its own core has written. When its share is done it takes from the others', so a
stage ends even if no helper turns up. No word is written by all threads: each has its own task counter and busy flag.
"""

from faltung.core.dtypes import INT64
from faltung.cpu.jit import Kernel, Pointer, Value, clamp, maximum, minimum, routine, where
from faltung.cpu.runtime.memory import STATE_WORDS
from faltung.cpu.runtime.records import (
    LINE_WORDS,
    NO_FAILURE,
    SPINS_BEFORE_SLEEP,
    Base,
    Frame,
    JobState,
    StageRecord,
    Team,
)

# The record of an OpenMP team, which lasts for one launch, lies in the second half of the job state's line, and its
# busy flags in the second halves of the task counters'.
_OPENMP_TEAM = LINE_WORDS // 2

# The gate counts the stages in multiples of this. The remainder is the slots of the open stage, or 0 between two.
_EPOCH = 1 << 20
_SPINS_BEFORE_YIELD = 2000
_RETURNS_PER_SECOND = 8


def _words(k: Kernel, frame: Pointer) -> Pointer:
    return k.pointer(frame[Frame.BASES + Base.WORDS], INT64)


def _stage_record(k: Kernel, frame: Pointer, number: Value) -> Pointer:
    return _words(k, frame) + frame[Frame.STAGES] + number * len(StageRecord)


def _share(tasks: Value, slot: Value, slots: Value) -> Value:
    """Return the first task of a slot's share."""
    return tasks * slot // slots


def _counter(job_state: Pointer, slot: Value) -> Pointer:
    return job_state + (slot + 1) * LINE_WORDS


def _busy_flag(k: Kernel, team: Pointer, slot: Value) -> Pointer:
    return k.pointer(team[Team.BUSY_FLAGS], INT64) + slot * LINE_WORDS


@routine
def work(k: Kernel, job_state: Pointer, slot: Value) -> None:
    """Do tasks until none is found, or one ends after the deadline.

    The leader, in slot 0, looks at every share. A helper skips twice as many after each that is empty.
    """
    frame, slots, deadline = (
        k.pointer(job_state[JobState.FRAME], INT64),
        job_state[JobState.SLOTS],
        job_state[JobState.DEADLINE],
    )
    stage, function = (
        _stage_record(k, frame, job_state[JobState.STAGE]),
        k.pointer(frame[Frame.FUNCTIONS], INT64)[job_state[JobState.STAGE]],
    )
    arguments = _words(k, frame) + stage[StageRecord.ARGUMENTS]
    tasks = stage[StageRecord.TASKS] * job_state[JobState.PARTS]
    scratch = frame[Frame.SCRATCH] + slot * frame[Frame.SCRATCH_BYTES]
    k.pointer(scratch, INT64)[0] = k.constant(0, INT64, STATE_WORDS)
    in_time, turn, skip = k.variable(True), k.variable(0), k.variable(1)
    with k.default_float_mode():
        for next_share in k.loop():
            owner = (slot + turn.value) % slots
            last = _share(tasks, owner + 1, slots)
            for again in k.loop():
                with k.when(in_time.value & (_counter(job_state, owner).atomic_load() < last)):
                    task = _counter(job_state, owner).atomic("add", 1)
                    with k.when(task < last):
                        k.call_address(function, arguments.address(), frame.address(), scratch, task)
                        in_time.value = again.value = k.clock() < deadline
                        skip.value = k.index(1)
            turn.value += skip.value
            skip.value = where(slot == 0, 1, 2 * skip.value)
            next_share.value = turn.value < slots


@routine
def launch(k: Kernel, frame: Pointer) -> None:
    """Run stages for a fraction of a second. The job state tells how far they got, and a later call resumes there."""
    job_state, team = k.pointer(frame[Frame.JOB_STATE], INT64), k.pointer(frame[Frame.TEAM], INT64)
    job_state[JobState.FRAME], job_state[JobState.DEADLINE] = (
        frame.address(),
        k.clock() + k.clock_rate() // _RETURNS_PER_SECOND,
    )
    with k.when(frame[Frame.RESUME] == 0):
        job_state[JobState.STAGE], job_state[JobState.BEGUN] = frame[Frame.FIRST], 0
        job_state[JobState.FAILURE] = NO_FAILURE
    for case in k.cases(frame[Frame.OPENMP] != 0, True):
        if case == 0:
            # One parallel region for all stages, since OpenMP's threads may fall asleep between two.
            openmp_team, job_state[JobState.ARRIVED] = job_state + _OPENMP_TEAM, 0
            openmp_team[Team.GATE], openmp_team[Team.CLAIMED], openmp_team[Team.PATIENCE], openmp_team[Team.YIELD] = (
                0,
                1,
                0,
                team[Team.YIELD],
            )
            openmp_team[Team.BUSY_FLAGS] = (_counter(job_state, k.index(0)) + _OPENMP_TEAM).address()
            for slot in k.range(frame[Frame.SLOTS]):
                _busy_flag(k, openmp_team, slot)[0] = 0
            k.call_address(frame[Frame.OPENMP], team[Team.ATTEND], job_state.address(), frame[Frame.SLOTS], 0)
        else:
            # The team serves one caller at a time; another works alone.
            claimed = k.variable(False)
            with k.when(frame[Frame.SLOTS] > 1):
                claimed.value = (team + Team.CLAIMED).compare_and_swap(0, 1)
            _lead(k, job_state, team, where(claimed.value, 1, 0))


@routine
def fork(k: Kernel, _attend: Value, job_state: Pointer) -> None:
    """Stands in for `GOMP_parallel` where the runtime has only `__kmpc_fork_call`, as Intel's has on Windows."""
    team = k.pointer(k.pointer(job_state[JobState.FRAME], INT64)[Frame.TEAM], INT64)
    k.call_address(team[Team.FORK], team[Team.LOCATION], 1, team[Team.MICROTASK], job_state.address())


@routine
def microtask(k: Kernel, _thread: Value, _number: Value, job_state: Pointer) -> None:
    attend(k, job_state)


@routine
def attend(k: Kernel, job_state: Pointer) -> None:
    """What each of OpenMP's threads does. The first to arrive leads."""
    slot = (job_state + JobState.ARRIVED).atomic("add", 1)
    for case in k.cases(slot == 0, True):
        if case == 0:
            _lead(k, job_state, job_state + _OPENMP_TEAM, k.index(1))
        else:
            serve(k, job_state + _OPENMP_TEAM, slot)


@routine
def _lead(k: Kernel, job_state: Pointer, team: Pointer, claimed: Value) -> None:
    frame = k.pointer(job_state[JobState.FRAME], INT64)
    for again in k.loop():
        with k.when(job_state[JobState.STAGE] < frame[Frame.LAST]):
            done = _run_stage(k, frame, job_state, team, claimed != 0)
            present, failed = job_state[JobState.STAGE], job_state[JobState.FAILURE] != NO_FAILURE
            job_state[JobState.STAGE] = where(done, where(failed, frame[Frame.LAST], present + 1), present)
            job_state[JobState.BEGUN] = where(done, 0, 1)
            again.value = k.clock() < job_state[JobState.DEADLINE]
    with k.when(claimed != 0):
        (team + Team.CLAIMED).atomic("xchg", 0)


def _run_stage(k: Kernel, frame: Pointer, job_state: Pointer, team: Pointer, claimed: Value) -> Value:
    """Work on the present stage, and return whether all its tasks are done."""
    stage = _stage_record(k, frame, job_state[JobState.STAGE])
    slots = minimum(stage[StageRecord.SLOTS], frame[Frame.SLOTS])
    parts = clamp(slots // maximum(stage[StageRecord.TASKS], 1), 1, maximum(stage[StageRecord.MOST_PARTS], 1))
    tasks = stage[StageRecord.TASKS] * parts
    slots = clamp(tasks, 1, slots)
    job_state[JobState.SLOTS], job_state[JobState.PARTS] = slots, parts
    for slot in k.range(where(job_state[JobState.BEGUN] == 0, slots, 0)):
        _counter(job_state, slot)[0] = _share(tasks, slot, slots)
    for case in k.cases((slots > 1) & claimed, True):
        if case == 0:
            _work_with_team(k, job_state, team, slots)
        else:
            work(k, job_state, k.index(0))
    done = k.variable(True)
    for slot in k.range(slots):
        done.value &= _counter(job_state, slot)[0] >= _share(tasks, slot + 1, slots)
    return done.value


def _work_with_team(k: Kernel, job_state: Pointer, team: Pointer, slots: Value) -> None:
    """Open the gate, work, close it, and wait for the helpers that came in."""
    gate, spins = team + Team.GATE, k.variable(0)
    team[Team.JOB_STATE] = job_state.address()
    gate.atomic("add", _EPOCH + slots)
    work(k, job_state, k.index(0))
    gate.atomic("add", -slots)
    for slot in k.range(1, slots):
        for again in k.loop():
            again.value = _busy_flag(k, team, slot).atomic_load() != 0
            with k.when(again.value):
                spins.value += 1
                _wait(k, team, spins.value)


def _wait(k: Kernel, team: Pointer, spins: Value) -> None:
    """Spin once. After a while, offer the core to other threads, one of which may be what is waited for."""
    k.pause()
    with k.when((spins > _SPINS_BEFORE_YIELD) & (team[Team.YIELD] != 0)):
        k.call_address(team[Team.YIELD])


@routine
def serve(k: Kernel, team: Pointer, slot: Value) -> None:
    """A helper's loop: join each stage that has its slot, and return once no call has been under way for a while."""
    gate, served, idle = team + Team.GATE, k.variable(-1), k.variable(0)
    for again in k.loop():
        state = gate.atomic_load()
        with k.when((slot < (state & (_EPOCH - 1))) & (state != served.value)):
            # The leader closes the gate before it reads the flags, so one of the two sees what the other has written.
            _busy_flag(k, team, slot).atomic("xchg", 1)
            with k.when(gate.atomic_load() == state):
                work(k, k.pointer(team[Team.JOB_STATE], INT64), slot)
            _busy_flag(k, team, slot).atomic("xchg", 0)
            served.value, idle.value = state, k.index(0)
        idle.value += 1
        _wait(k, team, idle.value - SPINS_BEFORE_SLEEP)
        again.value = (idle.value < team[Team.PATIENCE]) | ((team + Team.CLAIMED).atomic_load() != 0)
