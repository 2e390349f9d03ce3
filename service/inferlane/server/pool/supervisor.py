"""Keeps an instance alive: replaces a worker that dies, or that hangs with work to do."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from inferlane.core.errors import LoadError
from inferlane.core.redaction import redacted
from inferlane.core.statistics import Statistics
from inferlane.server.pool.instance import Instance

_EXECUTE_TIMEOUT = "inferlane.execute_timeout_secs"
_STABLE_SECONDS = 30.0
_MAX_RESTART_DELAY = 30.0
_RESTART_MARGIN_SECONDS = 10.0


def restart_delay(failures: int) -> float:
    """No wait after one failure; then longer and longer."""
    return 0.0 if failures <= 1 else min(0.1 * 2.0 ** min(failures - 2, 16), _MAX_RESTART_DELAY)


def restart_timeout(execute_timeout: float, load_seconds: float, failed_attempts: int) -> float:
    """How long a restart may take, or 0 if only the load timeout applies.

    An execute timeout says that callers must not wait long for a model that hangs, so a restart
    gets little more than the last load took. That doubles with each failed attempt, in case the
    model has only become slow to load.
    """
    usual = execute_timeout + 2 * load_seconds + _RESTART_MARGIN_SECONDS
    return round(usual) * 2.0 ** min(failed_attempts, 16) if execute_timeout else 0.0


async def supervise(
    instance: Instance, warm_up: Callable[[Instance], Awaitable[None]], statistics: Statistics
) -> None:
    """Runs from the time that the instance is up, until it is cancelled."""
    crashes = 0
    while True:
        came_up = time.monotonic()
        await _wait_until_down(instance)
        statistics.restarts += 1
        was_stable = instance.has_finished_a_batch or time.monotonic() - came_up > _STABLE_SECONDS
        crashes, attempts = 1 if was_stable else crashes + 1, 0
        await asyncio.sleep(restart_delay(crashes))
        while not await _restart(instance, warm_up, attempts):
            crashes, attempts = crashes + 1, attempts + 1
            await instance.close()
            await asyncio.sleep(restart_delay(crashes))


async def _wait_until_down(instance: Instance) -> None:
    timeout = instance.limit(instance.spec.execute_timeout)
    while timeout and instance.is_up and instance.listener:
        if (left := timeout - instance.listener.quiet_seconds()) <= 0:
            cause = f"'{instance.placement.name}' gave nothing for {timeout:g} s"
            await instance.kill_stuck_worker(f"was replaced, since {cause} ({_EXECUTE_TIMEOUT})")
            break
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(left):
                await instance.went_down.wait()
    await instance.went_down.wait()


async def _restart(
    instance: Instance, warm_up: Callable[[Instance], Awaitable[None]], attempts: int
) -> bool:
    name = instance.placement.name
    timeout = restart_timeout(instance.spec.execute_timeout, instance.load_seconds, attempts)
    try:
        async with instance.deadline("the restart", timeout, f"since it sets {_EXECUTE_TIMEOUT}"):
            await instance.open()
            await instance.initialize(instance.spec)
            await warm_up(instance)
        instance.mark_up()
    except LoadError as error:
        instance.log(logging.ERROR, f"cannot restart '{name}': {error}")
        instance.mark_broken(f"is down and failed to restart: {redacted(error.summary)}")
        return False
    instance.log(logging.INFO, f"restarted '{name}'")
    return True
