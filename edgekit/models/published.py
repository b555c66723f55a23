"""What timm and torchvision call the zoo's layers, so that their weights load without either library."""

import re
from dataclasses import dataclass

from torch import Tensor, nn

from edgekit.errors import InputError

Names = dict[str, str]


@dataclass(frozen=True)
class Naming:
    """Maps our layer names to a library's."""

    outer: Names
    block_pattern: str
    """Matches the start of each of the library's blocks. Their numbers give their order."""
    block_forms: tuple[Names, ...]
    """Names inside a block. The first form that fits is used."""

    def translate(self, model: nn.Module, theirs: dict[str, Tensor]) -> dict[str, Tensor]:
        """`theirs` under the names of `model`'s state dict."""
        known = {key.rpartition(".")[0] for key in theirs}
        prefixes = {found[0] for layer in known if (found := re.match(self.block_pattern, layer))}
        ordered = sorted(prefixes, key=lambda prefix: [int(number) for number in re.findall(r"\d+", prefix)])
        names = dict(self.outer)
        for (index, block), prefix in zip(model.get_submodule("blocks").named_children(), ordered, strict=False):
            layers = {key.rpartition(".")[0] for key in block.state_dict()}
            for form in self.block_forms:
                if all(layer in form and prefix + form[layer] in known for layer in layers):
                    names |= {f"blocks.{index}.{layer}": prefix + form[layer] for layer in layers}
                    break
        state = {}
        for key, ours in model.state_dict().items():
            layer, _, tensor = key.rpartition(".")
            found_tensor = theirs.get(f"{names.get(layer)}.{tensor}")
            if found_tensor is None and tensor != "num_batches_tracked":  # older files lack the counter
                raise InputError(f"the weights hold nothing for {key}")
            state[key] = ours if found_tensor is None else found_tensor
            if ours.ndim == 2:
                state[key] = state[key].flatten(1)  # timm writes the hidden layer as a 1×1 convolution
        return state


def _pair(ours: str, conv: str, norm: str) -> Names:
    return {f"{ours}.conv": conv, f"{ours}.norm": norm}


def _numbered(ours: str, theirs: str, first: int = 0) -> Names:
    return _pair(ours, f"{theirs}.{first}", f"{theirs}.{first + 1}")


def _separable(ours: str, conv: str, norm: str) -> Names:
    return {f"{ours}.depthwise": f"{conv}.conv1", f"{ours}.pointwise": f"{conv}.pointwise", f"{ours}.norm": norm}


def _xception_block(first: int) -> Names:
    names = _pair("shortcut", "skip", "skipbn")
    for index in range(3):
        names |= _separable(f"main.{first + 2 * index}", f"rep.{first + 3 * index}", f"rep.{first + 3 * index + 1}")
    return names


_SE = {"se.reduce": "se.conv_reduce", "se.expand": "se.conv_expand"}
_TIMM_ENDS = _pair("stem", "conv_stem", "bn1") | {"hidden": "conv_head", "classifier": "classifier"}
_TIMM_BLOCK = r"blocks\.\d+\.\d+\."
_MOBILE_BLOCKS = (
    _pair("expand", "conv_pw", "bn1")
    | _pair("depthwise", "conv_dw", "bn2")
    | _pair("project", "conv_pwl", "bn3")
    | _SE,
    _pair("depthwise", "conv_dw", "bn1") | _pair("project", "conv_pw", "bn2") | _SE,
)


def _ending_in_block(stage: int) -> Names:
    return _TIMM_ENDS | _pair("head", f"blocks.{stage}.0.conv", f"blocks.{stage}.0.bn1")


MOBILENET = Naming(_TIMM_ENDS | _pair("head", "conv_head", "bn2"), _TIMM_BLOCK, _MOBILE_BLOCKS)
MOBILENET_V3_LARGE = Naming(_ending_in_block(6), _TIMM_BLOCK, _MOBILE_BLOCKS)
MOBILENET_V3_SMALL = Naming(_ending_in_block(5), _TIMM_BLOCK, _MOBILE_BLOCKS)
GHOSTNET = Naming(
    _ending_in_block(9),
    _TIMM_BLOCK,
    (
        _numbered("expand.primary", "ghost1.primary_conv")
        | _numbered("expand.cheap", "ghost1.cheap_operation")
        | _pair("depthwise", "conv_dw", "bn_dw")
        | _SE
        | _numbered("project.primary", "ghost2.primary_conv")
        | _numbered("project.cheap", "ghost2.cheap_operation")
        | _numbered("shortcut.0", "shortcut")
        | _numbered("shortcut.1", "shortcut", 2),
    ),
)
SHUFFLENET_V2 = Naming(
    _numbered("stem.entry", "conv1") | _numbered("head", "conv5") | {"classifier": "fc"},
    r"stage\d\.\d+\.",
    (
        _numbered("side.0", "branch1")
        | _numbered("side.1", "branch1", 2)
        | _numbered("main.0", "branch2")
        | _numbered("main.1", "branch2", 3)
        | _numbered("main.2", "branch2", 5),
    ),
)
XCEPTION = Naming(
    _pair("stem.0", "conv1", "bn1")
    | _pair("stem.1", "conv2", "bn2")
    | _separable("head.0", "conv3", "bn3")
    | _separable("head.2", "conv4", "bn4")
    | {"classifier": "fc"},
    r"block\d+\.",
    (_xception_block(1), _xception_block(0)),  # the first block starts without a ReLU
)
