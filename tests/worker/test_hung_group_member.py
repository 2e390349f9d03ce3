"""A member of a worker group whose load hangs does not hold up the others."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from inferlane.core.errors import LoadError
from inferlane.worker.runtimes.load_queue import Ticket, current_ticket
from inferlane.worker.runtimes.namespaces import Namespace
from inferlane.worker.runtimes.tensors.files import load_once
from tests.support.clients import infer
from tests.support.gates import ONE
from tests.support.models import X_TO_Y, parameter

FLAGS = ["--model-control-mode=explicit", "--load-model=resident"]
GROUP = X_TO_Y + parameter("inferlane.worker_group", "together")
IMPATIENT = GROUP + parameter("inferlane.stuck_timeout_secs", "0.1")

# It unpickles through a library's frames, as torch.load does, before and after each pause.
MODEL = """
import io, pickle
import helper

def numbers():
    pickles = [b"chelper\\nNUMBER\\n.", b"cpackage.inner\\nNUMBER\\n."]
    found = [pickle._Unpickler(io.BytesIO(data)).load() for data in pickles]
    return found + [pickle.loads(data) for data in pickles]

def pause(stage):
    if (HERE / f"hang_in_{stage}").exists():
        print(HERE.parent.name, "hangs")
        wait_for_file("go")

pause("import")

class TritonPythonModel:
    def initialize(self, args):
        self.numbers = numbers()
        pause("initialize")
        self.numbers += numbers()

    def execute(self, requests):
        return [reply(Y=np.float32(self.numbers))]

    def finalize(self):
        print(HERE.parent.name, "finalized")
"""


def add(repository, name, number, config=IMPATIENT, hangs_in=None):
    files = dict.fromkeys(["helper.py", "package/inner.py"], f"NUMBER = {number}")
    repository.add(name, MODEL, config, files={**files, f"hang_in_{hangs_in}": ""})


def build(repository):
    add(repository, "resident", 0)


def numbers(client, model):
    return set(infer(client, model, ONE)["Y"].tolist())


@pytest.mark.parametrize("stage", ["import", "initialize"])
def test_overlapping_loads_each_get_their_own_modules(server, client, stage):
    slow, slower, quick = (f"{name}_{stage}" for name in ("slow", "slower", "quick"))
    add(server.repository, slow, 1, hangs_in=stage)
    add(server.repository, slower, 2, hangs_in="initialize")
    add(server.repository, quick, 3)
    with ThreadPoolExecutor() as pool:
        loads = {}
        for name in (slow, slower):
            loads[name] = pool.submit(server.client().load_model, name, client_timeout=60)
            server.wait_for_log(f"{name} hangs")
        client.load_model(quick, client_timeout=60)
        assert numbers(client, quick) == {3}
        client.unload_model(quick)
        server.wait_for_log(f"{quick} finalized")
        for name, load in loads.items():
            server.repository.touch(name, "go")
            load.result()
    assert (numbers(client, slow), numbers(client, slower)) == ({1}, {2})


@pytest.mark.parametrize("stage", ["import", "initialize"])
def test_an_unload_ends_the_turn_of_a_hung_load(server, client, stage):
    hung, patient = f"hung_{stage}", f"patient_{stage}"
    add(server.repository, hung, 1, hangs_in=stage)
    add(server.repository, patient, 2, GROUP + parameter("inferlane.stuck_timeout_secs", "0"))
    workers = set(server.workers())
    with ThreadPoolExecutor() as pool:
        load = pool.submit(server.client().load_model, hung, client_timeout=60)
        server.wait_for_log(f"{hung} hangs")
        client.unload_model(hung, client_timeout=60)
        assert load.exception()
    client.load_model(patient, client_timeout=60)
    server.repository.touch(hung, "go")
    if stage == "initialize":
        server.wait_for_log(f"{hung} finalized")
    assert (numbers(client, patient), numbers(client, "resident")) == ({2}, {0})
    assert workers <= set(server.workers())


TORCH_MODEL = """
import pathlib, time
import torch

