"""The baseline: standard PyTorch loops with an ImageFolder, a DataLoader and timm models."""

import statistics
import time

import timm
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision import datasets, transforms

from benchmarks.speed.timing import measure_median_seconds
from benchmarks.speed.workloads import EPOCHS, Workload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class TorchBaseline:
    """A model and its data loader. With `bfloat16`, the layout is channels-last."""

    def __init__(self, workload, directory, training, workers=0, bfloat16=False, compiled=False):
        torch.backends.cudnn.benchmark = True
        workload, self.bfloat16 = Workload(*workload), bfloat16
        steps = [
            transforms.Resize(workload.size),
            *[transforms.RandomHorizontalFlip()] * training,
            transforms.ToTensor(),
            transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
        ]
        self.images = datasets.ImageFolder(directory, transforms.Compose(steps))
        self.loader = torch.utils.data.DataLoader(
            self.images,
            workload.batch_size
            if training or DEVICE == "cuda"
            else max(workload.batch_size // 4, 2),
            shuffle=training,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=DEVICE == "cuda",
        )
        self.layout = torch.channels_last if bfloat16 else torch.contiguous_format
        self.eager = _make_model(workload, len(self.images.classes)).train(training)
        self.eager.to(DEVICE, memory_format=self.layout)
        self.model = torch.compile(self.eager) if compiled else self.eager

    def __call__(self, x):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.bfloat16):
            return self.model(x.to(DEVICE, non_blocking=True, memory_format=self.layout)).float()


def _make_model(workload, classes):
    last_stride = 1 if workload.config == "market" else 2
    if workload.backbone == "convnet":
        layers, in_channels = [], 3
        for width, pool in ((32, True), (64, True), (64, False), (128, last_stride == 2)):
            layers += [
                nn.Conv2d(in_channels, width, 3, padding=1, bias=False),
                nn.BatchNorm2d(width),
            ]
            layers += [*[nn.MaxPool2d(3, 2, 1)] * pool, nn.ReLU(inplace=True)]
            in_channels = width
        return nn.Sequential(
            *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, classes)
        )
    if workload.backbone == "dinov2_small":
        return timm.create_model(
            "vit_small_patch14_dinov2", num_classes=classes, img_size=workload.size
        )
    model = timm.create_model(workload.backbone, num_classes=classes)
    for layer in model.layer4.modules():
        if isinstance(layer, nn.Conv2d) and layer.stride == (2, 2):
            layer.stride = (last_stride, last_stride)
    return model


def train(workload, directory, options):
    """Returns the median images per second after the first epoch, and the FLOPs per image."""
    baseline, speeds = TorchBaseline(workload, directory, True, **options), []
    optimizer = torch.optim.Adam(baseline.model.parameters(), 1e-4, weight_decay=1e-4, fused=True)
    for _ in range(EPOCHS):
        start_time = time.perf_counter()
        for x, y in baseline.loader:
            loss = nn.functional.cross_entropy(baseline(x), y.to(DEVICE, non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()
        speeds.append(len(baseline.images) / (time.perf_counter() - start_time))
    with FlopCounterMode(display=False) as counter:
        baseline.eager.to("meta")(x.to("meta")).sum().backward()
    return statistics.median(speeds[1:]), counter.get_total_flops() / len(x)


@torch.inference_mode()
def predict(workload, directory, options, loaded=False):
    """Predicts once. If `loaded`, returns the seconds of a second pass and of a single image."""
    baseline = TorchBaseline(workload, directory, False, **options)

    def predict_all():
        return torch.cat([baseline(x).softmax(1) for x, _ in baseline.loader]).cpu()

    if not loaded:
        return len(predict_all())
    single_seconds = measure_median_seconds(lambda: baseline(baseline.images[0][0][None]).cpu(), 21)
    return measure_median_seconds(predict_all, 1), single_seconds
