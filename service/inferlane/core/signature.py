"""What a runtime reports about a model, beyond what a config can say."""

from typing import NamedTuple

SIGNATURE_KEY = "inferlane_signature"  # beside the fields of a completed config

# A call to one of a model's own HTTP routes is an ordinary request. Its one input is the body, and
# its metadata starts with the method and the path, under names that no client can send.
BODY, METHOD, PATH = "body", ":method", ":path"
# The parameters of the first response hold the rest of the HTTP answer.
STATUS, HEADERS, ERROR_BODY = "status", "headers", "error_body"


class Signature(NamedTuple):
    """The defaults describe a model that is exactly what its config says."""

    # With these, the config's inputs or outputs are only published, and not enforced.
    takes_any_input: bool = False
    gives_any_output: bool = False
    reads_metadata: bool = False
    reads_tensor_parameters: bool = False

    task: str = ""  # of a text model; see `core/text_models.py`

    routes: tuple[tuple[str, str], ...] = ()  # the method and path of its own HTTP routes
    health_path: str = ""
    alias: str = ""  # another name that it answers to
    siblings: tuple[str, ...] = ()  # the names or paths of all the models in its file

    # Without max_batch_size, requests of any shapes may share a batch, and each counts as one.
    batches_whole_requests: bool = False
    max_batch: int = 1
    batch_delay: float = 0.0

    # Its placement, if the config has no instance_group.
    workers: int = 1  # on each device
    gpus: tuple[int, ...] | None = None  # empty for all of them; None for the CPU
