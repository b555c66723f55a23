"""The zoo: each model's builder, preprocessing and published weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from edgekit.data import Preprocessing, imagenet_labels
from edgekit.errors import InputError
from edgekit.models import mobilenet, published, small, translation
from edgekit.models.card import Origin, for_channels, update_card
from edgekit.models.download import WeightsUnavailable, fetch, read_weights
from edgekit.models.ghostnet import ghostnet
from edgekit.models.mobilenext import mobilenext
from edgekit.models.shufflenet import shufflenet_v1, shufflenet_v2
from edgekit.models.untrained import mark_untrained
from edgekit.models.xception import xception

_MEAN, _STD, _HALF = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), (0.5, 0.5, 0.5)
IMAGENET = Preprocessing(size=(224, 224), resize=256, interpolation="bicubic", mean=_MEAN, std=_STD)
_GREY_28 = Preprocessing(size=(28, 28), resize=None, interpolation="bilinear", mean=(0.5,), std=(0.5,))


@dataclass(frozen=True)
class Entry:
    build: Callable[[float, int, int], nn.Module]
    """Takes the width, the classes and the input channels."""
    naming: published.Naming | None = None
    weights: dict[float, str] = field(default_factory=dict)
    """A Hugging Face repository or a URL for each width that has published weights."""
    preprocessing: Preprocessing = field(default_factory=lambda: IMAGENET)
    num_classes: int = 1000


IMAGENET_MODELS = {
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
SMALL_MODELS = {
    "sandglass_tiny": Entry(small.sandglass_tiny, preprocessing=_GREY_28, num_classes=10),
    "ghost_tiny": Entry(small.ghost_tiny, preprocessing=_GREY_28, num_classes=10),
    "lenet": Entry(small.lenet, preprocessing=_GREY_28, num_classes=10),
    "resnet20": Entry(small.resnet20, preprocessing=Preprocessing(size=(32, 32), resize=None), num_classes=10),
    "generator": Entry(
        translation.generator,
        preprocessing=Preprocessing(size=(64, 64), resize=64, mean=_HALF, std=_HALF),
        num_classes=3,
    ),
}
ZOO = IMAGENET_MODELS | SMALL_MODELS


def names(small: bool = False) -> list[str]:
    """The ImageNet models or, with `small`, those that are meant to be trained from scratch on small images."""
    return list(SMALL_MODELS if small else IMAGENET_MODELS)


def create(
    name: str,
    pretrained: bool = False,
    width: float = 1.0,
    num_classes: int | None = None,
    in_channels: int | None = None,
) -> nn.Module:
    """Build a zoo model, in eval mode if it is pretrained. `pretrained=True` raises if it cannot get the weights.

    Classes and channels default to the model's own: 1,000 and 3 for ImageNet models. A pretrained model with other
    classes gets a fresh classifier.
    """
    if name not in ZOO:
        raise InputError(f"unknown model {name!r}; the zoo has {', '.join(ZOO)}")
    entry = ZOO[name]
    num_classes = entry.num_classes if num_classes is None else num_classes
    in_channels = entry.preprocessing.channels if in_channels is None else in_channels
    if not (0 < width < math.inf and num_classes > 0 and in_channels > 0):
        raise InputError(f"width, classes and channels must be positive, not {width}, {num_classes} and {in_channels}")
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
    if num_classes == entry.num_classes:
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
