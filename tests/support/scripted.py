"""Models whose `execute` is a function that the test sends along with its request.

A test can then keep model code beside its assertions, and many tests share one process. The
function travels as source, so it may use only its arguments, the modules that its file imports
and the names in `inside.py`.
"""

import inspect
import pickle
import re
import textwrap

from tests.support import inside
from tests.support.clients import infer
from tests.support.models import inp, out

TENSORS = inp("X", extra="optional: true") + out("Y") + out("VALUE", "BYTES", [1])

_SYNC = """
import inside

class TritonPythonModel:
    def execute(self, requests):
        return inside.finish(requests[0], inside.run(requests[0]))
"""
_ASYNC = """
import inside

class TritonPythonModel:
    async def execute(self, requests):
        return inside.finish(requests[0], await inside.run(requests[0]))
"""


def add_scripted(repository, name="scripted", config="", *, is_async=False):
    files = {"inside.py": inspect.getsource(inside)}
    repository.add(name, _ASYNC if is_async else _SYNC, TENSORS + config, files=files)


def script(function, *arguments):
    """Request parameters that make `execute` return `function(request, *arguments)`."""
    source = textwrap.dedent(inspect.getsource(function))
    imports = [
        f"import {value.__name__} as {name}\n"
        for name, value in function.__globals__.items()
        if inspect.ismodule(value) and re.search(rf"\b{re.escape(name)}\b", source)
    ]
    main = f"_main = lambda request: {function.__name__}(request, *{arguments!r})"
    return {"script": "".join(imports) + source + main}


def evaluate(client, function, *arguments, model="scripted", arrays=None, **options):
    """The value of `function(request, *arguments)` inside the model's `execute`."""
    parameters = {**script(function, *arguments), "evaluate": True}
    outputs = infer(client, model, arrays or {}, parameters=parameters, **options)
    return pickle.loads(outputs["VALUE"][0])
