"""Converts a config to and from the JSON that Triton gives to models."""

import copy
import json
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message

from inferlane.core.errors import LoadError
from inferlane_protocol.model_config_pb2 import ModelConfig

# The fields that `auto_complete_config` may change.
_COMPLETABLE = ("max_batch_size", "input", "output", "dynamic_batching", "model_transaction_policy")


def to_json(config: ModelConfig) -> str:
    """Unlike protobuf's own JSON, it writes out defaults and keeps 64-bit values as numbers."""
    return json.dumps(as_document(config))


def with_completion(config: ModelConfig, completed_json: str) -> ModelConfig:
    completed = json.loads(completed_json)
    fields = {name: completed[name] for name in _COMPLETABLE if name in completed}
    try:
        return json_format.ParseDict(fields, copy.deepcopy(config))
    except (json_format.ParseError, TypeError) as error:
        raise LoadError(f"auto_complete_config gave an invalid config: {error}") from None


def as_document(message: Message) -> dict[str, Any]:
    return {
        field.name: _field(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }


def _field(field: Any, value: Any) -> Any:
    if field.message_type and field.message_type.GetOptions().map_entry:
        item = field.message_type.fields_by_name["value"]
        return {str(key): _item(item, value[key]) for key in sorted(value)}
    return [_item(field, item) for item in value] if field.is_repeated else _item(field, value)


def _item(field: Any, value: Any) -> Any:
    if field.message_type:
        return as_document(value)
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return value
