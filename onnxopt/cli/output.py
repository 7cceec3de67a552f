"""Send a command's results, or its failure, to the terminal and to report files."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from typer import Context, Exit

from onnxopt.cli.console import print_problem, write
from onnxopt.cli.failure import describe_error, unchecked_json_path
from onnxopt.cli.flags import STDOUT, destination
from onnxopt.common.errors import InputError, OnnxoptError
from onnxopt.report import Data


class Output:
    """An output follows one command line, from before it is parsed. It is the context's `obj`."""

    def __init__(self, words: Sequence[str]) -> None:
        self.options: Data = {}  # the command's arguments, as keywords of the Python API
        self.is_quiet = False
        self._words = list(words)  # which may name the JSON's path until that has been checked
        self._json_path: Path | None = None
        self._page_path: Path | None = None
        self._data: Data = {}

    @property
    def wants_json(self) -> bool:
        return self._json_path is not None

    def prepare(self, arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        """Take the parsed arguments. Raise unless each report can be written without harm."""
        from onnxopt.report.destinations import check_writable, protected_files
        from onnxopt.report.provenance import explicit_arguments

        self.options = explicit_arguments({n: x for n, x in arguments.items() if x != ()}, defaults)
        self.is_quiet = arguments.get("quiet", False)
        json_path, page_path = arguments.get("json_path"), arguments.get("report")
        protected = protected_files(self.options) if json_path or page_path else []
        self._words = []
        if json_path and json_path != STDOUT:
            protected.append(check_writable(json_path, "the JSON report", protected))
        self._json_path = json_path
        if page_path == STDOUT == json_path:
            raise InputError("--json and --report cannot both go to stdout; give one a file name")
        if page_path and page_path != STDOUT:
            check_writable(page_path, "the HTML report", protected)
        self._page_path = page_path

    def publish(
        self,
        data: Data,
        show: Callable[[Data], None],
        render: Callable[[Data], str] | None = None,
        failed: bool = False,
    ) -> None:
        """Write the reports, and `show` the data unless a report takes its place on stdout.

        `render` makes the page. If the command has `failed`, this exits with 1.
        """
        paths = self._page_path, self._json_path
        self._data = self._with_provenance(data) if self.wants_json else data
        try:  # files first, since a pager may hold up stdout for as long as it likes
            page = render(data) if render and self._page_path else ""
            if self._page_path and self._page_path != STDOUT:
                _write(self._page_path, page)
            self._write_json(self._data)
            if self._page_path == STDOUT:
                _write(STDOUT, page)
        finally:  # the work is done, so it is told even if a report could not be stored
            if STDOUT not in paths and (failed or not self.is_quiet):
                show(data)
        if failed:
            raise Exit(1)

    def warn(self, message: str) -> None:
        if not self.is_quiet:
            print_problem("warning", message)

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """Write the JSON report with an `error` if the block raises."""
        try:
            yield
        except Exit:
            raise
        except BaseException as error:
            with suppress(OnnxoptError):  # the first failure is the one to tell
                if name := unchecked_json_path(self._words):
                    self._json_path = destination(name)
                if self.wants_json:
                    data = self._with_provenance(self._data, isinstance(error, Exception))
                    self._write_json({**data, "error": describe_error(error)})
            raise

    def _with_provenance(self, data: Data, digests: bool = True) -> Data:
        from onnxopt.report.provenance import describe_files, files_read, provenance

        if "files" in data:
            return data
        read = []
        with suppress(InputError):  # a folder that cannot be listed
            read = describe_files(files_read(self.options), digests)
        written = describe_files([Path(data["out"])] if data.get("out") else [], digests)
        return data | provenance(self.options, read, written)

    def _write_json(self, data: Data) -> None:
        if (path := self._json_path) is not None:
            if path == STDOUT:  # what has gone there cannot be replaced
                self._json_path = None
            _write(path, json.dumps(data, indent=2) + "\n")


def output_of(ctx: Context) -> Output:
    output: Output = ctx.obj
    return output


def _write(path: Path, text: str) -> None:
    from onnxopt.report.destinations import write_report

    if path == STDOUT:
        write(text, sys.stdout)
    else:
        write_report(path, text)
