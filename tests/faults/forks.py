"""Running a command in a forked process, where it can be killed or given few resources."""

import gc
import io
import os
import pickle
import signal
import traceback
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
import torch

from pov_prompts.cli import main

resource = pytest.importorskip("resource")


def forked(work):
    """What `work` returns in a child process; or the signal that ended it, if one did."""
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About threads, which the child leaves alone.
        child = os.fork()
    if not child:
        try:
            gc.freeze()  # A collection would copy every page of the parent.
            torch.set_num_threads(1)
            with os.fdopen(writer, "wb") as pipe:
                try:
                    pickle.dump((work(), None), pipe)
                except BaseException:
                    pickle.dump((None, traceback.format_exc()), pipe)
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        answer = pipe.read()
    if os.WIFSIGNALED(status := os.waitpid(child, 0)[1]):
        return signal.Signals(os.WTERMSIG(status))
    result, crash = pickle.loads(answer)
    assert not crash, crash
    return result


def error_of(*arguments):
    """Run a command, and give its error message; empty if it succeeds."""
    # pytest's own capture is a file, which a limit on file size would stop too.
    unheard = io.StringIO()
    with redirect_stdout(unheard), redirect_stderr(unheard), pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return str(stop.value.code or "")


def cap(memory=2**29, seconds=30):
    """Allow this process so many more bytes of memory, and seconds of CPU time."""
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + memory,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (seconds,) * 2)


def fill_disk(size):
    """Let this process write no file beyond `size` bytes."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
