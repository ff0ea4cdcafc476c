"""The manual against the product."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest
import yaml

import foveate
from docs import reference
from foveate.config_file import peers
from foveate.config_file.validation import _known
from foveate.orchestrator import cli
from tests.releases.interface import fields

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "deploy/README.md", *sorted(ROOT.glob("docs/*.md"))]
MIGRATING = ROOT / "docs/migrating.md"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

KEYS = dict(fields())


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def column(title):
    """What the migration page's tables quote under this title, in those that map settings."""
    for table in re.findall(r"^\| Foveate .*\n(?:\|.*\n)+", MIGRATING.read_text(), re.M):
        header, _, *rows = (line.split("|") for line in table.splitlines())
        index = next(i for i, cell in enumerate(header) if title in cell)
        yield from (name for row in rows for name in quoted(row[index]))


def test_the_reference_is_what_the_schema_gives():
    assert reference.PAGE.read_text() == reference.page(), "Run `make docs`."
    assert [key for key, field in KEYS.items() if not field.description] == []


def test_the_reference_lists_the_python_names_and_the_flags():
    page = reference.PAGE.read_text()
    names = page[page.index("## Python") : page.index("## The config file")]
    assert set(foveate.__all__) <= set(quoted(names))
    (commands,) = cli._parser()._subparsers._group_actions
    for name, parser in commands.choices.items():
        assert f"foveate {name} " in page
        row = "".join(re.findall(rf"^\| `{name}` \| `--.*", page, re.M))
        flags = {flag for action in parser._actions for flag in action.option_strings}
        assert set(re.findall(r"--[\w-]+", row)) == flags - {"-h", "--help"}


def test_the_migration_page_names_real_settings():
    ours = set(column("Foveate"))
    assert ours | set(peers.KEYS.values()) <= set(KEYS)
    trl, transformers = (
        Path(importlib.util.find_spec(name).origin).parent for name in ("trl", "transformers")
    )
    sources = [transformers / "training_args.py", *trl.glob("trainer/grpo_[ct]*.py")]
    nodes = [node for path in sources for node in ast.walk(ast.parse(path.read_text()))]
    known = {node.arg for node in nodes if isinstance(node, ast.arg)}
    known |= {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AnnAssign)}
    assert "beta" in set(column("TRL")) <= known


def test_each_name_on_the_migration_page_is_suggested_as_the_page_says():
    table = MIGRATING.read_text().partition("## Settings")[2].partition("###")[0]
    meanings = {}
    for ours, *theirs in (row.split("|")[1:] for row in re.findall(r"^\| `.*", table, re.M)):
        for name in quoted("".join(theirs)):
            meanings.setdefault(name.split()[0].lstrip("-~."), set()).update(quoted(ours))
    for name, keys in meanings.items():
        if name not in ("model", "name"):  # a key here too; the short form of the one before it
            advice = _known(name.split(".")) or ""
            assert any(f"Did you mean {key}" in advice for key in keys), name


def test_the_gpu_page_lists_every_file_of_gpu_tests():
    page = (ROOT / "docs/gpus.md").read_text()
    assert [x.name for x in ROOT.glob("tests/gpu/test_*.py") if f"| `{x.name}` |" not in page] == []


@each_page
def test_keys_in_the_text_exist(page):
    text = re.sub(r"^\|.*", "", page.read_text(), flags=re.M) if page == MIGRATING else None
    sections = "|".join(key for key in foveate.Config.model_fields)
    named = re.findall(rf"`((?:{sections})(?:\.[a-z_]*[a-z])+)[`=:]", text or page.read_text())
    files = (".py", ".jsonl", ".init", ".safetensors")
    assert [key for key in named if key not in KEYS and not key.endswith(files)] == []


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", MIGRATING, ROOT / "docs/video.md", ROOT / "docs/agents.md"],
    ids=lambda page: page.name,
)
def test_the_first_config_is_whole(page):
    block = re.search(r"```yaml\n(.*?)```", page.read_text(), re.S)[1]
    foveate.Config.model_validate(yaml.safe_load(block))


@each_page
def test_links_lead_somewhere(page):
    def leads(target, anchor):
        path = page.parent / target if target else page
        if not (anchor and path.exists()):
            return path.exists()
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
        return anchor in (re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles)

    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if not leads(*link)] == []
