"""Compiles a vision transformer to int8. Usage: image_classes.py [IMAGE].

It needs Pillow, and matplotlib for its default photo.
"""

import sys

import numpy as np
import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image

import qcompile

model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
photo = (
    Image.open(sys.argv[1] if sys.argv[1:] else get_sample_data("grace_hopper.jpg")).convert("RGB").resize((224, 224))
)
pixels = torch.from_numpy(np.float32(photo) / 127.5 - 1).permute(2, 0, 1)[None]

compiled = qcompile.compile_module(model, (pixels,), "int8")
for name, classifier in (("int8", compiled), ("float", model)):
    print(f"{name}: {model.config.id2label[int(classifier(pixels).logits.argmax())]}")
