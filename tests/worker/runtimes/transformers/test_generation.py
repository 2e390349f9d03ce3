"""Generation agrees with `generate`, and each request is independent of those beside it."""

import contextlib
import json

import grpc
import pytest
from tritonclient.utils import InferenceServerException

from inferlane_protocol.inference_pb2_grpc import GRPCInferenceServiceStub
from tests.support import text_models as tiny
from tests.support import wire
from tests.support.clients import Stream
from tests.support.metrics import counts, metric, statistics
from tests.support.server import eventually
from tests.support.web import Web
from tests.worker.runtimes.transformers.calling import (
    Library,
    add,
    generate,
    generate_all,
    prompt_inputs,
    receive_answers,
)

FAMILIES = {
    "llama": {},
    "qwen2": {"dtype": "bfloat16"},  # so that its weights stay in 16 bits
    "gpt2": {},
    "gpt_neox": {},
    "mistral": {"sliding_window": 6},
    "gemma3_text": {
        "head_dim": 8,
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}
PROMPTS = ["Once upon a time", "", "a", "猫が眠っている。😴", "many words " * 9, "<s>tags</s>"]
GREEDY = {"temperature": 0, "max_tokens": 24}
LONG_CONTEXT = 100_000
ENDLESS = {"max_tokens": None, "ignore_eos": True}
TOKEN_BYTES = 2 * 2 * 2 * 8 * 4  # layers, keys and values, heads, head size, float32
SMALL_CACHE = 700  # tokens
HUGE_TOKEN = "x" * 200_000


def build(repository):
    for family, settings in FAMILIES.items():
        tiny.write_generator(add(repository, family, max_batch_tokens=16), family, **settings)
    penalised = tiny.write_generator(add(repository, "penalised"), template=None)
    saved = {"repetition_penalty": 1.5, "eos_token_id": [2, 40], "top_k": 1, "do_sample": True}
    (penalised / "generation_config.json").write_text(json.dumps(saved))
    tiny.write_generator(add(repository, "long", max_batch_tokens=8), context=LONG_CONTEXT)
    small = add(repository, "small", kv_cache_bytes=SMALL_CACHE * TOKEN_BYTES)
    tiny.write_generator(small, context=1024)
    queue = "dynamic_batching { default_queue_policy { max_queue_size: 1 } }\n"
    single = add(repository, "single", queue, max_running_requests=1)
    tiny.write_generator(single, context=LONG_CONTEXT)
    pair = add(repository, "pair", "instance_group { count: 2 }\n", max_running_requests=1)
    tiny.write_generator(pair, context=LONG_CONTEXT)
    tokenizer = tiny.byte_tokenizer(1024, is_encoder=False)
    tokenizer.add_tokens([HUGE_TOKEN])
    wordy = add(repository, "wordy", max_running_requests=1)
    tiny.write_model(wordy, "AutoModelForCausalLM", "llama", tokenizer)


def library(server, model):
    return Library(server.repository.path / model / "1")


def wait_for_load(server, model, running, waiting):
    def load():
        names = ("inferlane_requests_running", "inferlane_requests_waiting")
        return [metric(server, name, model=model) for name in names]

    eventually(lambda: load() == [running, waiting], f"{running} to run and {waiting} to wait")


@contextlib.contextmanager
def endless_stream(server, model):
    """It has begun on entry, and is cancelled on exit."""
    with Stream(server.client()) as stream:
        stream.send(model, prompt_inputs("go", ENDLESS, stream=True))
        stream.receive()
        yield stream


@pytest.mark.parametrize("model", [*FAMILIES, "penalised"])
def test_a_batch_agrees_with_greedy_generate(server, model):
    # Limits differ, so that requests leave while others run.
    requests = [(prompt, {**GREEDY, "max_tokens": 24 - 3 * n}) for n, prompt in enumerate(PROMPTS)]
    reference = library(server, model)
    expected = [reference.text(prompt, sampling["max_tokens"]) for prompt, sampling in requests]
    assert len(set(expected)) > 1
    assert [answer.text for answer in generate_all(server, model, requests)] == expected
    assert [each.text for each in generate_all(server, model, requests, stream=True)] == expected


def test_the_models_generation_config_gives_the_defaults(server):
    expected = library(server, "penalised").text("Once", 16)  # its top_k of 1 is greedy
    assert generate(server, "penalised", "Once", {}).text == expected
    assert generate(server, "penalised", "Once", {"top_k": 0, "seed": 1}).text != expected


def test_only_a_stream_has_several_pieces(server):
    whole = generate(server, "llama", "Once", GREEDY)
    assert (
        len(whole.pieces) == 1 < len(generate(server, "llama", "Once", GREEDY, stream=True).pieces)
    )
    echoed = generate(server, "llama", "Once", GREEDY, exclude_input_in_output=False)
    assert echoed.text == "Once" + whole.text


def test_it_ends_at_an_end_token_but_not_before_min_tokens(server):
    def ending(**sampling):
        summary = generate(server, "llama", "Once", {**GREEDY, **sampling}).summary
        return summary["finish_reason"], summary["prompt_tokens"], summary["completion_tokens"]

    wants_to_end = {"logit_bias": {"2": 100}}
    assert ending(**wants_to_end) == ("stop", 4, 1)
    assert ending(**wants_to_end, min_tokens=5) == ("stop", 4, 6)
    assert ending(**wants_to_end, ignore_eos=True) == ("length", 4, 24)
    assert ending(logit_bias={"50": 100}, stop_token_ids=[50]) == ("stop", 4, 1)
    assert ending(ignore_eos=True, max_tokens=None) == ("length", 4, tiny.CONTEXT - 4)


@pytest.mark.parametrize("stream", [False, True])
def test_each_request_has_its_own_stop_strings(server, stream):
    letters = {"max_tokens": 40, "seed": 1, "logit_bias": dict.fromkeys(range(67, 93), 100)}
    whole = generate(server, "llama", "Once", letters).text
    stop = whole[10:14]
    requests = [
        ("Once", {**letters, "stop": ["never there", stop]}),
        ("Once", {**letters, "stop": stop, "include_stop_str_in_output": True}),
        ("Once", {**letters, "stop": whole[-2:] + "!"}),
    ]
    answers = generate_all(server, "llama", requests, stream=stream)
    start = whole.index(stop)
    assert [answer.text for answer in answers] == [whole[:start], whole[: start + 4], whole]
    assert [answer.summary["finish_reason"] for answer in answers] == ["stop", "stop", "length"]


def test_a_seed_gives_the_same_answer_alone_and_in_a_batch(server):
    requests = [("Once", {"seed": seed, "top_p": 0.95}) for seed in (1, -1, 2, 1, None, None)]
    texts = [answer.text for answer in generate_all(server, "llama", requests)]
    assert texts[0] == texts[3] == generate(server, "llama", *requests[0]).text
    assert len(set(texts)) == 5


def test_a_chat_goes_through_the_template(server):
    messages = json.dumps([{"role": "user", "content": "Hello"}])
    got = generate(server, "llama", messages, GREEDY, apply_chat_template=True)
    assert got.text == library(server, "llama").text("<s>user: Hello</s><s>assistant: ", 24)


def test_the_generate_route_takes_its_keys_as_sampling_parameters(server):
    body = {"text_input": "Once", "id": "7", "parameters": {"stream": False, "max_tokens": "24"}}
    reply = Web(server.http_address).post("/v2/models/llama/generate", body | {"temperature": 0})
    assert reply.json()["text_output"] == library(server, "llama").text("Once", 24)


@pytest.mark.parametrize(
    ("model", "prompt", "sampling", "message"),
    [
        ("llama", "x" * 128, {}, "has 128 tokens, .* context of 128 tokens"),
        ("llama", "x" * 20_000_000, {}, r"has over \d+ tokens"),
        ("llama", "x" * 120, {"max_tokens": 9}, "max_tokens can be at most 8"),
        ("small", "x" * 800, {}, "700 tokens that inferlane.kv_cache_bytes allows"),
        ("llama", "x", {"min_tokens": 17}, "'min_tokens' is 17, but max_tokens is only 16"),
        ("llama", "x", {"temprature": 0}, "not supported; did you mean 'temperature'"),
        ("llama", "x", {"temperature": -1}, "'temperature' must be a number from 0 to 100"),
        ("llama", "x", {"top_p": float("nan")}, "'top_p' must be a number from 0 to 1, got NaN"),
        ("llama", "x", {"max_tokens": 1.5}, "'max_tokens' must be a whole number of at least 1"),
        ("llama", "x", {"seed": True}, "'seed' must be a whole number"),
        ("llama", "x", {"stop": [""]}, "'stop' must be up to 64 texts"),
        ("llama", "x", {"logit_bias": {"259": 1}}, "token ids below 259"),
        ("llama", "x", {"n": 2}, "'n' must be 1"),
        ("llama", "x", [], "'sampling_parameters' must be a JSON object"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_refused_with_its_cause(server, model, prompt, sampling, message):
    with pytest.raises(InferenceServerException, match=message):
        generate(server, model, prompt, sampling)


@pytest.mark.parametrize(
    ("model", "chat", "message"),
    [
        ("llama", "Hello", "'text_input' must be JSON"),
        ("llama", '[{"role": "user"}]', "each with the texts 'role' and 'content'"),
        ("llama", r'[{"role": "user", "content": "\ud800"}]', "surrogates not allowed"),
        ("penalised", '[{"role": "user", "content": "Hello"}]', "has no chat template"),
    ],
)
def test_a_bad_chat_is_refused_with_its_cause(server, model, chat, message):
    with pytest.raises(InferenceServerException, match=message):
        generate(server, model, chat, {}, apply_chat_template=True)


def test_a_request_joins_a_running_batch_and_a_cancelled_one_leaves_it(server):
    with endless_stream(server, "long"):
        assert generate(server, "long", "Once", GREEDY).text == library(server, "long").text(
            "Once", 24
        )
        wait_for_load(server, "long", 1, 0)
        assert metric(server, "inferlane_kv_cache_used_bytes", model="long") > 0
    eventually(lambda: metric(server, "inferlane_kv_cache_used_bytes", model="long") == 0)
    wait_for_load(server, "long", 0, 0)


def test_a_short_request_passes_a_long_prompt(server):
    with Stream(server.client()) as stream:
        stream.send("long", prompt_inputs("x" * 2000, {"max_tokens": 1}), request_id="long")
        stream.send("long", prompt_inputs("Once upon a time", GREEDY), request_id="short")
        assert list(receive_answers(stream, 2)) == ["short", "long"]


@pytest.mark.slow
def test_requests_that_outgrow_the_cache_take_turns_with_the_same_answers(server):
    # Two fit at first, and then only one.
    requests = [(prompt, {**GREEDY, "max_tokens": 400, "min_tokens": 400}) for prompt in "abc"]
    reference = library(server, "small")
    expected = [reference.text(prompt, 400, min_new_tokens=400) for prompt in "abc"]
    assert [each.text for each in generate_all(server, "small", requests, stream=True)] == expected


def test_past_the_limit_requests_wait_and_past_the_queues_bound_they_are_refused(server, client):
    with Stream(server.client()) as waiting, Stream(server.client()) as cancelled:
        with endless_stream(server, "single"):
            # The worker takes the next request only once it has reported this one's batch done.
            eventually(lambda: statistics(client, "single").execution_count)
            cancelled.send("single", prompt_inputs("a", ENDLESS))  # it waits in the worker
            wait_for_load(server, "single", 1, 1)
            waiting.send("single", prompt_inputs("Once", GREEDY))
            wait_for_load(server, "single", 1, 2)
            with pytest.raises(InferenceServerException, match="Exceeds maximum queue size"):
                generate(server, "single", "Once", GREEDY)
            cancelled.__exit__()
            wait_for_load(server, "single", 1, 1)
        assert receive_answers(waiting, 1)[""].text == library(server, "single").text("Once", 24)


def test_a_request_goes_to_the_instance_that_has_room(server):
    with endless_stream(server, "pair"):
        texts = {generate(server, "pair", "Once", GREEDY).text for _ in range(3)}
    assert texts == {library(server, "pair").text("Once", 24)}


def test_a_client_that_does_not_read_holds_up_nobody_and_loses_nothing(server):
    sampling = {"max_tokens": 150, "logit_bias": {"259": 100}}  # 30 MB, past every buffer
    options = [("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0)]
    with (
        grpc.insecure_channel(server.address, options) as channel,
        wire.OpenStream(GRPCInferenceServiceStub(channel)) as slow,
    ):
        slow.send(wire.request("wordy", prompt_inputs("a", sampling, stream=True)))
        slow.half_close()
        eventually(lambda: metric(server, "inferlane_generation_tokens_total", model="wordy"))
        # The model runs one request at a time, so the unread one must have left the batch.
        assert generate(server, "wordy", "a", {"logit_bias": {"67": 100}}).text == "a" * 16
        assert counts(server.client(), "wordy")["success"] == 1
        pieces = [wire.values(each.infer_response)["text_output"][0] for each in slow]
    assert b"".join(pieces) == HUGE_TOKEN.encode() * 150


def test_tokens_and_their_times_are_counted(server):
    def totals():
        names = ["prompt_tokens_total", "generation_tokens_total", "padding_tokens_total"]
        names += ["time_to_first_token_seconds_count", "inter_token_latency_seconds_count"]
        return [metric(server, f"inferlane_{name}", model="gpt2") for name in names]

    before = totals()
    generate_all(server, "gpt2", [(text, {"min_tokens": 16}) for text in ("abc", "x" * 40)])
    assert [a - b for a, b in zip(totals(), before, strict=True)] == [43, 32, 0, 2, 30]
