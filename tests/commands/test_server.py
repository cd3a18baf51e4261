"""A real server process, driven by OpenAI's own client."""

import contextlib
import http.client
import json
import re
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jsonschema
import openai
import pytest
import scipy.special
import transformers

import server_load
from qcompile.serve.listener import StalledClients
from served import Served
from tiny import SCHEMA, random_tokens

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ORIGIN = "http://localhost:3000"
QUESTION = [{"role": "user", "content": "What is an object?"}]
ENDLESS = {"prompt": "The", "max_tokens": 2000, "ignore_eos": True, "temperature": 1}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "A forecast.", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "weather_now"}},
]


@pytest.fixture(scope="module")
def server(tiny_artifact):
    with Served(tiny_artifact, "--threads=1", "--max-queue=16", f"--allow-origin={ORIGIN}/", key="sesame") as served:
        yield served
    assert "Traceback" not in served.notes


def chat(server, messages=QUESTION, **options):
    return server.client.chat.completions.create(model="any", messages=messages, **options)


def status_and_error(connection):
    with connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        return response.status, json.load(response).get("error")


def test_a_chat_answer_is_the_apis(server, tiny):
    settings = {"temperature": 0.9, "top_p": 0.9, "seed": 4, "presence_penalty": 1.0, "frequency_penalty": 0.5}
    expected = tiny.generate(QUESTION, 30, system="Be brief. " * 9, top_k=20, logit_bias={300: 2}, **settings)
    parts = [{"type": "text", "text": "What is"}, {"type": "text", "text": " an object?"}]
    messages = [{"role": "developer", "content": "Be brief. " * 9}, {"role": "user", "content": parts}]
    options = {"max_completion_tokens": 30, "logit_bias": {"300": 2}, "extra_body": {"top_k": 20}, "user": "someone"}
    answer = chat(server, messages, **settings, **options)
    (choice,) = type(answer).model_validate(answer.to_dict()).choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        expected.prompt_tokens,
        len(expected.tokens),
    )
    assert chat(server, messages, max_tokens=1).usage.prompt_tokens_details.cached_tokens > 0


def test_a_stream_joins_to_the_whole_answer(server, tiny):
    options = {"n": 3, "seed": 7, "temperature": 1, "max_tokens": 20, "logprobs": True, "top_logprobs": 2}
    whole = chat(server, **options)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **options)
    for index, choice in enumerate(whole.choices):
        expected = tiny.generate(QUESTION, 20, seed=7 + index, temperature=1, logprobs=2)
        own = [
            type(each).model_validate(each.to_dict()).choices[0] for each in chunks if each.choices[0].index == index
        ]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content == expected.text
        assert own[0].delta.role == "assistant" and own[-1].finish_reason == choice.finish_reason
        assert [one for each in own if each.logprobs for one in each.logprobs.content] == [
            type(own[0].logprobs.content[0])(**each.to_dict()) for each in choice.logprobs.content
        ]
        found = [(each.logprob, [one.logprob for one in each.top_logprobs]) for each in choice.logprobs.content]
        assert found == [(each.logprob, [value for _, value in each.top]) for each in expected.logprobs]
    assert not last.choices and last.usage.total_tokens == whole.usage.total_tokens


def test_completions(server, tiny):
    create, tokens = server.client.completions.create, random_tokens(70)
    texts = [tiny.generate(each, 16, raw=True).text for each in ("The value", "为什么")]
    assert [each.text for each in create(model="any", prompt=["The value", "为什么"], n=2).choices] == [
        text for text in texts for _ in range(2)
    ]
    assert create(model="any", prompt=tokens).choices[0].text == tiny.generate(tokens, 16).text
    streamed = create(model="any", prompt="The value", echo=True, stream=True)
    assert "".join(each.choices[0].text for each in streamed) == "The value" + texts[0]
    (stopped,) = create(model="any", prompt="The value", stop=texts[0][5:8]).choices
    assert (stopped.text, stopped.finish_reason) == (texts[0].partition(texts[0][5:8])[0], "stop")
    (scored,) = create(model="any", prompt="The", logprobs=2, extra_body={"regex": "[a-z ]{12}"}).choices
    assert "".join(scored.logprobs.tokens) == scored.text and len(scored.logprobs.top_logprobs[0]) == 2
    assert scored.logprobs.text_offset[-1] == 12 - len(scored.logprobs.tokens[-1])


