"""The README and the manual: their snippets run, and their links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from support.training import QUICK_COMPILE, run_python

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEED_SPMD = ("checkpoints.md", "distributed.md")
# No test may install anything, or start the tests again.
NOT_RUN = ("python3 -m venv ", ".ci/test")
TRAINING_SCRIPT = """
import torch, torch_xla

model = torch.nn.Linear(4, 4).to(torch_xla.device())
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(25):
    model(torch.ones(2, 4).to(torch_xla.device())).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    torch_xla.sync()
print("trained with", type(optimizer).__module__, *optimizer.state[model.weight])
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


COMMANDS = sorted(
    {line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()}
)


@pytest.mark.xla
@pytest.mark.parametrize("mode", ["plain", "spmd"])
def test_the_python_snippets_run(mode, tmp_path):
    pages = [page for page in PAGES if (page.name in NEED_SPMD) == (mode == "spmd")]
    env = QUICK_COMPILE | ({"CPU_NUM_DEVICES": "4"} if mode == "spmd" else {})
    job = Path(__file__).parent / "jobs/snippets.py"
    output = run_python("-m", "support.offline", job, mode, *pages, env=env, cwd=tmp_path)
    assert output.count("ran a snippet") == sum(len(blocks(page, "python")) for page in pages) > 0


@pytest.mark.xla
@pytest.mark.parametrize("command", [x for x in COMMANDS if not x.startswith(NOT_RUN)])
def test_the_commands_run(command, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING_SCRIPT)
    program, *arguments = shlex.split(command)
    assert program == "xla-optim"
    output = run_python("-m", "xla_optim", *arguments, env=QUICK_COMPILE, cwd=tmp_path)
    assert ("whole step" if arguments[0] == "profile" else "trained with xla_optim") in output
    assert ("moment_codes" in output) == ("state_bits=8" in command)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        found = page.parent / target if target else page
        assert found.exists(), target
        assert not anchor or anchor in anchors(found), f"{target}#{anchor}"
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES) < 15_000
