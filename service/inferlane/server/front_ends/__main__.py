"""The entry point of a front end's process."""

import gc
import signal

# Before the slow imports. systemd signals every process at once, and the scheduler orders the stop.
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
gc.disable()  # imports leave next to no garbage

from inferlane.server.front_ends.main import run  # noqa: E402

gc.freeze()
gc.enable()
run()
