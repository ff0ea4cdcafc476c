"""Writes the keys of configuration.md from the config's schema. `make docs` runs this."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import foveate

Schema = dict[str, Any]

PAGE = Path(__file__).with_name("configuration.md")
_MARK = "<!-- `make docs` writes the rest of this page from foveate/config/. -->"
_KINDS = {"string": "text", "boolean": "`true` or `false`", "object": "mapping"}
_BOUNDS = {
    "minimum": "from",
    "exclusiveMinimum": "above",
    "maximum": "up to",
    "exclusiveMaximum": "below",
}


def page() -> str:
    root = foveate.Config.model_json_schema()
    places: dict[str, list[str]] = {}
    _find_sections(root, "", root["$defs"], places)
    anchors = {name: keys[0].replace(".", "") for name, keys in places.items()}
    parts = [PAGE.read_text().partition(_MARK)[0] + _MARK, "## Keys", _table(root, anchors)]
    for name, (key, *others) in places.items():
        section = root["$defs"][name]
        also = [f"The same keys apply to `{other}`." for other in others]
        about = " ".join([*section.get("description", "").split(), *also])
        parts += [f"### `{key}`", about, _table(section, anchors)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _find_sections(
    section: Schema, above: str, known: Schema, places: dict[str, list[str]]
) -> None:
    """Fills `places` with the dotted keys at which each kind of section stands, shortest first."""
    for key, field in section["properties"].items():
        for name in _sections_in(field):
            is_new = name not in places
            places[name] = sorted([*places.get(name, []), above + key], key=lambda k: k.count("."))
            if is_new:
                _find_sections(known[name], f"{above}{key}.", known, places)


def _sections_in(field: Schema) -> Iterator[str]:
    if "$ref" in field:
        yield field["$ref"].rpartition("/")[2]
    for inner in [field["items"]] if "items" in field else field.get("anyOf", []):
        yield from _sections_in(inner)


def _table(section: Schema, anchors: dict[str, str]) -> str:
    lines = ["| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
    for key, field in section["properties"].items():
        meaning = " ".join(field.get("description", "").split())
        lines.append(f"| `{key}` | {_takes(field, anchors)} | {_default(field)} | {meaning} |")
    return "\n".join(lines)


def _takes(field: Schema, anchors: dict[str, str]) -> str:
    if "anyOf" in field:
        kinds = (kind for kind in field["anyOf"] if kind.get("type") != "null")
        return " or ".join(_takes(kind, anchors) for kind in kinds)
    if "$ref" in field:
        return f"[section](#{anchors[next(_sections_in(field))]})"
    if "prefixItems" in field:
        return f"pair: {_takes(field['prefixItems'][0], anchors)}"
    if "items" in field:
        return f"list: {_takes(field['items'], anchors)}"
    if "enum" in field or "const" in field:
        return ", ".join(f"`{value}`" for value in field.get("enum") or [field["const"]])
    bounds = [f"{word} {field[bound]:g}" for bound, word in _BOUNDS.items() if bound in field]
    return " ".join([_KINDS.get(field["type"], field["type"]), *bounds])


def _default(field: Schema) -> str:
    if "default" not in field:
        return "required"
    if (value := field["default"]) is None or "$ref" in field:
        return ""
    return f"`{value if value and isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    PAGE.write_text(page())
