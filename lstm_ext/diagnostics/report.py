"""`python -m lstm_ext.run --report`: what each process's recurrent calls ran, and for how long."""

import atexit
import multiprocessing.util
import os
import sys
import time
from contextlib import ExitStack
from functools import cache

from lstm_ext.diagnostics.recorder import HAND_WRITTEN, Recorder, Usage, recording
from lstm_ext.diagnostics.table import Row, Table, milliseconds


class _Report:
    def __init__(self) -> None:
        self.recorder, self.contexts = Recorder(), ExitStack()
        self.contexts.enter_context(recording(self.recorder))
        self.restart()
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self.restart)
        atexit.register(self.print)
        multiprocessing.util.register_after_fork(self, _Report.print_when_the_worker_ends)

    def restart(self) -> None:
        self.recorder.usages.clear()
        self.started, self.printed = time.perf_counter(), False

    def print_when_the_worker_ends(self) -> None:
        """multiprocessing's forked workers do not run `atexit`."""
        multiprocessing.util.Finalize(None, self.print, exitpriority=0)

    def print(self) -> None:
        usages = list(self.recorder.usages.values())
        # Idle workers, such as a DataLoader's, stay silent.
        if not self.printed and (usages or multiprocessing.parent_process() is None):
            self.printed = True
            # One write, so that the reports of several processes do not mix.
            sys.stderr.write(f"\n{table(usages, time.perf_counter() - self.started)}\n")
            sys.stderr.flush()


@cache
def start() -> object:
    """Record from now on, and print to stderr when the process ends."""
    return _Report()


def table(usages: list[Usage], elapsed: float) -> Table:
    title = f"lstm_ext, process {os.getpid()}:"
    if not usages:
        return Table([], [f"{title} it ran none of torch's recurrent layers.", HAND_WRITTEN])
    usages = sorted(usages, key=lambda usage: (not usage.route.fused, -usage.timer.seconds()))
    rows, totals = [], []
    for served, word in (True, "served"), (False, "missed"):
        part = [usage for usage in usages if usage.route.fused == served]
        calls, seconds = sum(u.calls for u in part), sum(u.timer.seconds() for u in part)
        totals.append(f"{calls:,} {word}" + f" in {seconds:,.3f} s" * bool(part))
        for usage in part:
            cells = usage.cells() | {"ms": milliseconds(usage.timer.seconds()), "result": word}
            rows.append(Row(cells, [] if served else usage.notes()))
    summary = f"{title} recurrent calls, {' and '.join(totals)}, of {elapsed:.1f} s in all."
    return Table(rows, [summary])
