"""Reasoning and tool calls in each family's syntax, through OpenAI's client. A scripted model writes them."""

import json

import jsonschema
import msgspec
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

from chat_syntaxes import END, SYNTAXES, TURN, ScriptedServer, Syntax
from qcompile.runtime.artifact.manifest import read_manifest
from qcompile.runtime.engine.job_maker import JobMaker
from qcompile.runtime.model import Stream
from qcompile.runtime.text.answers import AnswerReader
from qcompile.runtime.text.chat_template import TOOL_TEMPLATE
from qcompile.runtime.text.thinking import Thinking
from qcompile.serve import protocol
from qcompile.serve.planner import Planner
from qcompile.serve.tools.formats import new_call
from qcompile.serve.tools.plain_words import in_plain_words
from tiny import CHAT_TEMPLATE, SCHEMA

QUESTION = [{"role": "user", "content": "Rain?"}]
THOUGHT = 'Ask <tool_call> or {"a": 1}?\n\nStop. Zoë knows.'
NOTE = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "zip": {"type": "string"},
        "urgent": {"type": "boolean"},
        "size": {"type": ["number", "null"]},
        "extra": {"type": "object"},
    },
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "weather_note", "parameters": NOTE}},
    {"type": "function", "function": {"name": "time"}},
]
CALLS = [
    ("weather", {"unit": "°C", "days": [1, 22], "city": "Oslo"}),  # Not in the schema's order.
    (
        "weather_note",
        {"size": -2.5, "zip": "150", "text": 'a "b",\n{c}: <d>', "urgent": True, "extra": {"k": [1, "v"]}},
    ),
    ("time", {}),
]
THINKERS = [name for name, syntax in SYNTAXES.items() if syntax.thought]
AS_JSON = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
TRIP = '{"city": "Oslo", "days": [3]}'


@pytest.fixture(scope="module")
def server_of(tiny_artifact, tmp_path_factory):
    servers = {}

    def server(name):
        if name not in servers:
            servers[name] = ScriptedServer.of(tiny_artifact, tmp_path_factory.mktemp("chat"), SYNTAXES[name])
        servers[name].scripts.clear()
        return servers[name]

    return server


def write(server, text="", thought=None, calls=()):
    """Have the model write an answer as its template would. A job that has the start of it writes the rest."""
    message = {"role": "assistant", "content": text, "reasoning_content": thought}
    message["tool_calls"] = [new_call(*call) for call in calls]
    whole = server.jobs.encoder.template.render([message], is_open=False).partition(TURN)[2]

    def rest(prompt):
        written = prompt.partition(TURN)[2]
        assert whole.startswith(written)
        return whole.removeprefix(written)

    server.scripts += [rest, rest]


def answer(server, *, stream, **options):
    """Return an answer's reasoning, text, calls and finish reason."""
    reply = server.client.chat.completions.create(model="any", messages=QUESTION, stream=stream, **options)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    parts = [choice.delta if stream else choice.message for choice in choices]
    calls = [call.function for part in parts for call in part.tool_calls or ()]
    return (
        "".join(getattr(part, "reasoning_content", "") for part in parts),
        "".join(part.content or "" for part in parts),
        [(call.name, json.loads(call.arguments)) for call in calls],
        choices[-1].finish_reason,
    )


@pytest.mark.parametrize(("tool_choice", "stream"), [("auto", True), ("required", False)])
@pytest.mark.parametrize("name", SYNTAXES)
def test_what_the_template_would_write_is_read_as_calls(server_of, name, tool_choice, stream):
    syntax = SYNTAXES[name]
    thought = THOUGHT if syntax.thought else ""
    text = "One moment." if tool_choice == "auto" and name != "harmony" else ""
    for calls in [[call] for call in CALLS] if syntax.between_calls is None else [CALLS]:
        write(server := server_of(name), text, thought, calls)
        found = answer(server, stream=stream, tools=TOOLS, tool_choice=tool_choice)
        assert found == (thought, text, calls, "tool_calls")


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_random_model_keeps_to_the_schema(server_of, name):
    options = {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 1500}
    orders = set()
    for _ in range(6):
        *_, calls, reason = answer(server_of(name), stream=False, **options)
        if reason != "length":  # It may think for ever.
            ((_, arguments),) = calls
            jsonschema.validate(arguments, SCHEMA)
            orders.add(tuple(arguments))
    assert len(orders) > 1 or name in ("qwen3.5", "harmony")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", THINKERS)
def test_stop_strings_and_formats_leave_the_reasoning_alone(server_of, name, stream):
    write(server := server_of(name), "Yes. Stop. No.", THOUGHT)
    assert answer(server, stream=stream, tools=TOOLS, stop="Stop") == (THOUGHT, "Yes. ", [], "stop")
    write(server := server_of(name), TRIP, THOUGHT)
    assert answer(server, stream=stream, response_format=AS_JSON) == (THOUGHT, TRIP, [], "stop")
    write(server := server_of(name), "Not JSON", THOUGHT)
    reasoning, text, _, _ = answer(server, stream=stream, response_format=AS_JSON, max_tokens=120)
    assert reasoning == THOUGHT and text.startswith('{"city"')


