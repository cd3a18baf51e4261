"""Small random models that read pictures, written by transformers with their processors."""

import numpy as np
import torch
import transformers
from PIL import Image

from tiny import SIZES, save_sentencepiece

TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}] {% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}\n{% endfor %}[assistant]"
)
VISION = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
TEXT = SIZES | {"vocab_size": 576, "initializer_range": 0.1}


def picture(seed, size=(70, 45)):
    """Return a picture of random patches of colour."""
    colours = np.random.default_rng(seed).integers(256, size=(4, 5, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size)


def _idefics3(tokenizer):
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    tokenizer.add_tokens(["<global-img>", *(f"<row_{row}_col_{column}>" for row in "12" for column in "12")], True)
    images = transformers.Idefics3ImageProcessorPil(**sizes)
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE)
    text = TEXT | {"model_type": "llama", "pad_token_id": 0}
    return processor, transformers.Idefics3Config(vision_config=VISION, text_config=text, pad_token_id=0)


def _llava(tokenizer):
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    settings = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(images, tokenizer, chat_template=TEMPLATE, **settings)
    return processor, transformers.LlavaConfig(vision_config=dict(VISION), text_config=dict(TEXT))


def _gemma3(tokenizer):
    names = {"boi_token": "<image>", "eoi_token": "<end>", "image_token": "<row>"}
    tokenizer.add_tokens(list(names.values()), True)
    tokenizer._set_model_specific_special_tokens(names)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, tokenizer, chat_template=TEMPLATE, image_seq_length=4)
    text = TEXT | {"head_dim": 32, "sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]}
    return processor, transformers.Gemma3Config(vision_config=dict(VISION), text_config=text, mm_tokens_per_image=4)


FAMILIES = {"idefics3": _idefics3, "llava": _llava, "gemma3": _gemma3}


def save_vision_model(folder, family):
    folder.mkdir(parents=True)
    save_sentencepiece(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<image>"], True)
    processor, config = FAMILIES[family](tokenizer)
    config.image_token_id = tokenizer.convert_tokens_to_ids("<row>" if family == "gemma3" else "<image>")
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, tensor in model.named_parameters():
        if "projector" in name or "connector" in name:
            tensor.data.normal_(0, 0.1)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def transformers_answer(folder, messages, new_tokens):
    """Return the prompt's tokens, the greedy tokens after it, and their log-probabilities."""
    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = [part["image"] for message in messages for part in message["content"] if part["type"] == "image"]
    inputs = processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**inputs, max_new_tokens=new_tokens, **options)
    (prompt,) = inputs["input_ids"].tolist()
    logprobs = [float(logits.log_softmax(-1).max()) for logits in output.logits]
    return prompt, output.sequences[0, len(prompt) :].tolist(), logprobs
