"""The verdict on the file that `optimize` chose."""

from edgekit.budgets.checks import with_latency_check, with_size_check
from edgekit.optimization.accuracy import measure_on_split
from edgekit.optimization.inputs import SearchInputs
from edgekit.pipeline.build import Built
from edgekit.pipeline.verify import verify
from edgekit.results.report import Report
from edgekit.results.tradeoff import Structure, TradeOff
from edgekit.tasks.verdict import drop_limit


def verify_chosen(inputs: SearchInputs, trade_off: TradeOff, built: Built) -> Report:
    """Report figures from samples and timings that took no part in the choice, and add the failed checks."""
    setting = trade_off.candidates[trade_off.chosen].setting
    side = setting.structure.side
    report = verify(
        inputs.prepared,
        [built],
        test_data=inputs.test_data(side),
        reference=inputs.reference(inputs.test_data(None), side),
        restructured=setting.structure != Structure(),
    )
    report = report.model_copy(update={"trade_off": trade_off})
    if inputs.prepared.val is None:
        report = report.with_findings(_validation_failures(inputs, trade_off, built), _saturation_notes(inputs))
    report = with_size_check(report, trade_off.max_size_bytes)
    report = with_latency_check(report, built.path, inputs.prepared.device, trade_off.max_latency_ms)
    if report.ok:
        return report

    advice = []
    if inputs.training is None:
        advice.append("--train DATA lets a pruned model recover")
    limits_activations = trade_off.max_latency_ms or trade_off.max_ram_bytes
    if side is None and limits_activations and inputs.prepared.source.data.holds_images:
        advice.append("--min-input-size allows smaller images")
    if built.format == "tflite" and trade_off.max_size_bytes:
        advice.append("ONNX and native code store weights in fewer bits than TFLite does")
    return report.with_findings([f"this is the nearest of {len(trade_off.candidates)} candidates: {setting}"], advice)


def _validation_failures(inputs: SearchInputs, trade_off: TradeOff, built: Built) -> list[str]:
    """Check what the test split cannot show. These samples took part in the choice, so they give no reported figure."""
    splits = {"samples that were held out of --train": inputs.training_validation}
    if inputs.is_saturated_on(inputs.validation):
        splits["samples of --calib"] = inputs.validation
    setting = trade_off.candidates[trade_off.chosen].setting
    max_drop = drop_limit(trade_off.max_drop)
    failures = []
    for name, split in splits.items():
        if split is None:
            continue
        measured = measure_on_split(inputs, setting, built.path, split)
        found = [*measured.faults]
        if measured.drop is not None and measured.drop > max_drop:
            drop = f"the expected drop is {measured.drop:.1f} points, more than the {max_drop:g} allowed"
            found.append(f"{built.path.name}: {drop}")
        failures += [f"{each}, on {len(split.at(None))} {name}" for each in found]
    return failures


def _saturation_notes(inputs: SearchInputs) -> list[str]:
    if not inputs.is_saturated_on(inputs.validation):
        return []
    return [
        f"{inputs.prepared.model.name} is sure of nearly all of --calib. If it was trained on those samples, go by the "
        "chosen candidate's expected drop, which allows for harder ones, or give --val"
    ]