@pytest.mark.parametrize("name", SYNTAXES)
def test_an_answer_with_a_format_may_be_a_call_instead(server_of, name):
    thought = THOUGHT if SYNTAXES[name].thought else ""
    options = {"stream": True, "tools": TOOLS, "response_format": AS_JSON}
    write(server := server_of(name), TRIP, thought)
    assert answer(server, **options) == (thought, TRIP, [], "stop")
    write(server := server_of(name), "", thought, CALLS[:1])
    assert answer(server, **options) == (thought, "", CALLS[:1], "tool_calls")


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}])
def test_harmony_as_gpt_oss_writes_it(server_of, options):
    """It names the channel before the tool, unlike its template, and may first say something on that channel."""
    said = "" if options else "Looking."
    preamble = f"<|channel|>commentary<|message|>{said}<|end|>{TURN}" if said else ""
    start = f"<|channel|>analysis<|message|>Hm.<|end|>{TURN}{preamble}"
    server = server_of("harmony")
    server.scripts += [f"{start}<|channel|>commentary to=functions.time", "time<|channel|>commentary json<|message|>{}"]
    assert answer(server, stream=True, tools=TOOLS, **options) == ("Hm.", said, [("time", {})], "tool_calls")
    assert server.prompts[-1].endswith(f"{start} to=functions.")


def test_a_tag_that_is_only_spelt_out_is_text(server_of):
    server = server_of("mistral")
    spelt = [server.tokenizer.token_to_id(character) for character in "[TOOL_CALLS]"]
    job = server.jobs.continuation(
        server.jobs.encoder.encode("?", False, None), server.jobs.settings(), None, ["[ARGS]"]
    )
    for token in [*spelt, server.tokenizer.token_to_id("[ARGS]")]:
        job.receive_token(token)
    assert (job.result().text, job.reader.is_call) == ("[TOOL_CALLS]", True)


@pytest.mark.parametrize(("name", "tokens"), [("qwen3.5", 230), ("gemma4", 90), ("hermes", 150)])
def test_a_call_that_is_cut_short_is_left_out(server_of, name, tokens):
    write(server := server_of(name), "", "Hm." if SYNTAXES[name].thought else "", CALLS[:2])
    *_, calls, reason = answer(server, stream=False, tools=TOOLS, max_tokens=tokens)
    assert (calls, reason) == (CALLS[:1], "length")


@pytest.mark.parametrize("name", ["hermes", "qwen3-coder", "gemma4"])
def test_what_no_grammar_can_enforce_is_loosened_with_a_warning(server_of, caplog, name):
    properties = {"code": {"type": "string", "pattern": "^(?!0)[0-9]+$"}, "tag": {"type": "string", "pattern": "^x+$"}}
    schema = {"type": "object", "properties": properties, "required": ["code", "tag"]}
    tools = [{"type": "function", "function": {"name": "look", "parameters": schema, "strict": True}}]
    write(server := server_of(name), calls=[("look", {"code": "0a", "tag": "y"})])
    _, _, ((_, arguments),), _ = answer(server, stream=False, tools=tools, parallel_tool_calls=False, max_tokens=300)
    assert arguments["code"] == "0a" and set(arguments["tag"]) == {"x"}
    assert "the tool look: no grammar can enforce 'code.pattern'" in caplog.text


