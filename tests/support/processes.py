"""Running a piece of Python in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]

PRELUDE = """
import os, sys, threading, time
import numpy as np

def convolve(taps=3, length=4000, array=np.asarray):
    '''A call that is worth several threads, with its result checked.'''
    import faltung
    y = faltung.conv(array(np.ones((1, 16, length), "f4")), array(np.ones((16, 16, taps), "f4")), algorithm="exact")
    assert y.shape == (1, 16, length - taps + 1) and (y == 16 * taps).all()

def in_child(function):
    '''Fork, and wait for `function` to succeed there. A child that hangs is ended by its alarm.'''
    import faulthandler, signal, traceback
    if (child := os.fork()) == 0:
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(60)
        try:
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == 0, f"the child ended with {status}"
"""


def start(script, *, cwd=None, **variables):
    """`script` can use what `PRELUDE` defines. A variable given as None is removed from the environment."""
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("src", "tests"))
    variables = os.environ | {"PYTHONPATH": paths, "FALTUNG_NUM_THREADS": 2} | variables
    environment = {name: str(value) for name, value in variables.items() if value is not None}
    command = [sys.executable, "-X", "faulthandler", "-c", PRELUDE + textwrap.dedent(script)]
    return subprocess.Popen(
        command, cwd=cwd, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def finish(process, timeout=300):
    """What the process printed, if it ends well."""
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, f"exit status {process.returncode}\n{output}\n{errors}"
    assert "Exception ignored" not in errors, errors
    return output.strip()


def run(script, **options):
    return finish(start(script, **options))
