"""Encodes images with timm's DINOv2-S. As a script, it is the lower bound of any timm pipeline.

python -m benchmarks.timm_tokens DIRECTORY [--bfloat16]
"""

import sys
from pathlib import Path

import numpy as np


def extract_class_tokens(paths, bfloat16=False):
    import timm
    import torch
    from PIL import Image

    model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224)
    data_config = timm.data.resolve_model_data_config(model) | {"input_size": (3, 224, 224)}
    transform = timm.data.create_transform(**data_config)
    dtype = torch.bfloat16 if bfloat16 else torch.float32
    model, tokens = model.eval().to(dtype), []
    with torch.inference_mode():
        for start in range(0, len(paths), 8):
            images = [transform(Image.open(x).convert("RGB")) for x in paths[start : start + 8]]
            tokens.append(model(torch.stack(images).to(dtype)).float().numpy())
    return np.concatenate(tokens)


if __name__ == "__main__":
    paths = sorted(Path(sys.argv[1]).glob("*/*"))
    print(extract_class_tokens(paths, "--bfloat16" in sys.argv).shape)
