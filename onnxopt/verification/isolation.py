"""Call functions in another process, so that a crash or a hang in onnxruntime is only an error."""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from onnxopt.common.errors import OnnxoptError, RunError
from onnxopt.common.text import one_line

T = TypeVar("T")

# Starting a process takes longer than checking a small model, so one is kept for the next check.
_idle: list["Worker"] = []


class CrashError(RunError):
    """The process has ended, and has lost what it had loaded."""

    def __init__(self, message: str, hung: bool = False, killed: bool = False) -> None:
        super().__init__(message)
        self.hung, self.killed = hung, killed  # the latter from outside, as for lack of memory


class Worker:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self._process: subprocess.Popen[bytes] | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115

    def start(self) -> "subprocess.Popen[bytes]":
        if self._process is None or self._process.poll() is not None:
            self.stop()
            code = f"from {__name__} import serve; serve({os.getpid()})"
            entries = []
            for entry in sys.path:
                with suppress(OSError):  # the working directory may be gone
                    entries.append(os.path.abspath(entry))
            self._log.truncate(0)
            self._log.seek(0)
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", code],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(entries)},
                    start_new_session=True,  # Ctrl-C is for us, and we end it
                )
            except OSError as error:
                raise RunError(f"cannot start {sys.executable!r}: {error.strerror}") from None
        return self._process

    def call(self, seconds: float, function: Callable[..., T], *arguments: Any) -> T:
        """Call an importable function in the worker. Raise its OnnxoptError, or CrashError."""
        process, late = self.start(), threading.Event()
        assert process.stdin and process.stdout

        def end() -> None:
            late.set()
            process.kill()

        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), end)
        timer.start()
        try:
            pickle.dump((function, arguments), process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            failed, result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._crash(process.wait(), seconds if late.is_set() else None) from None
        finally:
            timer.cancel()
        if failed:
            raise result
        return result  # type: ignore[no-any-return]

    def _crash(self, status: int, waited: float | None) -> CrashError:
        if waited is not None:
            return CrashError(f"onnxruntime gave no answer in {waited:g} s", hung=True)
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 300))
        words = " ".join(self._log.read().decode(errors="replace").split())
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        return CrashError(f"onnxruntime crashed ({how}) {words}".strip(), killed=status == -9)

    def stop(self) -> None:
        if self._process is not None and self.owner == os.getpid():
            self._process.kill()
            with suppress(OSError), self._process:  # closes its pipes and waits
                pass
        self._process = None


@contextmanager
def worker(keep: bool) -> Iterator[Worker]:
    """Yield a worker that is already starting. With `keep`, it serves the next check too."""
    try:
        found = _idle.pop()
    except IndexError:
        found = Worker()
    found = found if found.owner == os.getpid() else Worker()
    with suppress(RunError):  # the first call reports it
        found.start()
    try:
        yield found
    except BaseException:
        found.stop()  # it may be in the middle of a call
        raise
    if keep and not _idle:
        _idle.append(found)
    else:
        found.stop()


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _idle.pop().stop()


def serve(parent: int) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library that prints must not garble the answers
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    from onnxopt.runtime.session import silence

    silence()
    while True:
        try:
            function, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            answer = False, function(*arguments)
        except Exception as error:  # what no model should cause is still only this check's failure
            answer = True, error if isinstance(error, OnnxoptError) else RunError(one_line(error))
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
        del answer, arguments


def _end_with(parent: int) -> None:
    """Exit when the parent is gone, which a model that hangs would otherwise outlive."""
    while sys.platform == "win32" or os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
