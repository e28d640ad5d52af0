"""All that is known of each model beside its graphs. `--help` imports it, so it stays light."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from thor_trt.errors import Error
from thor_trt.models import qwen, wan
from thor_trt.models.description import Fields, Kind, Option

MODELS = {model.name: model for model in (wan.DESCRIPTION, qwen.DESCRIPTION)}

Purpose = Literal["build_options", "count_options"]


def kind_of(manifest: Fields, part: str) -> Kind:
    model = MODELS[manifest["model"]]
    if part not in model.parts:
        raise Error(
            f"this release knows no part {part!r} of a {model.name} model; it knows "
            f"{', '.join(model.parts)}. Upgrade thor-trt, or export the bundle again."
        )
    return model.parts[part]


def all_options(purpose: Purpose) -> list[Option]:
    """For a command that takes a bundle of any model. Models may share an option."""
    return list({x.name: x for model in MODELS.values() for x in getattr(model, purpose)}.values())


def given_sizes(name: str, purpose: Purpose, values: Mapping[str, Any]) -> dict[str, Any]:
    """The sizes that are set among `values`. Refuses those that the model `name` does not take."""
    given = {x.name: values[x.name] for x in all_options(purpose) if values.get(x.name) is not None}
    own = getattr(MODELS[name], purpose)
    for other in MODELS.values():
        foreign = [x for x in getattr(other, purpose) if x not in own]
        if any(x.name in given for x in foreign):
            raise Error(
                f"{_flags(foreign)} {'are' if foreign[1:] else 'is'} for {other.subject}. "
                f"{MODELS[name].title} takes {_flags(own)}."
            )
    return given


def _flags(options: Sequence[Option]) -> str:
    *others, last = (option.flag for option in options)
    return f"{', '.join(others)} and {last}" if others else last
