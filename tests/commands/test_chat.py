"""`qcompile chat`."""

import os
import pty
import select
import signal
import subprocess
import sys

from tokenizers import Tokenizer

import qcompile
from qcompile.conversation import Conversation


def test_turns_build_on_each_other_until_a_reset(cli, tiny, tiny_artifact):
    lines = "\ufeffWhat is it?\r\n\r\nWhy?\r\n/STATS\r\n/nonsense\r\n/reset\r\nWhy?\r\n/exit\r\nUnread\r\n"
    printed = cli("chat", tiny_artifact, "-n", 6, "--system", "Be brief.", stdin=lines.encode()).stdout_bytes.decode()

    def answer(*texts):
        roles = ["user", "assistant", "user"]
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        return tiny.generate(messages, 6, system="Be brief.").text

    first = answer("What is it?")
    start, end = f"{first}\n{answer('What is it?', first, 'Why?')}\n", f" of 2048 tokens\n{answer('Why?')}\n"
    assert printed.startswith(start + "time to first token") and printed.endswith(end) and "of them cached" in printed


def test_a_full_context_drops_the_oldest_turns_and_says_so(cli, tiny_artifact):
    lines = "What is an object?\n" * 12 + "name " * 300 + "\nWhy?\n/stats\n"
    printed = cli("chat", tiny_artifact, "-n", 4, "--context", 128, stdin=lines)
    assert "context is full, so the oldest" in printed.stderr and "Shorten it" in printed.stderr
    assert "of 128 tokens" in printed.stdout


def test_the_newest_turns_and_the_system_prompt_stay(tiny_artifact):
    model = qcompile.load(tiny_artifact, threads=1, context=256)
    tokenizer = Tokenizer.from_file(str(tiny_artifact / "tokenizer.json"))
    conversation = Conversation(model, {"system": "Be brief."})
    dropped = 0
    for turn in range(30):
        stream, count = conversation.ask(f"Q{turn}.")
        prompt = stream._job.tokens
        conversation.record("Yes.")
        dropped += count
        text = tokenizer.decode(prompt)
        assert "Be brief." in text and [at for at in range(30) if f"Q{at}." in text] == list(range(dropped, turn + 1))
        assert len(prompt) <= 192
    assert 0 < dropped < 28


def test_pasted_lines_are_one_turn():
    terminal, other_end = pty.openpty()
    script = "from qcompile.cli.chat import _turns\nfor turn in _turns(): print('turn', ascii(turn), flush=True)"
    process = subprocess.Popen([sys.executable, "-c", script], stdin=other_end, stdout=other_end)

    def read_past(text):
        seen = b""
        while text not in seen:
            assert select.select([terminal], [], [], 30)[0], seen
            seen += os.read(terminal, 1)

    try:
        for keys, turn in [(b"def f():\r\r    pass\r", "def f():\n\n    pass"), (b"typed\r", "typed")]:
            read_past(b"> ")
            os.write(terminal, keys)
            read_past(f"turn {turn!a}".encode())
        read_past(b"> ")
        os.write(terminal, b"no final\rline break")
        read_past(b"line break")
        os.write(terminal, b", typed\r")
        read_past(b"turn 'no final\\nline break, typed'")
    finally:
        process.kill()
        process.wait()
        os.close(terminal)
        os.close(other_end)


def test_on_a_terminal_lines_are_edited_and_ctrl_c_stops_only_the_answer(tiny_artifact):
    terminal, other_end = pty.openpty()
    flags = ["--no-speculate", "--threads=1", "--temperature=1", "--top-k=0", "--seed=5"]
    command = [sys.executable, "-m", "qcompile", "chat", tiny_artifact, *flags]
    process = subprocess.Popen(command, stdin=other_end, stdout=other_end, stderr=other_end)

    def read_past(text, more=0):
        seen = b""
        while text not in seen or len(seen.partition(text)[2]) < more:
            assert select.select([terminal], [], [], 60)[0], seen
            seen += os.read(terminal, 1)

    try:
        read_past(b"> ")
        os.write(terminal, b"stats\x01/\n")  # Ctrl-A goes to the start of the line.
        read_past(b"no answer yet")
        read_past(b"> ")
        os.write(terminal, b"Go on\n")
        read_past(b"Go on\r\n", more=1)
        process.send_signal(signal.SIGINT)
        read_past(b"(stopped)")
        read_past(b"> ")
        os.write(terminal, b"/stats\n")
        read_past(b"tokens/s")
        read_past(b"> ")
        os.write(terminal, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(terminal)
        os.close(other_end)
