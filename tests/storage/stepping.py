"""Runs in other processes that stop just before a chosen change to the file system."""

import errno
import fcntl
import multiprocessing
import os
import sys

import onnxopt

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["onnxopt.optimizer.pipeline"])
_CHANGES = {"os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir", "os.truncate"}


class Run:
    """`state` is "stopped", "waiting" for a lock, "done", or the name of the error that ended it."""

    def __init__(self, source, output, stop_at=None, locks=True):
        self._pipe, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(
            target=_run, args=(theirs, source, output, stop_at, locks), daemon=True
        )
        self._process.start()
        theirs.close()
        self.state = self._pipe.recv()

    def finish(self):
        while self.state in ("stopped", "waiting"):
            if self.state == "stopped":
                self._pipe.send("go on")
            self.state = self._pipe.recv()
        self._process.join()
        return self.state

    def kill(self):
        self._process.kill()
        self._process.join()


def _run(pipe, source, output, stop_at, locks):
    changes, real_flock, optimize = [], fcntl.flock, onnxopt.optimize

    def count(event, arguments):
        if event in _CHANGES or (event == "open" and arguments[2] & os.O_CREAT):
            changes.append(event)
            if len(changes) == stop_at:
                pipe.send("stopped")
                pipe.recv()

    def flock(file, operation):
        if not locks:
            raise OSError(errno.ENOLCK, "No locks available")
        if operation == fcntl.LOCK_EX:
            try:
                return real_flock(file, operation | fcntl.LOCK_NB)
            except BlockingIOError:
                pipe.send("waiting")
        return real_flock(file, operation)

    fcntl.flock, sys.dont_write_bytecode = flock, True
    sys.addaudithook(count)
    try:
        optimize(source, output, verify=False)
        pipe.send("done")
    except onnxopt.OnnxoptError as error:
        pipe.send(type(error).__name__)
