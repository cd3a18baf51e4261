"""Tool calls in the styles that chat templates have. A scripted model writes each as the template would."""

import asyncio
import json
import shutil
from unittest import mock

import msgspec
import numpy as np
import pytest
from tokenizers import Tokenizer

from qcompile.runtime.artifact.manifest import read_manifest
from qcompile.runtime.engine.job_maker import JobMaker
from qcompile.runtime.engine.loop import Engine
from qcompile.runtime.serving_loop import ServingLoop
from qcompile.runtime.text.chat_template import TOOL_TEMPLATE, ChatTemplate
from qcompile.serve import protocol, tools
from qcompile.serve.planner import Planner
from qcompile.serve.pump import Pump
from tiny import CHAT_TEMPLATE, SCHEMA

ARGUMENTS = {"city": "Oslo", "days": [1, 2]}
NAME, JSON = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
STYLES = {
    "tagged": ("", f'<call>\n{{"name": "{NAME}", "arguments": {JSON}}}\n</call>', "\n", ""),
    "bare": ("", f'{{"name": "{NAME}", "parameters": {JSON}}}', "{{ raise_exception('one call only') }}", ""),
    "special list": ("<unk>[", f'{{"name": "{NAME}", "arguments": {JSON}}}', ", ", "]"),
    "no ending": ("", f"<run>{NAME}<unk>{JSON}", "", ""),
}


def template_of(style):
    start, call, between, end = STYLES[style]
    return (
        "{{ tools | tojson }}{% for message in messages %}[{{ message.role }}]{{ message.content }}"
        f"{{% if message.tool_calls %}}{start}{{% for call in message.tool_calls %}}{call}"
        f"{{% if not loop.last %}}{{{{ '' }}}}{between}{{% endif %}}{{% endfor %}}{end}{{% endif %}}"
        "</s>{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )


def scripted(engine, tokenizer, script):
    """It prefers the longest token that keeps to the script, and then the EOS."""
    pieces = [tokenizer.id_to_token(at).replace("▁", " ") for at in range(512)]
    pieces = [chr(int(each[3:5], 16)) if each.startswith("<0x") else each for each in pieces]

    def step(*_):
        (job,) = engine.scheduler.running
        written = "".join(pieces[token] for token in job.tokens).rpartition("[assistant]")[2]
        rest = (script + "</s>").removeprefix(written.replace("<unk> ", "<unk>"))
        return np.array([[len(each) if rest.startswith(each) else -1 for each in pieces]], np.float32)

    return step


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("style", [*STYLES, "ours"])
def test_what_the_template_would_write_is_read_as_calls(tiny_artifact, tmp_path, style, tool_choice):
    shutil.copy(tiny_artifact / "tokenizer.json", tmp_path)
    source = CHAT_TEMPLATE if style == "ours" else template_of(style)
    (tmp_path / "chat_template.jinja").write_text(source)
    calls = [tools.new_call("weather", ARGUMENTS), tools.new_call("time", {})][: 1 if style == "bare" else 2]
    preamble = "One moment." if tool_choice == "auto" else ""
    answer = [{"role": "assistant", "content": preamble, "tool_calls": calls}]
    if style == "ours":
        script = tools.in_plain_words(answer, [])[0]["content"]
    else:
        script = ChatTemplate(source, {}).render(answer, is_open=False).partition("[assistant]")[2].removesuffix("</s>")

    engine = Engine(mock.Mock(), 32)
    engine._model, engine.rows_per_step = (
        scripted(engine, Tokenizer.from_file(str(tmp_path / "tokenizer.json")), script),
        2048,
    )
    functions = [{"name": "time"}, {"name": "weather", "parameters": SCHEMA}]
    body = {"messages": [{"role": "user", "content": "Rain?"}], "tool_choice": tool_choice, "max_tokens": 200}
    body["tools"] = [{"type": "function", "function": each} for each in functions]
    maker = JobMaker(tmp_path, read_manifest(tiny_artifact), 2048)
    planner = Planner(maker, {"speculate": False})
    (choice,) = planner.chat(protocol.parse(json.dumps(body).encode(), protocol.ChatRequest))
    assert '"name": "weather"' in choice.calling.conversation
    assert ("<tools>" in choice.calling.conversation) == (style == "ours")

    pieces = []
    asyncio.run(choice.run(Pump(ServingLoop(engine, maker)), pieces.append))
    found = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in pieces[-2].calls]
    assert found == [tuple(call["function"].values()) for call in calls]
    assert ("".join(piece.text for piece in pieces), pieces[-1].finish_reason) == (preamble, "tool_calls")


def test_a_template_named_tool_use_is_taken_even_if_it_writes_no_calls(artifact_copy):
    (artifact_copy / TOOL_TEMPLATE).parent.mkdir()
    (artifact_copy / TOOL_TEMPLATE).write_text("Use {{ tools[0].function.name }}: {{ messages[0].content }}")
    manifest = read_manifest(artifact_copy)
    manifest = msgspec.structs.replace(manifest, files=manifest.files | {TOOL_TEMPLATE: 0})
    tool = {"type": "function", "function": {"name": "time"}}
    body = json.dumps({"messages": [{"role": "user", "content": "Late?"}], "tools": [tool]})
    planner = Planner(JobMaker(artifact_copy, manifest, 2048), {})
    (choice,) = planner.chat(protocol.parse(body.encode(), protocol.ChatRequest))
    assert choice.calling.conversation == "Use time: Late?"


def test_results_become_text_for_a_template_without_tools():
    results = [{"role": "tool", "content": text} for text in ("Rain.", "Noon.")]
    (system, user) = tools.in_plain_words([{"role": "system", "content": "Be brief."}, *results], [{"function": {}}])
    assert system["content"].startswith("Be brief.\n\nYou have these functions")
    assert user["role"] == "user" and user["content"].count("<tool_response>") == 2
