"""Checks `dynamic_batching`, and freezes it as policies."""

from inferlane.core.errors import ConfigError
from inferlane.core.spec import DEFAULT_QUEUE_BYTES, BatchPolicy, LevelPolicy, QueuePolicy
from inferlane.server.repository.config import settings
from inferlane_protocol import model_config_pb2 as pb

_Batching = pb.ModelDynamicBatching | pb.ModelSequenceBatching.StrategyOldest


def batch_policy(config: pb.ModelConfig) -> BatchPolicy | None:
    """A sequence model has one too, for batching requests from different sequences."""
    sequences = config.sequence_batching
    if sequences.HasField("oldest"):
        return _batch_policy(config, sequences.oldest, "sequence_batching", "oldest")
    if config.HasField("sequence_batching"):
        delay = sequences.direct.max_queue_delay_microseconds / 1e6
        return BatchPolicy(max(config.max_batch_size, 1), frozenset(), delay)
    if config.HasField("dynamic_batching"):
        return _batch_policy(config, config.dynamic_batching, "dynamic_batching")
    return None


def queue_policy(config: pb.ModelConfig) -> QueuePolicy:
    batching = config.dynamic_batching
    levels = batching.priority_levels
    if levels and not 1 <= batching.default_priority_level <= levels:
        raise ConfigError(
            f"default priority level must be in range [1, {levels}], got "
            f"{batching.default_priority_level}; set default_priority_level",
            *("dynamic_batching", "default_priority_level"),
        )
    for level in batching.priority_queue_policy if levels else ():
        if not 1 <= level <= levels:
            raise ConfigError(
                f"priority queue policy must have priority level in range [1, {levels}], "
                f"got {level}",
                *("dynamic_batching", "priority_queue_policy"),
            )
    return QueuePolicy(
        settings.positive_integer(config, settings.MAX_QUEUE_BYTES, DEFAULT_QUEUE_BYTES),
        levels,
        batching.default_priority_level if levels else 0,
        _level_policy(batching.default_queue_policy),
        {n: _level_policy(p) for n, p in batching.priority_queue_policy.items() if levels},
        batching.preserve_ordering or config.sequence_batching.oldest.preserve_ordering,
    )


def _batch_policy(config: pb.ModelConfig, batching: _Batching, *where: str) -> BatchPolicy:
    preferred, delay_us = batching.preferred_batch_size, batching.max_queue_delay_microseconds
    for size in preferred:
        if not 1 <= size <= config.max_batch_size:
            raise ConfigError(
                f"preferred_batch_size {size} must be between 1 and max_batch_size, "
                f"which is {config.max_batch_size}",
                *(*where, "preferred_batch_size"),
            )
    return BatchPolicy(max(config.max_batch_size, 1), frozenset(preferred), delay_us / 1e6)


def _level_policy(policy: pb.ModelQueuePolicy) -> LevelPolicy:
    return LevelPolicy(
        policy.max_queue_size,
        policy.default_timeout_microseconds,
        policy.allow_timeout_override,
        delays=policy.timeout_action == policy.DELAY,
    )
