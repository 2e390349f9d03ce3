"""Models that say which of their loads answered, and ways to watch models come and go."""

import contextlib
import shutil
import threading
from collections import Counter

from tritonclient.utils import InferenceServerException

from tests.support.clients import floats, infer
from tests.support.models import PRELUDE, X_TO_Y, out
from tests.support.server import eventually

EXPLICIT = "--model-control-mode=explicit"
PASS_ON = {"X": "X"}, {"Y": "Y"}
CONSTANT_CONFIG = X_TO_Y + out("PID", "INT64")
BROKEN = """
class TritonPythonModel:
    def initialize(self, args):
        raise RuntimeError("the weights are bad")
"""


def constant(value):
    """The code of a model that always answers `value`."""
    return f"""
class TritonPythonModel:
    def execute(self, requests):
        return [reply(Y=np.float32([{value}]), PID=np.array([os.getpid()])) for _ in requests]

    def finalize(self):
        print("finalized {value}")
"""


@contextlib.contextmanager
def staged(repository):
    """A repository whose files appear in the real one at the end, each of them whole."""
    staging = type(repository)(repository.path / ".staging")
    yield staging
    _move(staging.path, repository.path)
    shutil.rmtree(staging.path)


def _move(source, target):
    for path in list(source.iterdir()):
        if path.is_dir() and (target / path.name).exists():
            _move(path, target / path.name)
        else:
            path.replace(target / path.name)


def write(repository, name, code, config=CONSTANT_CONFIG, **options):
    """Add a model or a version, or replace one."""
    with staged(repository) as staging:
        staging.add(name, code, config, **options)
    return repository.path / name


def upload(code):
    return {"file:1/model.py": (PRELUDE + code).encode()}


def answer(client, model, version="", output="Y"):
    return infer(client, model, {"X": floats(1)}, model_version=version)[output].item()


def pid(client, model):
    return answer(client, model, output="PID")


def states(client, name):
    """The model's rows of the index: a state and a reason for each version."""
    models = client.get_model_repository_index().models
    return {model.version: (model.state, model.reason) for model in models if model.name == name}


def reason(client, name, version="1"):
    return states(client, name)[version][1]


class Traffic:
    """A context manager that keeps calling `ask(client)`, and counts each answer or error."""

    def __init__(self, server, *asks):
        self._done = threading.Event()
        self._outcomes = [[] for _ in asks]
        self._threads = [
            threading.Thread(target=self._run, args=(ask, server.client(), outcomes))
            for ask, outcomes in zip(asks, self._outcomes, strict=True)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception):
        self._done.set()
        for thread in self._threads:
            thread.join()

    @property
    def outcomes(self):
        return Counter(outcome for outcomes in self._outcomes for outcome in outcomes)

    def wait_for(self, outcome):
        """Until it is the latest outcome of every caller."""
        eventually(
            lambda: all(outcomes[-1:] == [outcome] for outcomes in self._outcomes), repr(outcome)
        )

    def _run(self, ask, client, outcomes):
        while not self._done.wait(0.001):
            try:
                outcomes.append(ask(client))
            except InferenceServerException as error:
                outcomes.append(str(error))
