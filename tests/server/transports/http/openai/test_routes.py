"""The OpenAI routes. They are in one file so that they share a server, which is slow to start."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.server.transports.http.openai.serving import (
    BEARER,
    FLOOD,
    HELLO,
    LONG_TOKEN,
    OLD_ROUTE,
    ORIGIN,
    connect,
    error_of,
    get,
    metric,
    post,
    refused,
    unread,
)
from tests.support.server import eventually
from tests.support.text_models import CONTEXT, HIDDEN
from tests.support.web import Web, tensor

pytestmark = OLD_ROUTE

GREEDY = {"model": "chat", "temperature": 0, "extra_body": {"ignore_eos": True}}
RENDERED = "<s>user: Hello</s><s>assistant: "
RENDERED_TOKENS = len("user: Helloassistant: ") + 3
PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank")
TEXTS = ["a longer text than most", "", "猫が好き 🐈", "x" * 1000, "short"]


# What the routes share: the models' names, tokens, limits and the form of errors.


def test_the_text_models_are_listed_beside_kserves_fields(server, sdk):
    assert [model.id for model in sdk.models.list()] == ["chat", "embedder", "flood", "ranker"]
    assert get(server, "/v1/models").json()["models"] == []
    model = sdk.models.retrieve("chat")
    assert (model.id, model.object, model.name, model.ready) == ("chat", "model", "chat", True)
    assert get(server, "/v1/models/add_one").json() == {"name": "add_one", "ready": True}


def test_the_probe_of_a_model_needs_no_token_and_lists_no_models(server):
    error = error_of(Web(server.http_address).get("/v1/models/none"), 404)
    assert (error["code"], "embedder" in error["message"]) == ("model_not_found", False)


def test_an_unknown_model_gets_the_names_that_there_are(sdk):
    create = sdk.chat.completions.create
    error = refused(create, openai.NotFoundError, model="gpt-4o", messages=HELLO)
    assert (error.code, error.param) == ("model_not_found", "model")
    assert error.body["message"].endswith("are: chat, flood")
    error = refused(create, openai.NotFoundError, model="some-owner/chat", messages=HELLO)
    assert "did you mean 'chat'?" in error.message


@pytest.mark.parametrize(
    ("model", "route"), [("chat", "/v1/chat/completions"), ("add_one", "/v2/models/add_one")]
)
def test_a_model_of_another_task_gets_its_route(sdk, model, route):
    error = refused(sdk.embeddings.create, model=model, input="a")
    assert (error.param, route in error.message) == ("model", True)


def test_the_api_key_is_the_servers_token(server):
    with connect(server, "wrong") as sdk:
        assert refused(sdk.models.list, openai.AuthenticationError).code == "invalid_api_key"
    for path in PATHS:
        reply = Web(server.http_address).post(path, {})
        assert error_of(reply, 401)["type"] == "authentication_error"
        assert reply.headers["WWW-Authenticate"] == "Bearer"


@pytest.mark.parametrize("path", PATHS)
def test_mistakes_in_http_and_json_have_openais_form(server, path):
    for body in (b"", b"{", b"[]", b"\xff", b"[" * 100_000):
        error_of(post(server, path, body), 400)
    assert error_of(post(server, path, {"\ud800": 1}), 400)["param"] == "\\ud800"
    error_of(post(server, path, b"", **{"Content-Length": 5 << 20}), 413)
    error_of(post(server, path, b"{}", **{"Content-Encoding": "br"}), 415)
    reply = get(server, path)
    assert (error_of(reply, 405)["code"], reply.headers["Allow"]) == (None, "POST")


def test_a_body_as_an_editor_saves_it(server):
    body = json.dumps({"model": "embedder", "input": "é"}, ensure_ascii=False, indent=1)
    saved = body.replace("\n", "\r\n").encode("utf-8-sig")
    answers = [post(server, "/v1/embeddings/", data).json() for data in (body.encode(), saved)]
    assert answers[0]["data"] == answers[1]["data"]


def test_openais_other_routes_are_told_which_there_are(sdk):
    error = refused(sdk.responses.create, openai.NotFoundError, model="chat", input="a")
    assert (error.code, "/v1/chat/completions" in error.message) == ("unknown_url", True)


def test_other_routes_keep_their_own_errors(server):
    for path in ("/v2/models/none/infer", "/v1/models/chat:predict", "/nothing"):
        assert isinstance(post(server, path, {}).json()["error"], str)


def test_a_page_may_call_and_read_errors(server):
    web, origin = Web(server.http_address), {"Origin": ORIGIN}
    asking = origin | {"Access-Control-Request-Method": "POST"}
    replies = [web.call("OPTIONS", PATHS[0], None, asking), web.post(PATHS[0], {}, origin | BEARER)]
    assert [(reply.status, reply.headers["Access-Control-Allow-Origin"]) for reply in replies] == [
        (204, ORIGIN),
        (400, ORIGIN),
    ]


# Embeddings and reranking.


def alone(server, model, parameters=None, **texts):
    """The row that the v2 route gives."""
    inputs = [tensor(name, "BYTES", [1, 1], [text]) for name, text in texts.items()]
    body = {"inputs": inputs, "parameters": parameters or {}}
    [row] = post(server, f"/v2/models/{model}/infer", body).data().values()
    return row


def vectors(made):
    assert [item.index for item in made.data] == list(range(len(made.data)))
    return [item.embedding for item in made.data]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": HIDDEN}])
def test_each_text_gets_its_own_embedding(server, sdk, options):
    made = sdk.embeddings.create(model="embedder", input=TEXTS, **options)
    assert_close(vectors(made), [alone(server, "embedder", TEXT=text) for text in TEXTS])
    tokens = sum(min(len(text.encode()) + 2, CONTEXT) for text in TEXTS)
    assert (made.model, made.usage.prompt_tokens) == ("embedder", tokens)
    assert made.usage.total_tokens == tokens


def test_one_string_as_base64_and_by_default_as_numbers(server, sdk):
    expected = alone(server, "embedder", TEXT="")
    [text] = vectors(sdk.embeddings.create(model="embedder", input="", encoding_format="base64"))
    assert_close(np.frombuffer(base64.b64decode(text), "<f4"), expected)
    [item] = post(server, "/v1/embeddings", {"model": "embedder", "input": ""}).json()["data"]
    assert_close(item["embedding"], expected)


def test_a_prompt_reaches_the_model(server, sdk):
    made = sdk.embeddings.create(model="embedder", input="a", extra_body={"prompt": "query: "})
    assert_close(vectors(made), [alone(server, "embedder", TEXT="query: a")])


def test_a_long_list_goes_in_small_requests_a_few_at_a_time(server, sdk):
    def count(name):
        return metric(server, name, "embedder")

    kinds = [f"{n} " * (n * 7 % 11 + 1) for n in range(13)]
    texts = [kinds[n % len(kinds)] for n in range(2048)]
    before, held = count("nv_inference_request_success"), []
    with ThreadPoolExecutor() as threads:
        create = sdk.embeddings.create
        call = threads.submit(create, model="embedder", input=texts, encoding_format="float")
        eventually(lambda: held.append(count("inferlane_requests_waiting")) or call.done())
    assert max(held) <= 4
    assert count("nv_inference_request_success") - before == 2048 / 32
    expected = {text: alone(server, "embedder", TEXT=text) for text in kinds}
    assert_close(vectors(call.result()), [expected[text] for text in texts])


def test_a_large_body_is_read_by_the_helper_process_with_the_same_errors(server, sdk):
    asked = {"model": "embedder", "input": ["a", "b"], "user": "x" * (2 << 20)}
    expected = [alone(server, "embedder", TEXT=text) for text in "ab"]
    assert_close(vectors(sdk.embeddings.create(**asked)), expected)
    assert server.json_helpers()
    error = refused(sdk.embeddings.create, **asked, extra_body={"dimension": 3})
    assert (error.param, error.code) == ("dimension", "unknown_parameter")
    assert "did you mean 'dimensions'" in error.message


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"input": []}, "input"),
        ({"input": ["a"] * 2049}, "input"),
        ({"input": [1, 2]}, "input"),
        ({"input": [[1, 2]]}, "input"),
        ({"input": ["a", None]}, "input[1]"),
        ({"input": ["a", "\ud800"]}, "input[1]"),
        ({"dimensions": HIDDEN // 2}, "dimensions"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"prompt_name": "none"}, "prompt_name"),
        ({"prompt": "a" * (65 << 10)}, "prompt"),
        ({"model": None}, "model"),
    ],
)
def test_embeddings_name_what_they_refuse(server, options, param):
    reply = post(server, "/v1/embeddings", {"model": "embedder", "input": "a", **options})
    assert error_of(reply, 400)["param"] == param


def rerank(server, **options):
    body = {"model": "ranker", "query": "cats", "documents": TEXTS, **options}
    return post(server, "/v1/rerank", body)


def test_documents_are_ranked_by_the_models_scores(server):
    scores = [alone(server, "ranker", QUERY="cats", DOCUMENT=text)[0] for text in TEXTS]
    order = list(np.argsort(scores)[::-1])
    answer = rerank(server).json()
    results = answer["results"]
    assert [result["index"] for result in results] == order
    assert [result["document"] for result in results] == [{"text": TEXTS[n]} for n in order]
    assert_close([result["relevance_score"] for result in results], sorted(scores, reverse=True))
    assert answer["usage"]["total_tokens"] == sum(min(len(t.encode()) + 7, CONTEXT) for t in TEXTS)

    best = rerank(server, top_n=2, return_documents=False).json()["results"]
    assert [(list(each), each["index"]) for each in best] == [
        (["index", "relevance_score"], index) for index in order[:2]
    ]
    objects = [{"text": text, "id": n} for n, text in enumerate(TEXTS)]
    results = rerank(server, documents=objects, top_n=99).json()["results"]
    assert [result["document"] for result in results] == [objects[n] for n in order]


def test_a_list_keeps_within_the_models_batch_size_and_queue(server):
    before = metric(server, "nv_inference_request_success", "ranker")
    results = rerank(server, documents=[str(n) for n in range(80)]).json()["results"]
    assert sorted(result["index"] for result in results) == list(range(80))
    assert metric(server, "nv_inference_request_success", "ranker") - before == 80 / 8


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"query": None}, "query"),
        ({"query": "\udfff"}, "query"),
        ({"query": "a" * (1 << 18), "documents": ["a"] * 2048}, "query"),
        ({"documents": []}, "documents"),
        ({"documents": "a"}, "documents"),
        ({"documents": [{"title": "a"}]}, "documents[0].text"),
        ({"documents": [{"text": "a", "image": "data:,"}]}, "documents[0].image"),
        ({"top_n": 0}, "top_n"),
        ({"rank_fields": ["title"]}, "rank_fields"),
        ({"max_chunks_per_doc": 10}, "max_chunks_per_doc"),
    ],
)
def test_rerank_names_what_it_refuses(server, options, param):
    assert error_of(rerank(server, **options), 400)["param"] == param


# Completions and chat.


def generated(server, prompt, **sampling):
    """What the v2 route gives."""
    sampling = json.dumps({"temperature": 0, "ignore_eos": True, **sampling})
    body = {"text_input": prompt, "sampling_parameters": sampling}
    return post(server, "/v2/models/chat/generate", body).json()["text_output"]


def counts(usage):
    return usage.prompt_tokens, usage.completion_tokens, usage.total_tokens


def test_a_completion_is_the_models_text_and_has_16_tokens(server, sdk):
    made = sdk.completions.create(prompt="Once", **GREEDY)
    [choice] = made.choices
    assert (choice.text, choice.finish_reason) == (generated(server, "Once"), "length")
    assert (made.object, made.model, counts(made.usage)) == ("text_completion", "chat", (4, 16, 20))


def test_chat_uses_the_template_and_runs_to_the_end_of_the_context(server, sdk):
    made = sdk.chat.completions.create(messages=HELLO, **GREEDY)
    openai.types.chat.ChatCompletion.model_validate(made.to_dict())
    room = CONTEXT - RENDERED_TOKENS
    assert made.choices[0].message.content == generated(server, RENDERED, max_tokens=room)
    assert counts(made.usage) == (RENDERED_TOKENS, room, CONTEXT)


def test_parts_roles_and_a_message_that_is_sent_back(server, sdk):
    said = sdk.chat.completions.create(messages=HELLO, max_tokens=1, **GREEDY).choices[0].message
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "é"}]
    messages = [
        {"role": "developer", "content": parts},
        said.model_dump() | {"content": "b"},
        {"role": "user", "content": "Hello", "name": "ann"},
    ]
    made = sdk.chat.completions.create(messages=messages, max_completion_tokens=9, **GREEDY)
    prompt = f"<s>system: a\né</s><s>assistant: b</s>{RENDERED}"
    assert made.choices[0].message.content == generated(server, prompt, max_tokens=9)


def test_a_chat_stream_adds_up_to_the_whole_answer(sdk):
    asked = {"messages": HELLO, "max_tokens": 30, **GREEDY}
    whole = sdk.chat.completions.create(**asked)
    usage = {"include_usage": True}
    *chunks, last = sdk.chat.completions.create(**asked, stream=True, stream_options=usage)
    for chunk in (*chunks, last):
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    choices = [chunk.choices[0] for chunk in chunks]
    assert len(choices) > 3
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * len(choices[1:])
    assert [choice.finish_reason for choice in choices] == [None] * len(choices[1:]) + ["length"]
    assert "".join(c.delta.content or "" for c in choices) == whole.choices[0].message.content
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {(c.id, c.created, c.usage) for c in chunks} == {(last.id, last.created, None)}


def test_a_stream_on_the_wire(server):
    body = {"model": "chat", "prompt": "a", "stream": True}
    reply = post(server, "/v1/completions", body, Origin=ORIGIN)
    assert reply.headers["Content-Type"].startswith("text/event-stream")
    assert reply.headers["Access-Control-Allow-Origin"] == ORIGIN
    assert reply.body.endswith(b"}\n\ndata: [DONE]\n\n")
    events = reply._replace(body=reply.body.removesuffix(b"data: [DONE]\n\n")).events()
    assert {(event["object"], "usage" in event) for event in events} == {("text_completion", False)}


def test_a_stop_string_ends_the_text(sdk):
    letters = {str(token): 100 for token in range(67, 93)}
    asked = {"prompt": "Once", "logit_bias": letters, **GREEDY}
    text = sdk.completions.create(**asked).choices[0].text
    [choice] = sdk.completions.create(**asked, stop=[text[5:8]]).choices
    assert text.isalpha()
    assert (choice.text, choice.finish_reason) == (text.partition(text[5:8])[0], "stop")


def test_each_prompt_has_n_choices_in_order(server, sdk):
    prompts = ["One", "Another"]
    expected = [generated(server, prompt) for prompt in prompts for _ in range(2)]
    made = sdk.completions.create(prompt=prompts, n=2, **GREEDY)
    assert [(choice.index, choice.text) for choice in made.choices] == list(enumerate(expected))
    assert counts(made.usage) == (10, 64, 74)
    streamed = [""] * 4
    for chunk in sdk.completions.create(prompt=prompts, n=2, stream=True, **GREEDY):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


def test_with_a_seed_each_choice_has_its_own(sdk):
    def sample(seed, n):
        asked = {**GREEDY, "temperature": 1, "seed": seed, "n": n}
        return [choice.text for choice in sdk.completions.create(prompt="a", **asked).choices]

    texts = sample(0, 3)
    assert sample(0.0, 3.0) == texts
    assert (sample(0, 3), sample(0, 1)) == (texts, texts[:1])
    assert len({*texts, *sample(1, 3), *sample((1 << 63) - 1, 3)}) == 9


def test_vllms_options_reach_the_model(server, sdk):
    extra = {"top_k": 1, "repetition_penalty": 1.9, "min_tokens": 40, "min_p": 0.1}
    made = sdk.completions.create(
        model="chat", prompt="a", temperature=1, max_tokens=40, extra_body=extra
    )
    assert made.choices[0].text == generated(server, "a", max_tokens=40, ignore_eos=False, **extra)
    assert made.choices[0].text != generated(server, "a", max_tokens=40)


def test_options_that_ask_for_nothing_are_accepted(sdk):
    neutral = {"n": 1, "tools": [], "tool_choice": "auto", "logprobs": False, "stop": None}
    neutral |= {"response_format": {"type": "text"}, "top_logprobs": 0, "logit_bias": {}}
    neutral |= {"user": "ann", "metadata": {"a": "b"}, "store": True, "reasoning_effort": None}
    plain, made = (
        sdk.chat.completions.create(messages=HELLO, max_tokens=5, **GREEDY, **options)
        for options in ({}, neutral)
    )
    assert made.choices == plain.choices


IMAGE = {"image_url": {"url": "data:,"}, "type": "image_url"}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TOO_LONG = "a" * (CONTEXT + 1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"logprobs": True}, "logprobs"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"prompt": "a"}, "prompt"),
        ({"stream_options": {"usage": True}}, "stream_options.usage"),
        ({"n": 0}, "n"),
        ({"n": 1.5}, "n"),
        ({"n": True}, "n"),
        ({"n": 129}, "n"),
        ({"seed": "1"}, "seed"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hello"]}, "messages[0]"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "assistant", "tool_calls": [CALL]}]}, "messages[0].tool_calls"),
        # The worker refuses these.
        ({"temperature": -1}, "temperature"),
        ({"top_p": "high"}, "top_p"),
        ({"max_tokens": CONTEXT}, "max_tokens"),
        ({"max_completion_tokens": CONTEXT}, "max_completion_tokens"),
        ({"messages": [{"role": "user", "content": TOO_LONG}]}, "messages"),
    ],
)
def test_chat_names_what_it_refuses(sdk, options, param, stream):
    create = sdk.chat.completions.create
    error = refused(create, model="chat", messages=HELLO, stream=stream, extra_body=options)
    assert (error.param, error.type) == (param, "invalid_request_error")
    assert "text_input" not in error.message


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "param", "code"),
    [
        ({"echo": True}, "echo", "unsupported_parameter"),
        ({"suffix": "a"}, "suffix", "unsupported_parameter"),
        ({"best_of": 2}, "best_of", "unsupported_parameter"),
        ({"logprobs": 0}, "logprobs", "unsupported_parameter"),
        ({"prompt": [1, 2]}, "prompt", "unsupported_parameter"),
        ({"prompt": [[1, 2]]}, "prompt", "unsupported_parameter"),
        ({"prompt": ["a", 2]}, "prompt[1]", "invalid_type"),
        ({"prompt": ["a"] * 65, "n": 2}, "n", None),
        ({"prompt": TOO_LONG}, "prompt", "context_length_exceeded"),
        ({"prompt": ["a", "b", TOO_LONG]}, "prompt", "context_length_exceeded"),
        ({"max_tokens": CONTEXT}, "max_tokens", "context_length_exceeded"),
    ],
)
def test_completions_name_what_they_refuse(sdk, options, param, code, stream):
    create = sdk.completions.create
    error = refused(create, model="chat", prompt="a", stream=stream, extra_body=options)
    assert (error.param, error.code) == (param, code)


def test_chat_needs_a_template(sdk):
    error = refused(sdk.chat.completions.create, model="flood", messages=HELLO)
    assert "chat template" in error.message


def wait_until_running(server, count):
    eventually(lambda: metric(server, "inferlane_requests_running", "flood") == count)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_every_choice(server, stream):
    request_id = f"leaves-{stream}"
    with unread(server, FLOOD | {"n": 3, "stream": stream}, **{"x-request-id": request_id}):
        wait_until_running(server, 3)
    server.wait_for_log(f"request '{request_id}': CANCELLED", count=3)
    wait_until_running(server, 0)


@pytest.mark.slow
def test_what_a_slow_reader_has_no_room_for_waits_in_the_worker(server, sdk):
    def tokens():
        return metric(server, "inferlane_generation_tokens_total", "flood")

    # The last step of an earlier test's cancelled requests is counted before this is answered.
    sdk.completions.create(**FLOOD | {"max_tokens": 1})
    before, count = tokens(), 800
    with unread(server, FLOOD | {"stream": True, "max_tokens": count}) as connection:
        response = connection.getresponse()
        eventually(lambda: tokens() == before + count)
        assert sdk.completions.create(**FLOOD | {"max_tokens": 1}).choices[0].text == LONG_TOKEN
        events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    sizes = [len(event["choices"][0]["text"]) / len(LONG_TOKEN) for event in events]
    assert sum(sizes) == count
    assert max(sizes) > 50  # the worker joins the tokens that it may not send yet


def test_a_full_queue_is_a_429_and_the_accepted_choices_are_cancelled(server, sdk):
    headers = {"x-request-id": "full"}
    create = sdk.completions.create
    error = refused(create, openai.RateLimitError, **FLOOD, n=50, extra_headers=headers)
    assert (error.code, "max_queue_bytes" in error.message) == ("rate_limit_exceeded", True)
    server.wait_for_log("request 'full': CANCELLED")
    assert create(**FLOOD | {"max_tokens": 1}).usage.completion_tokens == 1
