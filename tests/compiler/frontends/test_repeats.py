"""The export that copies repeated blocks, against one that traces them all."""

import pytest
from torch.fx.node import map_arg

from families import save_family
from qcompile.compiler.frontends.language import export
from qcompile.compiler.frontends.language.config import load_config
from qcompile.compiler.frontends.language.repeats import RepeatedBlocks
from qcompile.compiler.frontends.language.tensors import find_parameters
from qcompile.compiler.sources.checkpoint import Checkpoint
from tiers import exhaustive, slow

ALTERNATING = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}


def exported_ops(folder):
    """List each op with its module and its arguments. An op among those is given by its place, not by its name."""
    model = export.model_to_export(load_config(folder))
    parameters = find_parameters(model, Checkpoint([folder / "model.safetensors"]), None)
    skeleton = export.export_step(model, parameters, "fp16").skeleton
    skeleton.graph.eliminate_dead_code()
    places = {node: place for place, node in enumerate(skeleton.graph.nodes)}
    ops = []
    for node in places:
        modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
        ops.append((str(node.target), modules, repr(map_arg((node.args, node.kwargs), places.get))))
    return ops


@pytest.mark.parametrize(
    ("family", "changes", "is_copied"),
    [
        ("mistral", {"num_hidden_layers": 4}, True),
        slow("gpt2", {"n_layer": 3}, False, id="scaled-by-its-index"),
        exhaustive("gemma2", ALTERNATING, True),
        exhaustive("qwen3_moe", {"num_hidden_layers": 4}, True),
    ],
)
def test_copies_are_the_ops_that_tracing_gives(tmp_path, monkeypatch, family, changes, is_copied):
    folder, _ = save_family(tmp_path, family, **changes)
    fill_in = RepeatedBlocks.fill_in
    filled = []
    monkeypatch.setattr(RepeatedBlocks, "fill_in", lambda *given: filled.append(fill_in(*given)))
    found = exported_ops(folder)
    assert bool(filled) == is_copied
    monkeypatch.setattr(export, "_export_without_repeats", lambda *_: None)
    assert found == exported_ops(folder)
