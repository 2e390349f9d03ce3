"""The models that the client's tests call."""

from tests.support.models import DECOUPLED, inp, out
from tests.support.sequences import sequence_batching

DATATYPES = ["BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"]
DATATYPES += ["FP16", "FP32", "FP64", "BYTES"]

ECHO = """
class TritonPythonModel:
    def execute(self, requests):
        return [reply(**{f"{t.name()}_out": t.as_numpy() for t in r.inputs()}) for r in requests]
"""
ARITHMETIC = """
class TritonPythonModel:
    def execute(self, requests):
        a, b = get(requests[0], "A"), get(requests[0], "B")
        return [reply(DIFFERENCE=a - b, SUM=a + b)]
"""
WORDS = """
class TritonPythonModel:
    def execute(self, requests):
        texts = get(requests[0], "TEXT")
        upper = np.array([[text.decode().upper()] for text in texts.flat], object)
        return [reply(UPPER=upper, WORDS=np.array([texts[0, 0].split()] * len(texts), object))]
"""
# Its parameters choose what it does.
PROBE = """
class TritonPythonModel:
    def execute(self, requests):
        [request] = requests
        parameters = json.loads(request.parameters())
        if "fail" in parameters:
            raise ValueError(parameters["fail"])
        if name := parameters.get("hold"):
            print(f"holding {name}.")
            while not request.is_cancelled():
                time.sleep(0.005)
            print(f"cancelled {name}.")
        seen = pb_utils.Tensor("SEEN", np.array([request.parameters()], object))
        return [pb_utils.InferenceResponse([seen], parameters={"cost": 3})]
"""
# Sends each of its input's rows. A negative one is an error; the parameter `hold` keeps it open.
ROWS = """
class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            threading.Thread(target=self.answer, args=[request], daemon=True).start()

    def answer(self, request):
        sender = request.get_response_sender()
        for row in get(request, "X"):
            if row[0] < 0:
                error = pb_utils.TritonError("a row is negative")
                return sender.send(pb_utils.InferenceResponse(error=error), FINAL)
            sender.send(reply(Y=row[None]))
        if name := json.loads(request.parameters()).get("hold"):
            while not sender.is_cancelled():
                time.sleep(0.005)
            sys.stdout.write(f"cancelled {name}.\\n")
        sender.send(flags=FINAL)
"""
SPELL = """
class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for word in get(request, "TEXT")[0, 0].split():
                sender.send(reply(WORD=np.array([[word]], object)))
            sender.send(flags=FINAL)
"""
TOTAL = """
class TritonPythonModel:
    totals = {}

    def execute(self, requests):
        [request] = requests
        key = request.correlation_id()
        if request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
            self.totals[key] = 0
        self.totals[key] = self.totals[key] + get(request, "X")
        return [reply(Y=self.totals[key])]
"""
OPTIONAL = "optional: true"
BATCHED = "max_batch_size: 4\n"


def add_call_models(repository):
    tensors = [inp(t, t, [-1, -1], OPTIONAL) + out(f"{t}_out", t, [-1, -1]) for t in DATATYPES]
    repository.add("echo", ECHO, "".join(tensors))
    repository.add("add_one")
    repository.add("arithmetic", ARITHMETIC, inp("A") + inp("B") + out("SUM") + out("DIFFERENCE"))
    strings = inp("TEXT", "BYTES", [1]) + out("UPPER", "BYTES", [1]) + out("WORDS", "BYTES")
    repository.add("words", WORDS, BATCHED + strings)
    repository.add("probe", PROBE, inp("X") + out("SEEN", "BYTES", [1]))
    oldest = sequence_batching("oldest { max_candidate_sequences: 4 }")
    repository.add("total", TOTAL, "max_batch_size: 1\n" + inp("X") + out("Y") + oldest)


def add_stream_models(repository):
    repository.add("add_one")
    repository.add(
        "rows", ROWS, inp("X", "INT16", [-1, -1]) + out("Y", "INT16", [1, -1]) + DECOUPLED
    )
    vague = inp("X", "INT16", [-1, -1]) + out("Y", "INT16", [-1, -1])
    repository.add("vague_rows", ROWS, vague + DECOUPLED)
    strings = inp("TEXT", "BYTES", [1]) + out("WORD", "BYTES", [1])
    repository.add("spell", SPELL, BATCHED + strings + DECOUPLED)
