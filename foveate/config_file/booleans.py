"""Decides whether an unquoted `yes`, `no`, `on` or `off` is a boolean or a text.

The schema decides for its own keys. In the mappings that go to other libraries, the word is a
boolean. In `args`, the parameter that receives it decides.
"""

import ast
import functools
import logging
import re
from pathlib import Path
from typing import Any

from foveate.config_file.parser import BooleanWord
from foveate.config_file.secrets import Place, mapped

_log = logging.getLogger(__name__)

BUILT_IN_BOOLEANS = {"tagged", "ignore_case", "words", "boxed", "images", "trust_remote_code"}
"""The arguments of the built-in rewards that are booleans."""

_Function = ast.FunctionDef | ast.AsyncFunctionDef


def resolve(raw: dict[str, Any]) -> dict[str, Any]:
    """Return a validated config's mapping with each `BooleanWord` as a bool or a plain str."""

    kind_of = functools.cache(_kind)  # it reads the user's file

    def resolved(value: Any, place: Place) -> Any:
        if not isinstance(value, BooleanWord):
            return value
        match place:
            case "rewards", int(index), "args", str(parameter), *inner:
                use = raw["rewards"][index]["use"]
            case "environment", "args", str(parameter), *inner:
                use = raw["environment"].get("use") or raw["environment"]["agent"]
            case _:
                return value.meaning
        kind = kind_of(use, parameter, is_nested=bool(inner))
        if kind is None:
            _log.warning(
                f"{'.'.join(map(str, place))}: {value} is read as text, and any text counts as "
                f"true in Python. Write {str(value.meaning).lower()} for the boolean, or "
                f"'{value}' in quotes for the text."
            )
        return value.meaning if kind is bool else str(value)

    return mapped(raw, resolved)


def _kind(use: str, parameter: str, is_nested: bool) -> type | None:
    """Return bool or str as the parameter's annotation and default suggest, or else None."""
    if ":" not in use:  # a judge's `request` and Gymnasium's `kwargs` go to other libraries
        return bool if parameter in (*BUILT_IN_BOOLEANS, "request", "kwargs") else str
    annotation, default = _declared(use, parameter)
    if re.search(r"\bbool\b", annotation) or default in ("True", "False"):
        return bool
    is_text = re.search(r"\b(str|Literal)\b", annotation) or re.match(r"[(\[]?['\"]", default)
    return str if is_text and not (is_nested and "dict" in annotation.lower()) else None


def _declared(use: str, parameter: str) -> tuple[str, str]:
    """Return the source of a parameter's annotation and default, without running its file."""
    file, _, name = use.rpartition(":")
    try:
        body = ast.parse(Path(file).read_bytes()).body
    except (OSError, SyntaxError, ValueError):  # an installed module; or loading it will say more
        return "", ""
    for definition in (node for node in body if getattr(node, "name", None) == name):
        for node in definition.body if isinstance(definition, ast.ClassDef) else [definition]:
            if isinstance(node, ast.AnnAssign) and ast.unparse(node.target) == parameter:
                return _source(node.annotation), _source(node.value)  # a dataclass's field
            if isinstance(node, _Function) and node.name in (name, "__init__"):
                given = node.args
                positional = [*given.posonlyargs, *given.args]
                defaults = [*[None] * (len(positional) - len(given.defaults)), *given.defaults]
                for argument, default in zip(
                    [*positional, *given.kwonlyargs], [*defaults, *given.kw_defaults], strict=True
                ):
                    if argument.arg == parameter:
                        return _source(argument.annotation), _source(default)
    return "", ""


def _source(node: ast.expr | None) -> str:
    return ast.unparse(node) if node else ""
