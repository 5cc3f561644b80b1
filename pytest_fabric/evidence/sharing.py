"""Saves memory in a large run, whose nodes and trials nearly all have the same descriptions."""

from typing import Any

from pydantic import BaseModel


def share_equal_parts(model: BaseModel, earlier: BaseModel) -> None:
    """Replaces each part of the model that equals the same part of an earlier one by that very object.

    Neither model may be changed afterwards.
    """
    if model.model_fields_set == earlier.model_fields_set:
        # This set takes more memory than the fields themselves.
        object.__setattr__(model, "__pydantic_fields_set__", earlier.model_fields_set)
    fields, earlier_fields = vars(model), vars(earlier)
    for name, value in fields.items():
        if isinstance(value, str | list | dict | BaseModel):
            fields[name] = _shared(value, earlier_fields[name])


def _shared(value: Any, earlier: Any) -> Any:
    if type(value) is not type(earlier):
        return value
    if isinstance(value, list) and value and isinstance(value[0], BaseModel):
        value[: len(earlier)] = map(_shared, value, earlier)
    elif value == earlier and not (isinstance(value, dict) and list(value) != list(earlier)):
        return earlier
    elif isinstance(value, BaseModel):
        share_equal_parts(value, earlier)
    return value
