"""The zoo: each model's builder, preprocessing and published weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from edgekit.data import Preprocessing, imagenet_labels
from edgekit.errors import InputError
from edgekit.models import mobilenet, published
from edgekit.models.card import Origin, for_channels, update_card
from edgekit.models.download import WeightsUnavailable, fetch, read_weights
from edgekit.models.ghostnet import ghostnet
from edgekit.models.mobilenext import mobilenext
from edgekit.models.shufflenet import shufflenet_v1, shufflenet_v2
from edgekit.models.untrained import mark_untrained
from edgekit.models.xception import xception

_MEAN, _STD, _HALF = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), (0.5, 0.5, 0.5)
IMAGENET = Preprocessing(size=(224, 224), resize=256, interpolation="bicubic", mean=_MEAN, std=_STD)


@dataclass(frozen=True)
class Entry:
    build: Callable[[float, int, int], nn.Module]
    """Takes the width, the classes and the input channels."""
    naming: published.Naming | None = None
    weights: dict[float, str] = field(default_factory=dict)
    """A Hugging Face repository or a URL for each width that has published weights."""
    preprocessing: Preprocessing = field(default_factory=lambda: IMAGENET)


ZOO = {
    "mobilenet_v1": Entry(
        mobilenet.mobilenet_v1,
        published.MOBILENET,
        {1.0: "timm/mobilenetv1_100.ra4_e3600_r224_in1k"},
        IMAGENET.model_copy(update={"mean": _HALF, "std": _HALF}),
    ),
    "mobilenet_v2": Entry(
        mobilenet.mobilenet_v2,
        published.MOBILENET,
        {
            0.5: "timm/mobilenetv2_050.lamb_in1k",
            1.0: "timm/mobilenetv2_100.ra_in1k",
            1.4: "timm/mobilenetv2_140.ra_in1k",
        },
    ),
    "mobilenet_v3_large": Entry(
        partial(mobilenet.mobilenet_v3, mobilenet.V3_LARGE, 1280),
        published.MOBILENET_V3_LARGE,
        {1.0: "timm/mobilenetv3_large_100.ra_in1k"},
    ),
    "mobilenet_v3_small": Entry(
        partial(mobilenet.mobilenet_v3, mobilenet.V3_SMALL, 1024),
        published.MOBILENET_V3_SMALL,
        {1.0: "timm/mobilenetv3_small_100.lamb_in1k"},
    ),
    "shufflenet_v1": Entry(shufflenet_v1),
    "shufflenet_v2": Entry(
        shufflenet_v2,
        published.SHUFFLENET_V2,
        {
            0.5: "https://download.pytorch.org/models/shufflenetv2_x0.5-f707e7126e.pth",
            1.0: "https://download.pytorch.org/models/shufflenetv2_x1-5666bf0f80.pth",
        },
        IMAGENET.model_copy(update={"interpolation": "bilinear"}),
    ),
    "xception": Entry(
        xception,
        published.XCEPTION,
        {1.0: "https://github.com/rwightman/pytorch-image-models/releases/download/v0.1-cadene/xception-43020ad28.pth"},
        Preprocessing(size=(299, 299), resize=333, interpolation="bicubic", mean=_HALF, std=_HALF),
    ),
    "ghostnet": Entry(ghostnet, published.GHOSTNET, {1.0: "timm/ghostnet_100.in1k"}),
    "mobilenext": Entry(mobilenext),
}


def names() -> list[str]:
    return list(ZOO)


def create(
    name: str, pretrained: bool = False, width: float = 1.0, num_classes: int = 1000, in_channels: int = 3
) -> nn.Module:
    """Build a zoo model, in eval mode if it is pretrained. `pretrained=True` raises if it cannot get the weights.

    A pretrained model with other than 1,000 classes gets a fresh classifier.
    """
    if name not in ZOO:
        raise InputError(f"unknown model {name!r}; the zoo has {', '.join(ZOO)}")
    if not (0 < width < math.inf and num_classes > 0 and in_channels > 0):
        raise InputError(f"width, classes and channels must be positive, not {width}, {num_classes} and {in_channels}")
    entry = ZOO[name]
    model = entry.build(width, num_classes, in_channels)
    origin = Origin(model=name, width=width, num_classes=num_classes, in_channels=in_channels)
    update_card(model, name=name, origin=origin, preprocessing=for_channels(entry.preprocessing, in_channels))
    mark_untrained(model)
    if not pretrained:
        return model
    if entry.naming is None or width not in entry.weights:
        raise WeightsUnavailable(f"edgekit knows no published weights for {name} at width {width}")
    state = entry.naming.translate(model, read_weights(fetch(entry.weights[width])))
    stem = next(iter(state))
    state[stem] = _spread_over_channels(state[stem], in_channels)
    if num_classes == 1000:
        update_card(model, labels=imagenet_labels())
    else:
        state |= model.get_submodule("classifier").state_dict(prefix="classifier.")
    model.load_state_dict(state)
    return model.eval()


def _spread_over_channels(weight_oihw: Tensor, channels: int) -> Tensor:
    """A stem for another number of channels that answers a grey image as the original does."""
    if channels == weight_oihw.shape[1]:
        return weight_oihw
    return torch.cat([weight_oihw.sum(1, keepdim=True) / channels] * channels, dim=1)
