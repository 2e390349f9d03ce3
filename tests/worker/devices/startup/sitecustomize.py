"""Python runs this as each process starts, which reaches the workers of the real command too."""

from tests.worker.devices import switching

switching.install()
