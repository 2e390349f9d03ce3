"""The repository that both servers load whole."""

import functools

from tests.server.transports.grpc import bad_requests
from tests.server.transports.grpc.models import OPTIONAL, add_puppet, add_reporter, running
from tests.support.clients import floats
from tests.support.gates import unique
from tests.support.models import X_TO_Y, inp, out, parameter, step
from tests.support.server import eventually
from tests.support.wire import request

# With many of the fields that a config may have, since models and clients read them back.
_GROUPED = """
max_batch_size: 4
dynamic_batching {
  max_queue_delay_microseconds: 60000000
  priority_levels: 2
  default_priority_level: 1
  priority_queue_policy { key: 2 value { timeout_action: DELAY } }
  default_queue_policy { max_queue_size: 8 default_timeout_microseconds: 60000000 }
}
instance_group { kind: KIND_CPU }
metric_tags { key: "team" value: "vision" }
cc_model_filenames { key: "7.5" value: "model.py" }
optimization { priority: PRIORITY_MAX input_pinned_memory { enable: false } }
response_cache { enable: false }
model_transaction_policy { decoupled: false }
"""

CACHED = "response_cache { enable: true }\n"
# A puppet's script whose answer tells how often it has run.
COUNTING = "sys.turn = getattr(sys, 'turn', 0) + 1\nresult = [reply(Y=X * sys.turn)]"

_COMPLETING = """
class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        os.environ["HOOK_SAW"] = json.dumps(config.as_dict())
        config.set_max_batch_size(4)
        config.set_dynamic_batching()
        config.add_input({"name": "X", "data_type": "TYPE_FP32", "dims": [-1], "optional": True})
        config.add_output({"name": "Y", "data_type": "TYPE_STRING", "dims": [1]})
        return config

    def initialize(self, args):
        self.seen = {"args": args, "ran_hook": "HOOK_SAW" in os.environ}

    def execute(self, requests):
        return [reply(Y=np.array([[json.dumps(self.seen)]], object)) for _ in requests]
"""


def build(repository):
    bad_requests.build(repository)
    add_puppet(repository)
    add_puppet(repository, "caller")
    add_puppet(repository, "cached", X_TO_Y + CACHED)
    reshaped = inp("X", dims=(4,), extra="reshape { shape: [2, 2] }")
    reshaped += out("Y", dims=(1,), extra="reshape { shape: [] }")
    add_puppet(repository, "reshaped", "max_batch_size: 4\n" + reshaped)
    add_reporter(repository, "grouped", _GROUPED + parameter("colour", "blue"), optional=False)
    for version in (1, 2, 10):
        repository.add("versioned", config=X_TO_Y + _latest(2), version=version)
    repository.add("completed", _COMPLETING, config=None)
    repository.add("broken", "raise RuntimeError('no weights')")

    labelled = inp("X") + out("Y", extra='label_filename: "labels.txt"')
    folder = repository.add("labelled", config="max_batch_size: 2\n" + labelled)
    (folder.parent / "labels.txt").write_text("cat\nsea lion\n\ndog\n")

    ensemble = functools.partial(add_ensemble, repository)
    add_one = step("versioned", {"X": "middle"}, {"Y": "Y"})
    ensemble("chain", X_TO_Y, step("puppet", {"X": "X"}, {"Y": "middle"}), add_one)
    ensemble("fan", X_TO_Y, step("streamer", {"X": "X"}, {"Y": "middle"}), add_one)
    ensemble(
        "diamond",
        inp("X") + inp("C", dims=(2,), extra=OPTIONAL) + out("Y") + out("SEEN", "BYTES", (1,)),
        step("versioned", {"X": "X"}, {"Y": "left"}, version=2),
        step("versioned", {"X": "X"}, {"Y": "right"}),
        step("reporter", {"A": "left", "B": "right", "C": "C"}, {"SUM": "Y", "SEEN": "SEEN"}),
    )
    ensemble("classifier", "max_batch_size: 2\n" + X_TO_Y, step("labelled", {"X": "X"}, {"Y": "Y"}))
    ensemble("nested", X_TO_Y, step("chain", {"X": "X"}, {"Y": "middle"}), add_one)
    repository.add_ensemble("folderless", X_TO_Y, step("versioned", {"X": "X"}, {"Y": "Y"}))


def add_ensemble(repository, name, config, *steps):
    (repository.add_ensemble(name, config, *steps) / "1").mkdir()


def _latest(count):
    return f"version_policy {{ latest {{ num_versions: {count} }} }}\n"


def classes(name, count):
    return {"name": name, "parameters": {"classification": {"int64_param": count}}}


def place(size, offset=0, region="r"):
    return {
        "shared_memory_region": {"string_param": region},
        "shared_memory_byte_size": {"int64_param": size},
        "shared_memory_offset": {"int64_param": offset},
    }


def shared(source, target):
    """A request that adds one to two floats, from one place in shared memory to another."""
    message = request("versioned", outputs=[{"name": "Y", "parameters": target}])
    message.inputs.add(name="X", datatype="FP32", shape=[2], parameters=source)
    return message


def calling(model, arguments="", decoupled=False):
    """A request on which "caller" calls the model, and passes on every Y or the first error."""
    script = f"""
call = pb_utils.InferenceRequest(
    model_name="{model}", inputs=request.inputs(), requested_output_names=[], {arguments}
)
responses = list(call.exec(decoupled=True)) if {decoupled} else [call.exec()]
errors = [response.error() for response in responses if response.has_error()]
if errors:
    result = [pb_utils.InferenceResponse(error=pb_utils.TritonError(errors[0].message()))]
else:
    arrays = [tensor.as_numpy() for r in responses for tensor in r.output_tensors()]
    result = [reply(Y=np.concatenate([*arrays, np.float32([len(responses)])]))]
"""
    return running(script, "caller")


def evaluating(code):
    """A request that "puppet" answers with the repr of the code's last line, or what it raised."""
    statements, _, expression = code.strip().rpartition("\n")
    script = f"""
try:
    exec({statements!r})
    value = repr(eval({expression!r}))
except Exception as exception:
    value = type(exception).__name__
result = [reply(Y=np.array([json.dumps(value)], object))]
"""
    return running(script, "puppet")


def hold(shelf, model, stream, **options):
    """Occupies a batching puppet until it is cancelled or the returned function is called."""
    name = unique("hold")
    script = f"""
(HERE / "{name}-began").touch()
while not (HERE / "{name}").exists() and not request.is_cancelled():
    time.sleep(0.005)
(HERE / "ended").touch()
result = [reply()]
"""
    stream.send(running(script, model, {"X": floats([1])}, **options))
    eventually((shelf.path / model / "1" / f"{name}-began").exists)
    return lambda: shelf.touch(model, name)
