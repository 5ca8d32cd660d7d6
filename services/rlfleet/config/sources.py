"""Reading settings from a file and from `--set`, into plain nested dictionaries."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from rlfleet.core.errors import Refusal
from rlfleet.core.trees import Tree

_TAG = "tag:yaml.org,2002:"
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class _Loader(yaml.SafeLoader):
    """YAML as people expect it: `1e-4` is a number, `010` is ten, and a key may appear once."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines and key.tag != f"{_TAG}merge":
                problem = f"the key {name} is repeated, after line {lines[name]}; keep one of them"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[name] = line
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, rule) for tag, rule in rules if tag[len(_TAG) :] in ("bool", "null", "merge")]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"[-+]?\d+(_\d+)*$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    f"{_TAG}float",
    re.compile(r"[-+]?((\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?|\.inf)$"),
    list("-+0123456789."),
)
_Loader.add_constructor(f"{_TAG}int", lambda _, node: int(node.value))


def read_file(path: Path) -> Tree:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise Refusal(f"Cannot read the settings file {path}: {error.strerror}.") from None
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if raw.startswith(mark)), "utf-8")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise Refusal(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    tree = _parse(text, str(path))
    if tree is None:
        return {}
    if not isinstance(tree, dict):
        raise Refusal(f"{path} must hold sections, such as `run: {{steps: 1M}}`.")
    return tree


def read_assignment(assignment: str) -> Tree:
    """`run.steps=4M` as {"run": {"steps": "4M"}}."""
    key, equals, text = assignment.partition("=")
    path = key.strip().split(".")
    if not equals or not all(path):
        raise Refusal(f"--set {key} is not KEY=VALUE. Write it like --set run.steps=4M.")
    value = _parse(text, f"--set {key}")
    for name in reversed(path[1:]):
        value = {name: value}
    return {path[0]: value}


def _parse(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        # Never quote the text: it may hold a password.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise Refusal(f"{source}{line}: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise Refusal(f"{source} holds control characters. Save it as plain UTF-8.") from None
