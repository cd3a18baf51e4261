"""Small chat templates in each family's syntax, and a server whose model writes what a test gives it."""

import dataclasses
from types import SimpleNamespace

import msgspec
import numpy as np
import openai
from starlette.testclient import TestClient
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from qcompile.runtime.artifact.manifest import read_manifest
from qcompile.runtime.engine.job_maker import JobMaker
from qcompile.runtime.engine.loop import Engine
from qcompile.runtime.serving_loop import ServingLoop
from qcompile.serve.app import ServerOptions, make_app
from qcompile.serve.models import Offer

CONTEXT = 4096
TURN = "<|start|>assistant"
END = "<|eot|>"
_NAME = "{{ call.function.name }}"
_JSON = "{{ call.function.arguments | tojson }}"
_EACH_ARGUMENT = "{% for key, value in call.function.arguments.items() %}"
_THINK = "{% if thought %}<think>\n{{ thought }}\n</think>\n\n{% endif %}"
_GEMMA_VALUE = (
    '{% macro show(value) %}{% if value is string %}<|"|>{{ value }}<|"|>{% elif value is mapping %}'
    "{{ '{' }}{% for key in value %}{{ key }}:{{ show(value[key]) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif value is iterable %}[{% for item in value %}{{ show(item) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
)


@dataclasses.dataclass(frozen=True)
class Syntax:
    """The Jinja for the parts of an answer."""

    call: str
    between_calls: str | None = ""
    """None if an answer has only one call."""
    round_calls: tuple[str, str] = ("", "")
    thought: str = ""
    text: str = "{{ message.content }}"
    start: str = ""
    """What the prompt has of the answer."""
    macros: str = ""
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    """Tokens that are not special."""
    ends: tuple[str, ...] = (END,)

    @property
    def template(self):
        between = "{{ raise_exception('one call only') }}" if self.between_calls is None else self.between_calls
        before, after = self.round_calls
        return (
            f"{self.macros}{{{{ tools | tojson }}}} effort={{{{ reasoning_effort }}}}"
            "{% for message in messages %}<|start|>{{ message.role }}{% set thought = message.reasoning_content %}"
            f"{{% if message.role != 'assistant' %}}{{{{ message.content }}}}{{% else %}}{self.thought}{self.text}"
            f"{{% if message.tool_calls %}}{before}{{% for call in message.tool_calls %}}{self.call}"
            f"{{% if not loop.last %}}{{{{ '' }}}}{between}{{% endif %}}{{% endfor %}}{after}{{% endif %}}{{% endif %}}"
            f"{END}{{% endfor %}}{{% if add_generation_prompt %}}{TURN}{self.start}{{% endif %}}"
        )


_HERMES = f'<tool_call>\n{{"name": "{_NAME}", "arguments": {_JSON}}}\n</tool_call>'
_XML = (
    f"<tool_call>\n<function={_NAME}>\n{_EACH_ARGUMENT}<parameter={{{{ key }}}}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
SYNTAXES = {
    "hermes": Syntax(_HERMES, "\n"),
    "qwen3": Syntax(
        _HERMES,
        "\n",
        thought=_THINK,
        start="{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
        added=("<think>", "</think>", "<tool_call>", "</tool_call>"),
    ),
    "qwen3-coder": Syntax(_XML, "\n"),
    "qwen3.5": Syntax(_XML, "\n", thought=_THINK, start="<think>\n"),
    "llama3": Syntax(f'{{"name": "{_NAME}", "parameters": {_JSON}}}', None),
    "mistral-list": Syntax(
        f'{{"name": "{_NAME}", "arguments": {_JSON}, "id": "{{{{ call.id }}}}"}}',
        ", ",
        round_calls=("[TOOL_CALLS][", "]"),
        special=("[TOOL_CALLS]",),
    ),
    "mistral": Syntax(
        f"[TOOL_CALLS]{_NAME}[ARGS]{_JSON}",
        thought="{% if thought %}[THINK]{{ thought }}[/THINK]{% endif %}",
        special=("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
    ),
    "gemma4": Syntax(
        f"<|tool_call>call:{_NAME}{{{{ show(call.function.arguments) }}}}<tool_call|>",
        thought="{% if thought %}<|channel>thought\n{{ thought }}\n<channel|>{% endif %}",
        macros=_GEMMA_VALUE,
        special=("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    ),
    "harmony": Syntax(
        f" to=functions.{_NAME}<|channel|>commentary json<|message|>{_JSON}<|call|>",
        None,
        thought=f"{{% if thought %}}<|channel|>analysis<|message|>{{{{ thought }}}}<|end|>{TURN}{{% endif %}}",
        text="{% if not message.tool_calls %}<|channel|>final<|message|>{{ message.content }}{% endif %}",
        special=("<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"),
        ends=(END, "<|call|>"),
    ),
}


class ScriptedServer:
    """Serves a model that has a token for each byte, so that its output is split everywhere.

    Each job writes the next of the `scripts`, which may be a function of its prompt. Without any, it writes at random.
    """

    def __init__(self, artifact, folder, template, special=(), added=(), ends=(END,), response_template=None):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(alphabet)}, []))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.tokenizer.add_special_tokens(["<|start|>", *ends, *special])
        self.tokenizer.add_tokens(list(added))
        self.tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(template)
        manifest = read_manifest(artifact)
        eos_ids = [self.tokenizer.token_to_id(end) for end in ends]
        text = msgspec.structs.replace(manifest.text, eos_ids=eos_ids, response_template=response_template)
        self.jobs = JobMaker(folder, msgspec.structs.replace(manifest, text=text), CONTEXT)

        self.scripts = []
        """What each of the next jobs writes, before its EOS."""
        self.prompts = []
        self._tokens = {}
        self._random = np.random.default_rng(0)
        self.engine = Engine(self, pages=CONTEXT // 64)
        self.engine.rows_per_step = CONTEXT
        model = SimpleNamespace(serving_loop=lambda: ServingLoop(self.engine, self.jobs), context=CONTEXT)
        offer = Offer(name="scripted", load=lambda: model, context=CONTEXT)
        self.http = TestClient(make_app([offer], ServerOptions(max_queue=8, defaults={"speculate": False})))
        self.client = openai.OpenAI(base_url="http://testserver/v1", api_key="none", http_client=self.http)

    @classmethod
    def of(cls, artifact, folder, syntax, **options):
        return cls(artifact, folder, syntax.template, syntax.special, syntax.added, syntax.ends, **options)

    def copy_page(self, source, target):
        pass

    def __call__(self, *_):
        (job,) = self.engine.scheduler.running
        if not self.scripts and job not in self._tokens:
            logits = self._random.normal(size=(1, 512)).astype(np.float32)
            logits[0, 256 : self.tokenizer.get_vocab_size()] += 4  # So that strings end.
            logits[0, [self.tokenizer.token_to_id(each) for each in '"]}']] += 3
            return logits
        if job not in self._tokens:
            self.prompts.append(self.tokenizer.decode(job.tokens, skip_special_tokens=False))
            self._tokens[job] = iter(self.tokenizer.encode(self._script_for(self.prompts[-1])).ids)
        logits = np.zeros((1, 512), np.float32)
        logits[0, next(self._tokens[job], self.jobs._manifest.text.eos_ids[0])] = 9
        return logits

    def _script_for(self, prompt):
        script = self.scripts.pop(0)
        return script(prompt) if callable(script) else script
