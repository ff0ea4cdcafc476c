"""Lists the public interface, a line for each thing that a program can rely on.

For a release: python -m tests.releases.interface > tests/releases/VERSION/interface.txt
"""

import inspect
import json
import re
from pathlib import Path

import foveate
from foveate.config_file.validation import section_in
from foveate.orchestrator import cli
from foveate.workers.environments import session
from foveate.workers.rewards import built_in

METRICS = Path(__file__).parents[2] / "docs/metrics.md"


def lines():
    return sorted({*_python(), *_keys(), *_flags(), *_built_ins(), *_metrics()})


def _python():
    for name in foveate.__all__:
        yield f"python {name}"
        value = getattr(foveate, name)
        if value is foveate.Config:
            continue
        if inspect.isclass(value) and issubclass(value, Exception):
            yield from (f"python {name} is a {base.__name__}" for base in value.__mro__[1:-3])
            continue
        yield from _parameters(f"python {name}", value)
        for key, member in vars(value).items():
            if not key.startswith("_"):
                yield f"python {name}.{key}"
                if inspect.isfunction(member):
                    yield from _parameters(f"python {name}.{key}", member)


def _parameters(name, function):
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name.startswith("_") or each.name == "self":
            continue
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"{name}({each.name}{default})"
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            yield f"{name}({each.name}) at {index}"


def fields(section=foveate.Config, above=""):
    """Yield each dotted key of the config, with its field."""
    for name, field in section.model_fields.items():
        yield above + name, field
        if inner := section_in(field.annotation):
            yield from fields(inner, f"{above}{name}.")


def _keys():
    for key, field in fields():
        yield f"key {key}"
        if isinstance(field.default, str | int | float):
            yield f"key {key} = {json.dumps(field.default)}"


def _flags():
    (commands,) = cli._parser()._subparsers._group_actions
    for name, parser in commands.choices.items():
        for action in parser._actions:
            yield from (f"flag {name} {flag}" for flag in action.option_strings)


def _built_ins():
    for kind, known in ("reward", built_in.BUILT_IN), ("environment", session.BUILT_IN):
        for name, value in known.items():
            yield f"{kind} {name}"
            yield from (x for x in _parameters(f"{kind} {name}", value) if x.endswith(")"))


def _metrics():
    """The manual's names, which tests/tracking/test_job.py compares with a run's."""
    for table in re.findall(r"^\| Key .*\n((?:\|.*\n)+)", METRICS.read_text(), re.M):
        for row in table.splitlines():
            yield from (f"metric {name}" for name in re.findall(r"`(.+?)`", row.split("|")[1]))


if __name__ == "__main__":
    print("\n".join(lines()))