def test_an_echoed_prompt_has_its_logprobs(server, tiny):
    tokens = random_tokens(300, 31)
    scores = scipy.special.log_softmax(tiny.logits(tokens), axis=1)
    for new_tokens in (0, 2):  # The second finds the prompt in the prefix cache, and must not take it from there.
        answer = server.client.completions.create(
            model="any", prompt=[tokens, [5]], echo=True, logprobs=1, max_tokens=new_tokens
        )
        found, of_one_token = (choice.logprobs for choice in answer.choices)
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        assert len(found.tokens) == len(found.text_offset) == 300 + new_tokens == len(of_one_token.tokens) + 299
        assert found.token_logprobs[1:300] == pytest.approx(scores[range(299), tokens[1:]], abs=1e-4)
        assert [max(top.values()) for top in found.top_logprobs[1:300]] == pytest.approx(scores[:-1].max(1), abs=1e-4)
    assert answer.usage.prompt_tokens_details.cached_tokens == 299


def test_tokenize_and_detokenize(server, tiny_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)

    def post(path, **body):
        return server.client.post(f"{server.url}{path}", body=body, cast_to=object)

    text = "Why 为什么?"
    plain = tokenizer(text, add_special_tokens=False).input_ids
    assert post("/tokenize", prompt=text)["tokens"] == tokenizer(text).input_ids
    assert post("/tokenize", content=text) == {"tokens": plain, "count": len(plain), "max_model_len": 2048}
    expected = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True).input_ids
    assert post("/tokenize", messages=QUESTION)["tokens"] == expected
    assert post("/detokenize", tokens=plain) == {"prompt": text, "content": text}
    for path, body, cause in [("/tokenize", {}, "give one of"), ("/detokenize", {"tokens": [512]}, "vocabulary")]:
        with pytest.raises(openai.BadRequestError, match=cause):
            post(path, **body)


def test_each_request_gets_a_line_of_log(server):
    usage = chat(server, [{"role": "user", "content": "A secret."}], max_tokens=3).usage
    assert status_and_error(server.send("/a%0Ab", b""))[0] == 404
    server.wait_until(lambda _: "POST /a%0Ab 404" in server.notes)
    facts = f"model=tiny prompt_tokens={usage.prompt_tokens} new_tokens=3"
    assert re.search(rf"^\S+ 127.0.0.1 POST {CHAT} 200 [\d.]+s {facts}$", server.notes, re.MULTILINE)
    assert "secret" not in server.notes


