"""`torch.compile(backend="qcompile")`, through its entry point."""

from functools import partial

import peft
import pytest
import torch
from peft.utils.hotswap import hotswap_adapter
from torch import nn

from qcompile.compiler.pipelines import dynamo
from tiny import random_llama, random_tokens, worst_error


@pytest.fixture(autouse=True)
def compiles(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    torch.compiler.reset()
    folders, ensure_module = [], dynamo.ensure_module
    monkeypatch.setattr(dynamo, "ensure_module", lambda *given: folders.append(ensure_module(*given)) or folders[-1])
    return folders


@pytest.mark.exhaustive
@pytest.mark.parametrize("cache", [None, "static"])
def test_generate_stops_compiling_after_a_few_tokens(compiles, cache, caplog):
    model = random_llama(num_hidden_layers=1)
    settings = {"min_new_tokens": 20, "max_new_tokens": 20, "cache_implementation": cache}
    prompt = torch.tensor([random_tokens(6)])
    expected = model.generate(prompt, **settings)
    model.forward = torch.compile(model.forward, backend="qcompile", options={"precision": "fp32"})
    assert torch.equal(model.generate(prompt, **settings), expected)
    assert 2 <= len(compiles) <= 3
    assert "not checked" not in caplog.text


class Scaled(nn.Linear):
    def forward(self, rows, count):
        return super().forward(rows) * count, rows.shape[0] + count


def test_numbers_that_vary_and_weights_that_change(compiles):
    torch.manual_seed(0)
    module = Scaled(64, 64)
    compiled = torch.compile(module, backend="qcompile", dynamic=True)
    with torch.no_grad():
        for batch, count, factor, total in ((3, 5, 1, 1), (9, 2, 1, 1), (4, 7, -1, 2)):
            if factor != 1:
                module.weight *= factor
            (found, number), (expected, same) = (each(torch.ones(batch, 64), count) for each in (compiled, module))
            assert 0 < worst_error(found.numpy(), expected.numpy()) < 0.02 and (number, len(compiles)) == (same, total)


def test_weights_made_in_inference_mode_and_written_through_data(compiles):
    with torch.inference_mode():
        module = nn.Sequential(nn.Linear(8, 8))
        rows = torch.randn(2, 8)
        compiled = torch.compile(module, backend="qcompile", options={"precision": "fp32"})
        for change, total in ((0, 1), (0, 1), (1, 2)):
            module[0].weight.data[5, 3] += change
            torch.testing.assert_close(compiled(rows), module(rows))
            assert len(compiles) == total


@torch.no_grad()
def test_frozen_weights_are_not_read_again(compiles):
    module = nn.Sequential(nn.Linear(8, 8))
    rows = torch.randn(2, 8)
    before = module(rows)
    compiled = torch.compile(module, backend="qcompile", options={"precision": "fp32", "frozen_weights": True})
    compiled(rows)
    module[0].weight.data.zero_()
    torch.testing.assert_close(compiled(rows), before)


@pytest.mark.exhaustive
@torch.no_grad()
def test_an_adapter_that_is_swapped_chosen_or_merged(tmp_path):
    def adapted():
        config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
        return peft.get_peft_model(nn.Sequential(nn.Linear(16, 16)), config).eval()

    adapted().save_pretrained(tmp_path / "other")
    model = adapted()
    model.add_adapter("second", model.peft_config["default"])
    compiled = torch.compile(model, backend="qcompile", options={"precision": "fp32"})
    rows = torch.randn(2, 16)
    swap = partial(hotswap_adapter, model, tmp_path / "other", "default", torch_device="cpu")
    for change in (model.eval, swap, partial(model.set_adapter, "second"), model.merge_adapter):
        change()
        torch.testing.assert_close(compiled(rows), model(rows))


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match=r"no option bits\. Choose from precision"):
        torch.compile(nn.Linear(4, 4), backend="qcompile", options={"bits": 4})(torch.ones(4))
