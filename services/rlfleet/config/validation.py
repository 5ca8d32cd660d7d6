"""Checking settings against their models, with messages that name the nearest valid choice."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from rlfleet.core.errors import Refusal, did_you_mean, nearest

ModelT = TypeVar("ModelT", bound=BaseModel)


def dotted_keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield f"{prefix}{name}"
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from dotted_keys(field.annotation, f"{prefix}{name}.")


def validate(model: type[ModelT], values: Any, prefix: str, known_keys: list[str]) -> ModelT:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        lines = [_explain(detail, prefix, known_keys) for detail in error.errors()]
        raise Refusal("\n".join(lines)) from None


def _explain(detail: ErrorDetails, prefix: str, known_keys: list[str]) -> str:
    key = (prefix + ".".join(map(str, detail["loc"]))).rstrip(".")
    value = detail["input"]
    if detail["type"] in ("extra_forbidden", "invalid_key"):
        if key in known_keys:
            return f"Write {key} nested, as `{key.replace('.', ': {', 1)}: ...}}`, not with dots."
        return f"There is no setting {key}. Did you mean {_nearest_key(key, known_keys)}?"
    if detail["type"] in ("model_type", "dict_type"):
        example = next((k for k in known_keys if k.startswith(f"{key}.")), f"{key}.NAME")
        return f"{key} is a section, not a value. Set its keys, such as {example}."
    problem = detail["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if isinstance(value, Mapping) or key.endswith("_url"):
        return f"{key}: {problem}."
    hint = ""
    if detail["type"] == "literal_error":
        hint = did_you_mean(str(value), detail["ctx"]["expected"].split("'")[1::2])
    return f"{key} cannot be {'empty' if value is None else value}: {problem}.{hint}"


def _nearest_key(key: str, known_keys: list[str]) -> str | None:
    """A likely typo in the same section, else the same name in another, else anything close."""
    section, _, name = key.rpartition(".")
    siblings = {k.rpartition(".")[2]: k for k in known_keys if k.rpartition(".")[0] == section}
    everywhere = {k.rpartition(".")[2]: k for k in reversed(known_keys)}
    for candidates, cutoff in ((siblings, 0.8), (everywhere, 0.9), (siblings, 0.0)):
        if match := nearest(name, candidates, cutoff=cutoff):
            return candidates[match]
    return nearest(key, known_keys)
