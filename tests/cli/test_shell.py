"""Help, completion, colour and pipes."""

import os
import pty
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from textwrap import shorten

import onnx
import pytest
from typer.main import get_command

from onnxopt.cli import app
from onnxopt.optimizer.schedule import describe
from tests.support import model

pytestmark = pytest.mark.sampled(11)

COMMANDS = get_command(app).commands
OPTIMIZE = ("optimize", "in.onnx", "out.onnx", "--no-verify")
HEAVY = {"numpy", "onnx", "onnxruntime", "rich", "onnxopt.report.pages"}
LIST_IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}
COLOUR = re.compile(r"\x1b\[(\d+;)*[349]\d")


def imported(done):
    names = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in names
    return names


def on_terminal(cli, arguments, streams=("stdout", "stderr"), **env):
    """What the terminal got, and the finished process."""
    ours, theirs = pty.openpty()

    def drain():
        chunks = []
        with suppress(OSError):  # how Linux tells that the other end has closed
            while chunk := os.read(ours, 1 << 16):
                chunks.append(chunk)
        os.close(ours)
        return b"".join(chunks).decode()

    with ThreadPoolExecutor(1) as pool:
        screen = pool.submit(drain)
        try:
            env = {"TERM": "xterm", "COLUMNS": "80", **env}
            done = cli(*arguments, env=env, **dict.fromkeys(streams, theirs))
        finally:
            os.close(theirs)
        return screen.result(), done


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def complete(cli, shell, typed, **env):
    """Ask for completions with the variables that typer's script for the shell would set."""
    asked = {
        "_ONNXOPT_COMPLETE": f"complete_{shell}",
        "COMP_WORDS": f"onnxopt {typed}",
        "COMP_CWORD": str(len(typed.split(" "))),
        "_TYPER_COMPLETE_ARGS": f"onnxopt {typed}",
        "_TYPER_COMPLETE_FISH_ACTION": "get-args",
    }
    return cli(env={**asked, **env})


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_is_light_and_has_examples_that_parse(cli, name):
    done = cli(*name.split(), "--help", env=LIST_IMPORTS)
    assert not HEAVY & imported(done)
    examples = re.search(r"Examples?:\s+(.*?)\n\n", done.stdout, re.S)[1].split("\n    ")
    assert all(line.startswith(f"onnxopt {name}") for line in examples)
    for _, called, *arguments in (shlex.split(line) for line in examples if "--help" not in line):
        COMMANDS[called].make_context(called, arguments)


def test_every_option_of_optimize_has_a_heading_and_fits_a_terminal(cli):
    screen, _ = on_terminal(cli, ["optimize", "--help"])
    lines = screen.splitlines()
    assert max(map(len, lines)) <= 80 and not re.search(r" \r?$", screen, re.MULTILINE)
    assert re.search(r"\nOptions:\s+-h, --help +Show this message and exit.\s+$", screen)
    listed = set(re.findall(r"^  (?:-q, )?(--\S+)", screen, re.MULTILINE))
    headings = re.findall(r"^(\w.*):\s*$", screen, re.MULTILINE)
    assert headings[:4] == ["Faster", "Smaller", "Fit to a target", "The check"]
    assert listed == {option.opts[0] for option in COMMANDS["optimize"].params[2:]}


def test_help_and_usage_errors_are_never_read_as_markup(cli):
    code = (
        "from onnxopt.cli import main, rules\n"
        "rules.__doc__ = 'Take x=[batch, 3] or [/x] :star:'\n"
        "main()"
    )
    done = subprocess.run([sys.executable, "-c", code, "rules", "-h"], capture_output=True)
    assert b"Take x=[batch, 3] or [/x] :star:" in done.stdout
    screen, done = on_terminal(cli, ["[bold]x[/x]"])
    assert done.returncode == 2 and screen.startswith("Usage: onnxopt ")
    assert "Error: No such command '[bold]x[/x]'" in screen


