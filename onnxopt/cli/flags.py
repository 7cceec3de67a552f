"""Define the arguments and options that several commands take."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxopt.common.errors import InputError
from onnxopt.common.options import RUNTIMES

Repeated = list[str] | None

STDOUT, CHECK = Path("-"), "The check"


def destination(text: str) -> Path:
    """Parse the name of a file to write. `Path` alone would drop a final slash."""
    if text.endswith(("/", os.sep)):
        raise InputError(f"{text}: a folder; give a file name")
    return STDOUT if text == "/dev/stdout" else Path(text)


# The commands check their files themselves, so that the errors are those of the Python API.
model_argument = partial(Argument, readable=False)
checking = partial(Option, rich_help_panel=CHECK)
_report = partial(Option, parser=destination, metavar="FILE", rich_help_panel="Reports")
op_library_option = partial(Option, metavar="FILE", help="A library of custom ops for onnxruntime.")
trust_option = partial(Option, "--trust-dim-names", help="Take input dims of one name to be equal.")
runtime_option = partial(
    Option,
    metavar="NAME",
    help="Who runs it: onnxruntime, openvino or portable.",
    autocompletion=lambda: list(RUNTIMES),
)

ModelPath = Annotated[Path, model_argument(metavar="MODEL")]
JsonPath = Annotated[Path | None, _report("--json", help="Write the report as JSON; - is stdout.")]
PagePath = Annotated[Path | None, _report("--report", help="Write it as an HTML page.")]
Quiet = Annotated[
    bool, Option("--quiet", "-q", help="Print nothing on success.", rich_help_panel="Reports")
]
InputShape = Annotated[Repeated, Option(metavar="NAME:SIZES", help="Size an input: x:1,3,224,224.")]

Feed = Annotated[
    Repeated,
    checking(metavar="FILE", help="Check on in.npz, NAME=file.npy or a test_data_set folder."),
]
CheckShape = Annotated[Repeated, checking(metavar="NAME:SIZES", help="Check at a size: x:1,512.")]
Rtol = Annotated[float | None, checking(metavar="X", help="The check's relative tolerance.")]
Atol = Annotated[float | None, checking(metavar="X", help="The check's absolute tolerance.")]
Timeout = Annotated[float | None, checking(metavar="SECONDS", help="Limit each load and run.")]
CheckLibrary = Annotated[Repeated, op_library_option(rich_help_panel=CHECK)]
