"""Models that read pictures, against transformers' processor and model."""

import base64
import io
import json
import shutil
import struct
import zlib

import matplotlib.cbook
import numpy as np
import openai
import pytest
import sklearn.datasets
from filelock import FileLock
from PIL import Image

import qcompile
from qcompile.runtime.images.pictures import Picture
from served import Served
from tiers import exhaustive
from tiny import edit_json
from vision_models import picture, save_vision_model, transformers_answer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def question(*images, text="What is it?"):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def file_of(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def check_answer(model, folder, messages):
    prompt, tokens, logprobs = transformers_answer(folder, messages, 6)
    result = model.generate(messages, 6, logprobs=0)
    assert (model.tokenize(messages), result.tokens) == (prompt, tokens)
    assert [each.logprob for each in result.logprobs] == pytest.approx(logprobs, abs=2e-3)


@pytest.fixture(scope="module")
def folder(shared_folder):
    """It has a tiny SmolVLM in `model`, and its `artifact` at fp32."""
    folder = shared_folder / "vision"
    with FileLock(shared_folder / "vision.lock"):
        if not folder.exists():
            save_vision_model(folder / "model", "idefics3")
        qcompile.compile(folder / "model", "fp32", output=folder / "artifact")
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return qcompile.load(folder / "artifact")


@pytest.mark.parametrize("sizes", [[], [(70, 45)], [(20, 99), (33, 33)]], ids=str)
def test_an_answer_is_transformers(model, folder, sizes):
    check_answer(model, folder / "model", question(*(picture(0, size) for size in sizes)))


@pytest.mark.parametrize(
    ("family", "target"),
    [exhaustive("llava", "llvm-cpu"), exhaustive("llava", "vulkan"), exhaustive("gemma3", "cuda")],
)
def test_other_families_and_targets(tmp_path, gpu_of, family, target):
    folder = save_vision_model(tmp_path / "model", family)
    artifact = qcompile.compile(folder, "fp32", target, tmp_path / "out")
    model = qcompile.load(artifact, device="cpu" if target == "llvm-cpu" else gpu_of(target).name)
    check_answer(model, folder, question(picture(1), picture(2, (40, 90))))


@pytest.mark.slow
def test_gemmas_pictures_attend_both_ways_however_small_the_steps(tmp_path):
    folder = save_vision_model(tmp_path / "model", "gemma3")
    model = qcompile.load(qcompile.compile(folder, "fp32", output=tmp_path / "out"))
    for rows in (256, 3, 1):
        model._instance.engine.rows_per_step = rows
        check_answer(model, folder, question(picture(rows), picture(9), text="What is it? " * 12))


@pytest.mark.exhaustive
def test_a_processor_of_another_kind_leaves_text_and_says_why(tmp_path, caplog):
    folder = save_vision_model(tmp_path / "model", "llava")
    edit_json(folder / "processor_config.json", lambda config: config["image_processor"].update(do_resize=False))
    model = qcompile.load(qcompile.compile(folder, output=tmp_path / "out"))
    assert "images are left out, since its CLIPImageProcessorPil cuts pictures in a way of its own" in caplog.text
    with pytest.raises(qcompile.InputError, match="reads only text"):
        model.generate(question(picture(0)))


def test_the_prefix_cache_tells_pictures_apart(model, folder):
    prompts = [question(picture(seed)) for seed in (5, 6, 5)]
    first, other, again = (model.generate(each, 6, logprobs=0) for each in prompts)
    assert (first.cached_tokens, other.cached_tokens, again.cached_tokens) == (0, 0, first.prompt_tokens - 1)
    assert first.logprobs == again.logprobs != other.logprobs

    in_chunks = qcompile.load(folder / "artifact")
    in_chunks._instance.engine.rows_per_step = 7
    together = in_chunks.generate([*prompts[:2], "Why?"], 6, logprobs=0)
    assert [each.logprobs for each in together] == [
        first.logprobs,
        other.logprobs,
        model.generate("Why?", 6, logprobs=0).logprobs,
    ]


def test_run_and_chat(cli, refusal, model, folder, tiny_artifact, tmp_path):
    picture(3).save(tmp_path / "A picture.PNG")
    expected = model.generate(question(picture(3)), 8)
    assert expected.tokens != model.generate("What is it?", 8).tokens
    options = [folder / "artifact", "-n", 8]
    answer = cli("run", *options, "--image", "A picture.PNG", "-p", "What is it?", "--json")
    assert json.loads(answer.stdout)["tokens"] == expected.tokens
    chat = cli("chat", *options, stdin="/image none.png\n/image 'A picture.PNG'\nWhat is it?\n/stats\nWhy?\n/stats\n")
    assert chat.stdout.startswith(expected.text + "\n") and "cannot read the image none.png" in chat.stderr
    assert "of them cached" in chat.stdout.splitlines()[-1]
    assert "reads only text" in refusal("run", tiny_artifact, "--image", "A picture.PNG", "-p", "Why?")
    assert "Take that out" in refusal("run", *options, "--image", "A picture.PNG", "-p", "<image>")


def test_the_server_takes_only_data_urls(model, folder, tmp_path):
    picture(4).save(tmp_path / "own.png")
    data_url = "data:image/png;base64," + base64.b64encode(file_of(picture(4))).decode()
    expected = model.generate(question(picture(4)), 8).text
    with Served(folder / "artifact", "--threads=1") as server:

        def chat(part):
            messages = [{"role": "user", "content": [part, {"type": "text", "text": "What is it?"}]}]
            return server.client.chat.completions.create(model="any", messages=messages, max_tokens=8)

        assert chat({"type": "image_url", "image_url": {"url": data_url}}).choices[0].message.content == expected
        parts = [{"type": "input_image", "image_url": data_url}, {"type": "input_text", "text": "What is it?"}]
        items = [{"role": "user", "content": parts}]
        assert server.client.responses.create(model="any", input=items, max_output_tokens=8).output_text == expected
        for url in (f"{server.url}/health", str(tmp_path / "own.png"), (tmp_path / "own.png").as_uri()):
            with pytest.raises(openai.BadRequestError, match="fetches no URL"):
                chat({"type": "image_url", "image_url": {"url": url}})
        with pytest.raises(openai.BadRequestError, match="only text and image_url"):
            chat({"type": "image", "image": str(tmp_path / "own.png")})
        with pytest.raises(openai.BadRequestError, match="damaged"):
            chat({"type": "image_url", "image_url": {"url": data_url[: 22 + 400]}})
    assert "GET /health" not in server.notes and "Traceback" not in server.notes


def test_pictures_as_users_save_them():
    upright = picture(7)
    exif = Image.Exif()
    exif[274] = 6
    on_its_side = Picture.of(file_of(upright.rotate(90, expand=True), exif=exif))
    assert on_its_side.size == upright.size and np.array_equal(on_its_side.decode(), upright)
    assert Picture.of(file_of(Image.new("RGBA", (4, 4)), "WEBP", lossless=True)).decode().getpixel((0, 0)) == (255,) * 3
    assert Picture.of(file_of(Image.new("I;16", (4, 4), 100 * 257))).decode().getpixel((0, 0)) == (100,) * 3
    assert Picture.of(file_of(Image.new("CMYK", (4, 4)), "TIFF")).decode().getpixel((0, 0)) == (255,) * 3


def claiming_size(width, height):
    """Return a small PNG whose header has this size."""
    content = file_of(picture(0))
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (claiming_size(8193, 8192), "limit is 67,108,864"),
        (claiming_size(10**5, 10**5), "limit of 67,108,864"),
        (claiming_size(1, 201), "200 times"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "none of PNG"),
        (7, "not int"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_picture_is_refused_before_it_is_decoded(source, cause):
    with pytest.raises(qcompile.InputError, match=cause):
        Picture.of(source)


@pytest.mark.exhaustive
def test_a_rebuild_takes_the_tower_along(cli, model, folder, tmp_path, gpu_of):
    shutil.copytree(folder / "artifact", tmp_path / "copy")
    cli("rebuild", "copy", "--target", "vulkan")
    cli("inspect", "copy", "--verify")
    rebuilt = qcompile.load(tmp_path / "copy", device=gpu_of("vulkan").name)
    assert rebuilt.generate(question(picture(0)), 4).tokens == model.generate(question(picture(0)), 4).tokens


@pytest.mark.exhaustive
def test_smolvlm(tmp_path):
    pagoda, flower = map(Image.fromarray, sklearn.datasets.load_sample_images().images)
    portrait = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    exact = qcompile.load(qcompile.compile(SMOLVLM, "fp32", output=tmp_path / "fp32"))
    small = qcompile.load(qcompile.compile(SMOLVLM, output=tmp_path / "int4"))
    for image, words in [
        (pagoda, ["tower", "pagoda", "temple", "building"]),
        (flower, ["flower"]),
        (portrait, ["uniform", "woman", "man"]),
    ]:
        messages = question(image, text="What is in this picture?")
        _, tokens, _ = transformers_answer(SMOLVLM, messages, 24)
        assert exact.generate(messages, 24).tokens == tokens
        answer = small.generate(messages, 40).text
        print(answer)
        assert any(word in answer.lower() for word in words), answer
