"""Writes the fixtures that come from PyTorch and timm: `python -m tests.make_torch_fixtures`."""

import argparse
import json
from pathlib import Path

import numpy as np
import timm
import torch

from tests.seeded_weights import make_seeded_images, make_seeded_tensor

FIXTURES = Path(__file__).parent / "fixtures"


def last_map(model, x):
    if not hasattr(model, "incre_modules"):
        return model.forward_features(x)
    x = model.act2(model.bn2(model.conv2(model.act1(model.bn1(model.conv1(x))))))
    branches = [widen(y) for widen, y in zip(model.incre_modules, model.stages(x), strict=True)]
    return torch.cat(
        [torch.nn.functional.interpolate(y, branches[0].shape[2:]) for y in branches], 1
    )


def seeded(model):
    shapes = {key: list(value.shape) for key, value in model.state_dict().items()}
    model.load_state_dict({k: torch.tensor(make_seeded_tensor(k, s)) for k, s in shapes.items()})
    return model.eval().requires_grad_(False), json.dumps(shapes)


for name in ("resnet18", "resnet50", "hrnet_w32"):
    model, shapes = seeded(timm.create_model(name))
    features = last_map(model, torch.tensor(make_seeded_images()).permute(0, 3, 1, 2))
    features = features.permute(0, 2, 3, 1).numpy()
    np.savez_compressed(FIXTURES / f"timm_{name}.npz", shapes=shapes, features=features)

for size in ("small", "base"):
    model, shapes = seeded(timm.create_model(f"vit_{size}_patch14_dinov2", dynamic_img_size=True))
    tokens = model.forward_features(torch.tensor(make_seeded_images(70, 42)).permute(0, 3, 1, 2))
    features = torch.cat([tokens[:, :1].expand(-1, 15, -1), tokens[:, 1:]], -1).reshape(2, 5, 3, -1)
    np.savez_compressed(FIXTURES / f"timm_dinov2_{size}.npz", shapes=shapes, features=features)

grid = torch.arange(24.0).reshape(2, 3, 4)
tensors = {
    "module.plain": grid,
    "module.view": grid[1].T,
    "half": grid.half(),
    "bfloat": grid.bfloat16(),
    "parameter": torch.nn.Parameter(grid + 1),
    "count": torch.tensor(7),
}
content = {"state_dict": tensors, "args": argparse.Namespace(rate=0.1), "best": np.float64(0.5)}
torch.save(content, FIXTURES / "zipped.pth")
torch.save(content, FIXTURES / "unzipped.pth", _use_new_zipfile_serialization=False)