def test_a_response_is_the_chats_answer(server):
    options = {"model": "any", "instructions": "Be brief.", "input": QUESTION[0]["content"], "max_output_tokens": 9}
    expected = chat(server, [{"role": "system", "content": "Be brief."}, *QUESTION], max_tokens=9)
    whole = server.client.responses.create(**options)
    type(whole).model_validate(whole.to_dict())
    assert whole.output_text == expected.choices[0].message.content
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (expected.usage.prompt_tokens, 9)

    events = list(server.client.responses.create(stream=True, **options))
    for event in events:
        type(event).model_validate(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text
    assert (events[0].type, events[-1].response.output_text) == ("response.created", whole.output_text)

    format = {"type": "json_schema", "name": "forecast", "schema": SCHEMA}
    with server.client.responses.stream(model="any", input=QUESTION, text={"format": format}) as stream:
        jsonschema.validate(json.loads(stream.get_final_response().output_text), SCHEMA)


def test_a_responses_calls_go_back_in(server):
    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    named = {"type": "function", "name": "weather"}
    with server.client.responses.stream(model="any", input=QUESTION, tools=tools, tool_choice=named) as stream:
        (call,) = stream.get_final_response().output
    jsonschema.validate(json.loads(call.arguments), SCHEMA)
    items = [*QUESTION, call.to_dict(), {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}]
    answer = server.client.responses.create(model="any", input=items, tools=tools, max_output_tokens=8)

    function = {"name": "weather", "arguments": call.arguments}
    asked = {"role": "assistant", "tool_calls": [{"id": call.call_id, "type": "function", "function": function}]}
    messages = [*QUESTION, asked, {"role": "tool", "tool_call_id": call.call_id, "content": "Rain."}]
    expected = chat(server, messages, tools=TOOLS, max_tokens=8)
    assert answer.usage.input_tokens == expected.usage.prompt_tokens
    assert answer.output_text == expected.choices[0].message.content


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": []}, "input"),
        ({"messages": QUESTION}, "'messages' is not supported"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_a_response_cannot_have(server, change, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.client.responses.create(model="any", input="Why?", extra_body=change)


def test_response_formats(server):
    format = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": SCHEMA, "strict": True}}
    jsonschema.validate(json.loads(chat(server, response_format=format).choices[0].message.content), SCHEMA)
    assert chat(server, response_format={"type": "json_object"}, max_tokens=3).choices[0].message.content[0] == "{"


def test_required_calls_follow_their_schemas_and_go_back_in(server):
    choices = chat(server, tools=TOOLS, tool_choice="required", n=8, temperature=1, seed=0).choices
    calls = [call.function for choice in choices for call in choice.message.tool_calls]
    assert {each.finish_reason for each in choices} == {"tool_calls"} and len(calls) > len(choices)
    assert {call.name for call in calls} == {"weather", "weather_now"}
    for call in calls:
        jsonschema.validate(json.loads(call.arguments), SCHEMA if call.name == "weather" else {"const": {}})

    named = {"type": "function", "function": {"name": "weather"}}
    with server.client.chat.completions.stream(
        model="any", messages=QUESTION, tools=TOOLS, tool_choice=named
    ) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain."}
    assert chat(server, [*QUESTION, message, result], tools=TOOLS, max_tokens=3).choices[0].message.tool_calls is None
    assert "described in the system prompt" in server.notes


def test_clients_get_the_same_text_together_as_alone(server, tiny):
    def answer(seed):
        options = {"prompt": random_tokens(250, seed), "max_tokens": 300, "temperature": 1, "seed": seed}
        return server.client.completions.create(model="any", extra_body={"ignore_eos": True}, **options).choices[0].text

    with ThreadPoolExecutor(8) as clients:
        together = list(clients.map(answer, range(8)))
    alone = [{"prompt": random_tokens(250, seed), "seed": seed} for seed in range(8)]
    assert together == [
        tiny.generate(**each, max_new_tokens=300, temperature=1, ignore_eos=True).text for each in alone
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"audio": {"voice": "a"}}, "'audio' is not supported"),
        ({"reasoning_effort": "some"}, "reasoning_effort cannot be 'some'"),
        ({"settings": {}}, "'settings' is not supported"),
        ({"temperature": "hot"}, "temperature cannot be"),
        ({"top_k": -2}, "top_k cannot be"),
        ({"mirostat": 2}, "'mirostat' is not supported"),
        ({"max_tokens": 3, "n_predict": 4}, "they differ"),
        ({"cache_salt": ""}, "cache_salt cannot be"),
        ({"n": 0}, "$.n"),
        ({"n": 17}, "limit is 16"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"900": 1}}, "outside the model's vocabulary"),
        ({"logit_bias": {"9" * 30: 1}}, "logit_bias"),
        ({"messages": []}, "$.messages"),
        ({"messages": [{"role": "user"}]}, "no content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "only text"),
        ({"messages": [{"role": "user", "content": "name " * 3000}]}, "context of 2048"),
        ({"response_format": {"type": "json_schema"}}, "give json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/no"}}}}, "enforced"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": 3}}}]}, "tools: "),
        (b"{", "JSON object"),
        (b"[]", "JSON object"),
        (b'{"messages": "\xff"}', "UTF-8"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', "JSON object"),
        (b'{"a": ' + b"[" * 100_000, "JSON object"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_get_400_in_openais_shape(server, change, cause):
    body = change if isinstance(change, bytes) else json.dumps({"messages": QUESTION, "stream": True} | change).encode()
    status, error = status_and_error(server.send(CHAT, body))
    assert (status, error["type"]) == (400, "invalid_request_error") and cause in error["message"]
    assert error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"top_k": -1}, {"top_k": 0}),
        ({"top_p": 0}, {"temperature": 0}),
        ({"repeat_penalty": 3}, {"repetition_penalty": 3}),
        ({"max_tokens": -1, "regex": "[a-z]{40}"}, {"max_new_tokens": 99, "regex": "[a-z]{40}"}),
        ({"cache_prompt": True, "keep_alive": "5m", "typical_p": 1.0, "stop": "", "logit_bias": []}, {}),
    ],
    ids=str,
)
def test_what_other_servers_clients_send(server, tiny, theirs, ours):
    answer = chat(server, max_tokens=12, temperature=1, seed=3, extra_body=theirs)
    expected = tiny.generate(QUESTION, **{"max_new_tokens": 12, "temperature": 1, "seed": 3} | ours)
    assert answer.choices[0].message.content == expected.text