def test_the_settings_reach_the_template(server_of):
    server = server_of("qwen3")
    server.scripts += ["<think>Yes."] * 3
    assert answer(server, stream=False, reasoning_effort="none")[:2] == ("", "<think>Yes.")
    assert server.prompts[-1].endswith("<think>\n\n</think>\n\n")
    assert answer(server, stream=False, reasoning_effort="high")[:2] == ("Yes.", "")
    assert "effort=high" in server.prompts[-1]
    answer(server, stream=False, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert server.prompts[-1].endswith("</think>\n\n")
    with pytest.raises(openai.BadRequestError, match="may not set messages"):
        answer(server, stream=False, extra_body={"chat_template_kwargs": {"messages": []}})


def test_the_python_api_keeps_reasoning_out_of_the_text(server_of):
    server = server_of("qwen3")
    server.scripts += ["<think>\nHm.\n</think>\n\nYes."] * 2
    streams = [Stream(server.engine, server.jobs.generation("Rain?", {"speculate": False}), None) for _ in range(2)]
    assert "".join(streams[0]) == streams[0].result.text == "Yes." and streams[0].result.reasoning_content == "Hm."
    assert "".join(text for text, is_reasoning in streams[1].with_reasoning() if is_reasoning) == "Hm."


def test_a_responses_reasoning_is_an_item_that_goes_back_in(server_of):
    write(server := server_of("qwen3"), "", THOUGHT, CALLS[:1])
    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    with server.client.responses.stream(model="any", input="Rain?", tools=tools) as stream:
        response = stream.get_final_response()
    reasoning, call = response.output
    assert (reasoning.content[0].text, call.type) == (THOUGHT, "function_call")
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens

    server.scripts[:] = ["Yes."]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Wet."}
    items = [{"role": "user", "content": "Rain?"}, reasoning.to_dict(), call.to_dict(), result]
    assert server.client.responses.create(model="any", input=items, tools=tools).output_text == "Yes."
    assert THOUGHT in server.prompts[-1] and "Wet." in server.prompts[-1]


@pytest.mark.parametrize(("name", "model_type"), [("qwen3", "qwen3"), ("qwen3.5", "qwen3_5"), ("gemma4", "gemma4")])
def test_transformers_reads_the_same_by_the_response_template(tiny_artifact, tmp_path, server_of, name, model_type):
    """The chat template here writes no reasoning, so the tags come from the response template alone."""
    described = next(each for types, each in _RESPONSE_TEMPLATE_FALLBACKS.items() if model_type in types)
    calls = [new_call("weather_note", {"text": "Wet", "zip": "N1"})]
    message = {"role": "assistant", "content": "One moment.", "reasoning_content": "Hm.", "tool_calls": calls}
    script = server_of(name).jobs.encoder.template.render([message], is_open=False).partition(TURN)[2].removesuffix(END)
    syntax = SYNTAXES[name]
    bare = Syntax(call="" if name == "qwen3" else syntax.call, macros=syntax.macros, special=syntax.special)
    server = ScriptedServer.of(tiny_artifact, tmp_path, bare, response_template=described)
    server.scripts += [lambda prompt: script.removeprefix(prompt.rpartition(TURN)[2])] * 2

    expected = parse_response(script, described, prefix="")
    expected_calls = [(call["function"]["name"], call["function"]["arguments"]) for call in expected["tool_calls"]]
    found = answer(server, stream=True, tools=TOOLS)
    assert found == (expected["reasoning_content"], expected["content"], expected_calls, "tool_calls")
    assert "<tools>" not in server.prompts[0]


@given(st.lists(st.sampled_from(["<think>", "</think>", "<", "</th", "\n", " ", "a", "END", "<call>"])), st.data())
def test_how_the_text_is_cut_changes_nothing(parts, data):
    def read(pieces):
        reader = AnswerReader(None, ["END"], ["<call>"], Thinking("<think>", "</think>"))
        shown = [each for piece in pieces for each in reader.add(piece)] + reader.add("", is_last=True)
        texts = ["".join(piece.text for piece in shown if piece.is_reasoning == kind) for kind in (True, False)]
        return texts, reader.is_call, reader.written if reader.is_call else None

    text = "".join(parts)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    assert read(pieces) == read([text]) == read(text)


def test_a_template_without_tools_gets_them_in_plain_words(tiny_artifact, tmp_path):
    server = ScriptedServer(tiny_artifact, tmp_path, CHAT_TEMPLATE)
    message = {"role": "assistant", "content": "One moment.", "tool_calls": [new_call(*call) for call in CALLS]}
    script = in_plain_words([message], [])[0]["content"]
    server.scripts += [lambda prompt: script.removeprefix(prompt.rpartition("[assistant]")[2])] * 2
    assert answer(server, stream=True, tools=TOOLS) == ("", "One moment.", CALLS, "tool_calls")
    assert "<tools>" in server.prompts[0]


def test_a_template_named_tool_use_is_taken_even_if_it_writes_no_calls(artifact_copy):
    (artifact_copy / TOOL_TEMPLATE).parent.mkdir()
    (artifact_copy / TOOL_TEMPLATE).write_text("Use {{ tools[0].function.name }}: {{ messages[0].content }}")
    manifest = read_manifest(artifact_copy)
    manifest = msgspec.structs.replace(manifest, files=manifest.files | {TOOL_TEMPLATE: 0})
    tool = {"type": "function", "function": {"name": "time"}}
    body = json.dumps({"messages": [{"role": "user", "content": "Late?"}], "tools": [tool]})
    planner = Planner(JobMaker(artifact_copy, manifest, 2048), {})
    (choice,) = planner.chat(protocol.parse(json.loads(body), protocol.ChatRequest))
    assert choice.calling.conversation == "Use time: Late?"


def test_results_become_text_for_a_template_without_tools():
    results = [{"role": "tool", "content": text} for text in ("Rain.", "Noon.")]
    (system, user) = in_plain_words([{"role": "system", "content": "Be brief."}, *results], [{"function": {}}])
    assert system["content"].startswith("Be brief.\n\nYou have these functions")
    assert user["role"] == "user" and user["content"].count("<tool_response>") == 2
