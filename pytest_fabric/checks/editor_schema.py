"""The JSON Schema that editors check a threshold file against."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from pytest_fabric.checks.profiles import shipped_profiles
from pytest_fabric.checks.schema import VERSION, Thresholds


class _WithoutDefaults(GenerateJsonSchema):
    """Editors insert defaults when they complete a key, which would override what a file inherits."""

    def default_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])


def editor_schema() -> str:
    schema = Thresholds.model_json_schema(schema_generator=_WithoutDefaults)
    schema["properties"]["version"] = {"const": VERSION}
    schema["properties"]["extends"] = {
        "description": "Shipped profiles, or paths relative to this file.",
        "type": "array",
        "items": {"type": "string", "examples": list(shipped_profiles())},
    }
    for section in (schema, *schema["$defs"].values()):
        # A file may be incomplete: required keys can come from `extends`, and `null` removes an inherited key.
        section.pop("required", None)
        section["properties"] = {key: _as_written(value) for key, value in section["properties"].items()}
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}, indent=1) + "\n"


def _as_written(field: dict[str, Any]) -> dict[str, Any]:
    """Widens a field's schema to the forms that a file may use: `null`, and a single item in place of a list."""
    notes = {"description": field["description"]} if "description" in field else {}
    value = field["anyOf"][0] if "anyOf" in field else field
    value = {key: part for key, part in value.items() if key not in ("description", "title")}
    forms = [value]
    if value.get("type") == "array":
        forms.append(value["items"])
    if patterns := value.get("patternProperties"):
        value["patternProperties"] = {pattern: _as_written(entry) for pattern, entry in patterns.items()}
        value["additionalProperties"] = False
    return notes | {"anyOf": [*forms, {"type": "null"}]}
