"""The real command, with workers on simulated devices."""

import json
import os
import sys
from dataclasses import replace

from inferlane.cli.main import main
from inferlane.server import app


def run_simulated(settings, on_ready, run=app.run):
    gpus = json.loads(os.environ["SIMULATION"]).get("gpus", 1)
    command = (sys.executable, "-u", "-m", "tests.worker.devices.simulated_worker")
    launcher = replace(settings.launcher, command=command)
    load = replace(settings.load, hardware=replace(settings.load.hardware, gpus=gpus))
    run(replace(settings, launcher=launcher, load=load), on_ready)


if __name__ == "__main__":
    app.run = run_simulated
    main()
