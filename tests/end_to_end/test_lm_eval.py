"""lm-evaluation-harness scores a multiple-choice task through the server as it does through transformers."""

import json

import lm_eval
import numpy as np
import pytest
from lm_eval.tasks import TaskManager

import qcompile
from served import Served
from tiny import PROSE


@pytest.mark.slow
def test_local_completions_gives_transformers_score(tiny_model, tmp_path):
    words = PROSE.split()
    questions = [
        {"question": " ".join(words[start : start + 20]), "choices": words[start + 20 : start + 24], "answer": 0}
        for start in range(0, 600, 25)
    ]
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    task = {
        "task": "next_word",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "questions.jsonl")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }

    def evaluate(engine, **arguments):
        arguments["add_bos_token"] = True  # Its two engines have different defaults.
        manager = TaskManager(include_defaults=False)
        report = lm_eval.simple_evaluate(engine, arguments, [dict(task)], task_manager=manager, bootstrap_iters=0)
        answers = [sample["filtered_resps"] for sample in report["samples"]["next_word"]]
        return report["results"]["next_word"]["acc,none"], np.array(answers)

    expected_score, expected = evaluate("hf", pretrained=str(tiny_model), device="cpu", dtype="float32")
    with Served(qcompile.compile(tiny_model, "fp32", output=tmp_path / "out"), "--threads=1") as server:
        url = f"{server.url}/v1/completions"
        header = {"Authorization": f"Bearer {server.key}"}
        score, found = evaluate("local-completions", model=str(tiny_model), base_url=url, header=header)
    assert score == expected_score and 0 < score < 1
    assert found == pytest.approx(expected, abs=1e-3)