def test_an_overflow_has_the_words_that_litellm_looks_for(server):
    with pytest.raises(openai.BadRequestError, match=r"This model.?'s maximum context length is 2048") as caught:
        server.client.completions.create(model="any", prompt=[9] * 2048)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="empty") as caught:
        server.client.completions.create(model="any", prompt=[])
    assert caught.value.code is None


def test_a_salt_hides_a_prompt_from_other_clients(server):
    def cached(salt):
        options = {"prompt": random_tokens(100, 77), "max_tokens": 1, "extra_body": {"cache_salt": salt}}
        return server.client.completions.create(model="any", **options).usage.prompt_tokens_details.cached_tokens

    assert [cached("mine"), cached("yours"), cached("mine")] == [0, 0, 99]
    assert cached(None) < 5  # Other tests' prompts may start alike.


def allowed_origin(server, method, origin):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    headers["Access-Control-Request-Headers"] = "authorization,x-stainless-os"
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request(method, CHAT, headers=headers)
        response = connection.getresponse()
        return response.status, response.getheader("Access-Control-Allow-Origin")


def test_only_pages_from_an_allowed_origin_may_call(server, cli):
    assert allowed_origin(server, "OPTIONS", ORIGIN) == (200, ORIGIN)
    assert allowed_origin(server, "POST", ORIGIN) == (401, ORIGIN)
    assert allowed_origin(server, "OPTIONS", "http://localhost:3001") == (400, None)
    assert "not an origin" in cli("serve", "any", "--allow-origin", "localhost:3000", status=2).stderr


def test_only_a_client_that_reads_nothing_is_dropped():
    sizes = {"stalled": [9] * 4, "slow": [9, 8, 8, 7], "idle": [0] * 4}
    transports = {name: mock.Mock(**{"get_write_buffer_size.side_effect": own}) for name, own in sizes.items()}
    stalled = StalledClients()
    for now in range(4):
        stalled.drop(list(transports.values()), now, patience=3)
    assert [name for name, transport in transports.items() if transport.abort.called] == ["stalled"]


def test_routes_and_the_key(server, tiny_artifact):
    assert server.url.startswith("http://127.0.0.1:")
    assert [each.id for each in server.client.models.list()] == [server.client.models.retrieve("tiny").id]
    assert json.load(urllib.request.urlopen(f"{server.url}/health")) == {"status": "ok"}
    with pytest.raises(openai.NotFoundError, match="POST to /v1/chat"):
        server.client.embeddings.create(model="any", input="a")
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").completions.create(model="any", prompt="a")
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{server.url}/metrics")


def test_a_large_body_gets_413_whether_or_not_it_states_its_length(server):
    assert status_and_error(server.send(CHAT, b"", length=2**20 + 1))[0] == 413
    headers = {"Authorization": f"Bearer {server.key}"}
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", CHAT, iter([b" " * 2**19] * 3), headers)
    assert connection.getresponse().status == 413


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_429_until_its_client_leaves(server, stream):
    before = server.metrics().get("qcompile_tokens_total generated", 0)
    with server.send(COMPLETIONS, json.dumps(ENDLESS | {"n": 16, "stream": stream}).encode()):
        server.wait_until(lambda now: now["qcompile_kv_pages_used"])
        with pytest.raises(openai.RateLimitError):
            chat(server)
    after = server.wait_until(lambda now: not now["qcompile_kv_pages_used"] + now["qcompile_sequences_waiting"])
    assert after.get("qcompile_tokens_total generated", 0) - before < 8 * 2000  # It did not run to its end.
    assert len(chat(server, n=16, max_tokens=1).choices) == 16


def test_a_mixed_load_gets_no_5xx_and_leaks_no_page(server):
    outcomes, _ = server_load.load(server, 150, clients=4)
    assert {kind for kind, _ in outcomes} == set(server_load.KINDS) and not server_load.surprises(outcomes)


def test_sigterm_lets_a_running_request_finish(tiny_artifact):
    with Served(tiny_artifact, "--threads=1") as server:
        options = {"prompt": "The", "max_tokens": 2000, "stream_options": {"include_usage": True}}
        assert allowed_origin(server, "OPTIONS", ORIGIN)[1] is None
        stream = server.client.completions.create(model="any", stream=True, extra_body={"ignore_eos": True}, **options)
        next(stream)
        server.process.terminate()
        assert list(stream)[-1].usage.completion_tokens == 2000
        assert server.process.wait(60) == 0


def test_a_port_in_use_is_reported_before_any_compile(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --host or --port" in refusal("serve", "no-such-model", "--port", taken.getsockname()[1])
