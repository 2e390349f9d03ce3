"""A request that reaches a model as soon as it has loaded."""

from tests.worker.devices.rig import BATCHED, kernels_for, on_gpu
from tests.worker.devices.scenarios import wrong_answers

FLAGS = ("--model-control-mode=explicit", "--load-model=*")


def add_late_weights(rig, name, amount, instances=None, size=4):
    """Y = X + amount, from weights that are still being written when its file has been read."""
    folder = rig.repository.path / name / "1"
    folder.mkdir(parents=True)
    kernels_for(rig.kind).save_late_weights(folder, amount, size)
    config = 'backend: "pytorch"\n' + BATCHED + (instances or on_gpu())
    (folder.parent / "config.pbtxt").write_text(config)


def build(rig):
    add_late_weights(rig, "late_weights", 3)


def just_loaded(server, client):
    client.unload_model("late_weights")
    client.load_model("late_weights")
    return wrong_answers(client, "late_weights", expected={"Y": 3})


CHECKS = {"just_loaded": just_loaded}
