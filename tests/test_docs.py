"""The manual's examples run and print what it shows, and its links lead somewhere."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Their blocks are excerpts, or need a library's models. `test_packages.py` runs that of deployment.
NOT_RUN = {"adding-a-form.md", "callers.md", "promise.md", "performance.md"}
NOT_RUN |= {"adding-a-microkernel.md"}  # `test_microkernels.py` builds it
NUMBER = re.compile(r"(?<![:\d])\d+(\.\d+)?(e-?\d+)?")  # but not that of a line


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def as_a_user(command, folder):
    variables = {k: v for k, v in os.environ.items() if not k.startswith("INDUCTOR_SAFE")}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        command, shell=True, cwd=folder, env=variables, capture_output=True, text=True
    )


def of_every_page(language):
    return [
        pytest.param(page, block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(blocks(page, language))
        if page.name not in NOT_RUN and not re.match(r"# \w+\.py\n", block)
    ]


@pytest.mark.parametrize(("page", "code"), of_every_page("python"))
def test_a_snippet_runs(page, code):
    model, x = torch.nn.Sequential(torch.nn.Linear(32, 8), torch.nn.ReLU()), torch.randn(4, 32)
    exec(compile(code, page, "exec"), {"torch": torch, "model": model, "x": x, "batch": x})


@pytest.mark.parametrize(("page", "session"), of_every_page("console"))
def test_a_command_prints_what_is_shown_but_for_its_figures(page, session, tmp_path):
    for code in blocks(page, "python"):
        if name := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / name[1]).write_text(code)
    command, _, shown = session.removeprefix("$ ").partition("\n")
    done = as_a_user(command, tmp_path)
    texts = (NUMBER.sub("0", text) for text in (shown, done.stdout))
    assert doctest.OutputChecker().check_output(*texts, doctest.ELLIPSIS), done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "ending"),
    [("server", "40 of 40 answers have eager's bits\n"), ("fine_tuning", "eager's bits: True\n")],
)
def test_an_example_runs_as_it_is(name, ending):
    done = as_a_user(f"python examples/{name}.py", ROOT)
    assert (done.stdout.endswith(ending), done.stderr) == (True, "")


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.quick
def test_every_link_leads_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken
