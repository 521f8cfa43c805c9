import json
import subprocess
import sys
import textwrap

import pytest
import torch

from inductor_safe.cli import main
from tests.verification.planted import faulty, named, next_float

PROGRAM = """
import sys, torch
if __name__ == "__main__":
    wave = torch.compile(lambda x: x.sin() * 2)
    wave(torch.ones(3))
    print("arguments", sys.argv[1:])
"""


@pytest.fixture
def script(tmp_path):
    def write(text, name="program.py"):
        (tmp_path / name).write_text(textwrap.dedent(text))
        return str(tmp_path / name)

    return write


@pytest.fixture(scope="module")
def wrong_sine():
    torch._dynamo.register_backend(faulty(next_float, named("sin")), name="wrong_sine")
    return "wrong_sine"


def test_a_program_runs_as_main_with_its_own_arguments(script, capsys):
    original = torch.compile
    assert main(["check", script(PROGRAM), "--json", "-m", "x"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "arguments ['--json', '-m', 'x']",
        "",
        "Backend inductor_safe agrees with eager, bit for bit (1 graph).",
        "  Only the graphs of this process were judged. To compare the Python around them too, "
        "--whole-run runs the program again.",
    ]
    assert torch.compile is original


def test_a_difference_exits_1_and_is_written_where_the_user_asked(
    script, wrong_sine, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    program = script(PROGRAM + "    import os; os.chdir('..'); sys.exit(3)")
    assert main(["check", "--backend", wrong_sine, "--json", "out.json", program]) == 1
    assert f"{program}:4: wave = " in capsys.readouterr().out
    assert json.loads((tmp_path / "out.json").read_text())["status"] == "differs"


def test_a_backend_that_the_program_names_is_kept_and_checked(script, wrong_sine):
    assert main(["check", script(PROGRAM.replace("* 2", f"* 2, backend={wrong_sine!r}"))]) == 1


def test_a_program_that_ends_in_a_thread_is_waited_for(script, wrong_sine):
    program = """
        import threading, torch
        threading.Timer(0.2, torch.compile(lambda x: x.sin()), [torch.ones(3)]).start()
    """
    assert main(["check", "--backend", wrong_sine, script(program)]) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("print('hello')", "Nothing was compiled"),
        (PROGRAM + "    raise KeyError('lost')", "The program failed: KeyError: 'lost'"),
        (PROGRAM + "    sys.exit(1)", "exited with 1"),
        ("def (", "SyntaxError"),
    ],
)
def test_a_program_that_shows_nothing_exits_2(script, capsys, text, message):
    assert main(["check", "--backend", "eager", script(text)]) == 2
    assert message in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "required"),
        (["check"], "name a script"),
        (["check", "-m"], "name a script"),
        (["check", "missing.py"], "there is no script missing.py"),
        (["check", "--json", "no/such/folder.json", __file__], "its folder does not exist"),
        (["check", "--json", __file__, __file__], "would overwrite a program"),
    ],
)
def test_a_wrong_call_exits_2(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert message in capsys.readouterr().err


def test_an_unknown_backend_stops_before_the_program_starts(script, capsys):
    assert main(["check", "--backend", "inducter", script("print('started')")]) == 2
    printed = capsys.readouterr()
    assert (printed.out, "no backend named 'inducter'" in printed.err) == ("", True)


def test_pytest_runs_as_a_module(script, tmp_path):
    script(
        """
        import torch
        def test_it():
            torch.compile(lambda x: x.sin())(torch.ones(3))
        """,
        "test_it.py",
    )
    command = [sys.executable, "-m", "inductor_safe", "check", "--backend", "aot_eager"]
    done = subprocess.run(
        [*command, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 passed" in done.stdout
    assert "Backend aot_eager agrees with eager, bit for bit (1 graph).\n" in done.stdout


TRAINING = """
import torch

model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
forward, optimizer = torch.compile(model), torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    forward(torch.randn(8, 4)).square().sum().backward()
    optimizer.step()
"""
# Dynamo misses the hook under torch's own backends, although each graph agrees with itself.
LATE_HOOK = TRAINING + "    model[0].register_forward_hook(lambda module, args, y: y + step)\n"


def test_diff_passes_a_training_run_that_stays_the_same(script, capsys):
    assert main(["diff", script(LATE_HOOK)]) == 0
    assert "in 3 calls and 3 backward passes" in capsys.readouterr().out


def test_diff_names_the_first_call_that_parts(script, tmp_path, capsys):
    program, report = script(LATE_HOOK), tmp_path / "diff.json"
    assert main(["diff", "--backend", "eager", "--json", str(report), program]) == 1
    assert f"at call 2, of Sequential, at {program}:7" in capsys.readouterr().out
    facts = json.loads(report.read_text())
    assert (facts["version"], facts["status"], facts["parting"]["line"]) == (1, "differs", 7)
    assert "self.1.running_mean" in [found["where"] for found in facts["parting"]["differences"]]


def test_check_fails_a_program_whose_graphs_agree_and_whose_functions_do_not(script, capsys):
    assert main(["check", "--backend", "eager", "--graphs-only", script(LATE_HOOK)]) == 0
    assert main(["check", "--backend", "eager", "--whole-run", script(LATE_HOOK)]) == 1
    assert "No graph differs on its own" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("raise KeyError('lost')", "The program failed: KeyError"),
        ("import os, torch; torch.compile(torch.sin)(torch.ones(2) * os.getpid())", "not repeat"),
    ],
)
def test_diff_says_when_it_cannot_tell(script, capsys, text, message):
    assert main(["diff", "--backend", "eager", script(text)]) == 2
    assert message in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.stdout.close()", 0),
        ("import io; sys.stdout = io.TextIOWrapper(sys.stdout.buffer)", 0),
        ("import io; sys.stdout = io.TextIOWrapper(sys.stdout.detach())", 0),
        ("sys.stdout = open(1, 'w')", 0),
        ("import os; os._exit(3)", 2),
        ("raise GeneratorExit", 2),
    ],
)
def test_the_status_is_the_verdict_however_the_program_ends(script, capfd, ending, status):
    words = ["check", "--backend", "eager", "--graphs-only", script(f"{PROGRAM}    {ending}")]
    assert main(words) == status
    assert "Backend eager" in capfd.readouterr().out


def test_check_runs_the_program_once(script, tmp_path):
    log = tmp_path / "runs"
    program = script(f"{PROGRAM}    print('ran', file=open({str(log)!r}, 'a'), flush=True)")
    assert main(["check", "--backend", "eager", program]) == 0
    assert log.read_text() == "ran\n"