def test_a_crash_gets_a_plain_traceback_without_locals():
    code = (
        "import onnxopt.cli\n"
        "def crash(weights: str = 'pri' + 'vate'): raise KeyError\n"
        "onnxopt.cli.app.command()(crash)\n"
        "onnxopt.cli.main()"
    )
    done = subprocess.run([sys.executable, "-c", code, "crash"], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("Traceback (most recent call last):")
    assert done.stderr.endswith("KeyError\n") and "private" not in done.stderr


def test_a_pipe_gets_each_option_on_one_line(cli):
    lines = re.findall(r"^  (?:-q, )?--.*", cli("optimize", "-h").stdout, re.MULTILINE)
    for line, option in zip(lines, COMMANDS["optimize"].params[2:], strict=True):
        assert option.opts[0] in line and option.help in line


def test_an_unchecked_run_imports_nothing_slow_that_it_does_not_need(cli):
    names = imported(cli(*OPTIMIZE, "--runtime", "portable", env=LIST_IMPORTS))
    assert not names & {"pydantic", "onnxopt.verification.reference"}


@pytest.mark.slow
def test_the_page_code_is_imported_only_for_a_page(cli):
    for flags, expected in (((), False), (("--report", "r.html"), True)):
        names = imported(cli("plan", "in.onnx", *flags, env=LIST_IMPORTS))
        assert ("onnxopt.report.pages" in names) == expected


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_flags_complete_without_onnx(cli, shell):
    done = complete(cli, shell, "optimize --skip fold_shapes --rep", **LIST_IMPORTS)
    assert "--report" in done.stdout and not (HEAVY - {"rich"}) & imported(done)


@pytest.mark.parametrize(
    "typed",
    ["optimize i", "optimize a i", "optimize --feed i", "plan --report i", "run --op-library i"],
)
def test_files_complete(cli, typed):
    assert complete(cli, "zsh", typed).stdout == "_files\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("--skip pool_c", ["pool_constants"]),
        ("--only pool-c", ["pool-constants"]),
        ("--skip inline_ifs,pool_c", ["inline_ifs,pool_constants"]),
        ("--skip pool_constants,pool_c", []),
    ],
)
def test_rule_names_complete(cli, typed, offered):
    assert complete(cli, "bash", f"optimize {typed}").stdout.split() == offered


def test_each_rule_is_offered_on_one_line_with_its_formula_as_text(cli):
    lines = complete(cli, "fish", "optimize --skip ", COLUMNS="80").stdout.splitlines()
    offered, entries = dict(line.split("\t") for line in lines), describe()
    assert offered == {entry.name: shorten(entry.summary, 60) for entry in entries}
    assert "p[q]" in offered["merge_transposes"]


@pytest.mark.slow
def test_a_terminal_gets_colour_unless_it_is_turned_off(cli):
    assert COLOUR.search(on_terminal(cli, OPTIMIZE)[0])
    screen, _ = on_terminal(cli, OPTIMIZE, NO_COLOR="1")
    assert "Not checked" in screen and not COLOUR.search(screen)


@pytest.mark.slow
def test_there_is_no_spinner_if_either_stream_is_a_pipe(cli):
    hide_cursor = "\x1b[?25l"
    assert hide_cursor in on_terminal(cli, OPTIMIZE)[0]
    assert on_terminal(cli, OPTIMIZE, ["stderr"])[0] == ""
    screen, done = on_terminal(cli, OPTIMIZE, ["stdout"])
    assert hide_cursor not in screen and done.stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [OPTIMIZE, ("plan", "in.onnx"), ("inspect", "in.onnx"), ("rules",), ("optimize", "-h")],
)
def test_a_pipe_gets_plain_whole_lines(cli, arguments):
    narrow = cli(*arguments, env={"COLUMNS": "30", "FORCE_COLOR": "1", "TERM": "xterm"}).stdout
    assert "\x1b" not in narrow and " \n" not in narrow
    assert narrow.count("\n") == cli(*arguments, env={"COLUMNS": "500"}).stdout.count("\n") > 5


@pytest.mark.slow
def test_a_long_name_is_whole_and_pads_no_other_row(cli, tmp_path):
    odd = model("(float x, float z) => (float y) { y = Neg(z) }")
    odd.graph.input[0].name = "é" * 20_000
    onnx.save(odd, tmp_path / "odd.onnx")
    done = cli("inspect", "odd.onnx", env={"PYTHONIOENCODING": "ascii"})
    assert r"\xe9" * 20_000 + "  float[]\nz      float[]\n" in done.stdout


@pytest.mark.slow
def test_a_closed_pipe_changes_neither_the_work_nor_the_status(cli, tmp_path, closed_pipe):
    done = cli(*OPTIMIZE, "--json", "r.json", stdout=closed_pipe)
    assert (done.returncode, done.stderr) == (0, "") and (tmp_path / "r.json").exists()
    for arguments in (
        ("rules",),
        ("plan", "in.onnx", "--json", "-"),
        ("--help",),
        ("run", "-h"),
        ("--version",),
    ):
        done = cli(*arguments, stdout=closed_pipe)
        assert (done.returncode, done.stderr) == (0, "")
    assert cli("inspect", "missing.onnx", stderr=closed_pipe).returncode == 2


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [OPTIMIZE, ("--help",), ("--version",)])
def test_stdout_may_be_closed_from_the_start(cli, arguments):
    done = cli(*arguments, preexec_fn=lambda: os.close(1))
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("argument", ["rules", "--help", "--version"])
def test_a_full_disk_behind_stdout_is_an_error(cli, argument):
    with open("/dev/full", "w") as full:
        done = cli(argument, stdout=full)
    assert done.returncode == 1
    assert done.stderr == "error: cannot write to stdout: No space left on device\n"