HERE = pathlib.Path(__file__).parent

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        print(HERE.parent.name, "is being built")
        while not (HERE / "go").exists():
            time.sleep(0.01)

    def forward(self, X):
        return X * 7
"""


def test_a_hung_torch_load_does_not_hold_up_another(server, client):
    for name in ("hung_torch", "quick_torch"):
        folder = server.repository.add(name, "", None, files={"model.py": TORCH_MODEL})
        (folder.parent / "config.pbtxt").write_text('backend: "pytorch"\n' + IMPATIENT)
    server.repository.touch("quick_torch", "go")
    with ThreadPoolExecutor() as pool:
        load = pool.submit(server.client().load_model, "hung_torch", client_timeout=120)
        try:
            server.wait_for_log("hung_torch is being built")
            client.load_model("quick_torch", client_timeout=30)
            assert numbers(client, "quick_torch") == {7}
        finally:
            server.repository.touch("hung_torch", "go")
        load.result()
    assert numbers(client, "hung_torch") == {7}


def test_a_file_load_keeps_its_turn_past_an_import_until_it_is_cancelled(tmp_path):
    file = tmp_path / "model" / "1" / "model.py"
    file.parent.mkdir(parents=True)
    file.touch()
    hangs, woken = threading.Event(), threading.Event()

    def hang():
        namespace = Namespace(file, file.parent.parent)
        module = namespace.import_model()  # which takes a turn inside this one
        namespace.close()
        hangs.set()
        assert woken.wait(60)
        return module

    def load(ticket, read):
        current_ticket.set(ticket)
        return load_once(file, "cpu", read, lambda _: False)

    ticket = Ticket(timeout=0)
    with ThreadPoolExecutor() as pool:
        hung = pool.submit(load, ticket, hang)
        assert hangs.wait(60)
        waiting = pool.submit(load, Ticket(timeout=0), set)
        with pytest.raises(TimeoutError):
            waiting.result(0.1)
        ticket.cancel()
        assert waiting.result(30) == set()
        woken.set()
        hung.result()
        with pytest.raises(LoadError, match="cancelled"):
            pool.submit(load, ticket, set).result()


def test_an_unloaded_member_is_freed(server, client):
    code = """
    class TritonPythonModel:
        def initialize(self, args):
            self.cycle = self

        def __del__(self):
            print("the weights are freed")
    """
    server.repository.add("cyclic", code, GROUP)
    client.load_model("cyclic")
    client.unload_model("cyclic")
    server.wait_for_log("the weights are freed")


@pytest.mark.parametrize("place", ["initialize", "import"])
def test_a_cancelled_load_gives_up_its_turn_and_keeps_its_own_modules(tmp_path, place):
    hangs, woken = threading.Event(), threading.Event()

    def pause(here):
        if here == place:
            hangs.set()
            assert woken.wait(60)

    def namespace(name, ticket, pause):
        folder = tmp_path / name / "1"
        folder.mkdir(parents=True)
        (folder / "sibling.py").write_text(f"NAME = {name!r}\npause('import')")
        context = contextvars.Context()
        context.run(current_ticket.set, ticket)
        made = context.run(Namespace, folder / "model.py", folder.parent)
        made.builtins["pause"] = pause
        return made

    def hang():
        with hung.loading():
            before = __import__("sibling").NAME
            pause("initialize")
            return before, __import__("sibling").NAME

    ticket = Ticket()
    hung = namespace("hung", ticket, pause)
    mended = namespace("mended", Ticket(timeout=0), lambda here: None)
    with ThreadPoolExecutor() as pool:
        late = pool.submit(hang)
        assert hangs.wait(60)
        ticket.cancel()
        with mended.loading():
            assert __import__("sibling").NAME == "mended"
            woken.set()
            assert late.result() == ("hung", "hung")
            assert __import__("sibling").NAME == "mended"
    with pytest.raises(LoadError, match="cancelled"), hung.loading():
        pass
    with pytest.raises(ModuleNotFoundError):
        __import__("sibling")
    hung.close()
    mended.close()
