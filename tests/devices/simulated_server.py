"""The real command, with workers on simulated devices."""

import json
import os
import sys
from dataclasses import replace

from inferlane import app
from inferlane.cli.main import main
from inferlane.pool.process import Launcher


def run_simulated(settings, on_ready, run=app.run):
    gpus = json.loads(os.environ["SIMULATION"]).get("gpus", 1)
    launcher = Launcher((sys.executable, "-u", "-m", "tests.devices.simulated_worker"))
    run(replace(settings, launcher=launcher, count_gpus=lambda: gpus), on_ready)


if __name__ == "__main__":
    app.run = run_simulated
    main()
