"""What an export does differently for a model that came quantized. Its integers are kept, so few options apply."""

from edgekit.errors import InputError
from edgekit.graph.source_quantization import IntegerPort
from edgekit.options.export import ExportOptions
from edgekit.pipeline.source_model import SourceModel
from edgekit.recipe import Recipe

REQUANTIZE = "to quantize it anew, export it with --precision float32, and then that file"


def check_conversion(model: SourceModel, recipe: Recipe, options: ExportOptions) -> None:
    """Refuse the options that would change a quantized model's integers or its ports."""
    source = model.quantization
    if source is None or recipe.precision != "int8":
        return
    is_given = {
        "--storage": recipe.storage is not None,
        "--max-drop": recipe.max_drop is not None,
        "--learning-time": bool(recipe.learning_time),
        "a recipe's `layers`": bool(recipe.layers),
        "`refine`": options.refine is not None,
    }
    for option in (name for name, given in is_given.items() if given):
        raise InputError(f"{model.name} is already quantized, so {option} cannot apply: {REQUANTIZE}")
    _check_port_type(model, "input", options.quantization.input, recipe.input, [*source.inputs.values()])
    _check_port_type(model, "output", options.quantization.output, recipe.output, [*source.outputs.values()])


def _check_port_type(model: SourceModel, side: str, given: str | None, in_recipe: str, own: list[IntegerPort]) -> None:
    """A recipe has float32 where nothing was asked for."""
    own_types = {port.dtype for port in own} or {"float32"}
    if (given or in_recipe != "float32") and own_types != {in_recipe}:
        raise InputError(
            f"{model.name} is already quantized, and its {side}s stay {' and '.join(sorted(own_types))}: "
            f"leave out --{side}, or, {REQUANTIZE}"
        )
