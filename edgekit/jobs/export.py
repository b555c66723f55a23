"""From a model to files that have been loaded, compared with the model, and timed."""

from functools import partial
from pathlib import Path

from edgekit.budgets import quantities
from edgekit.files import needs_temporary_folder
from edgekit.options.declaration import takes_options
from edgekit.options.export import ExportOptions
from edgekit.output import OutputFolder
from edgekit.pipeline.calibrate import calibrate
from edgekit.pipeline.conversion import check_conversion
from edgekit.pipeline.files import is_model_file
from edgekit.pipeline.formats import with_default_formats
from edgekit.pipeline.isolation import IsolatedFormats
from edgekit.pipeline.prepare import check_recipe, prepare
from edgekit.pipeline.publish import EXPORT_FILES, claim_export, publish
from edgekit.pipeline.source import load_source, source_files
from edgekit.recipe import Recipe
from edgekit.results.report import Report
from edgekit.runtimes.targets import open_target
from edgekit.tasks.verdict import check_max_drop


@takes_options(ExportOptions)
@needs_temporary_folder()
def export(options: ExportOptions) -> Report:
    """Write `model` into `out` in each format of `to`, and report on the files as they run on `target`.

    Options that are left out come from `recipe`, or else from the default one. A failed check is in the report's
    `failures`, and so is a format that cannot be built or run: the others are still written. Bad input, or the failure
    of every format, raises `InputError` and leaves `out` as it was.
    """
    check_max_drop(options.quantization.max_drop)
    recipe = Recipe.of(options.recipe, options.fast, options.source.weights)
    recipe = recipe.with_options(to=options.to, nms=options.nms, **vars(options.quantization), **vars(options.native))
    recipe = recipe.with_options(
        max_ram=quantities.ram_bytes(options.max_ram), learning_time=quantities.learning_seconds(options.learning_time)
    )
    recipe, notes = with_default_formats(recipe)
    has_samples, has_metric = options.calib is not None, options.metric is not None
    check_recipe(recipe, has_samples or is_model_file(options.model), has_metric)

    source = load_source(options.model, options.calib, options.source, recipe)
    if source.model.quantization:  # only such a file needs no samples
        check_conversion(source.model, recipe, options)
    else:
        check_recipe(recipe, has_samples, has_metric)
    inputs = [*source_files(options.model, options.source, recipe), options.calib, options.val, options.recipe]
    folder = OutputFolder(Path(options.out), "export", inputs)
    folder = claim_export(
        folder, recipe, source.model.labels, source.model.preprocessing, source.model.task.decoder_file
    )

    with (
        IsolatedFormats(recipe.to, partial(open_target, options.target)) as formats,
        prepare(source, formats.available(recipe), formats.device, options.val, options.metric) as prepared,
    ):
        calibrated = calibrate(prepared.captured, prepared.splits)
        with folder.writing(stale=EXPORT_FILES) as scratch:
            files = formats.build(prepared, calibrated, scratch, options.refine)
            del calibrated  # its statistics are the largest thing in memory
            files, report = formats.verify(prepared, files)
            settled = prepared.recipe.with_options(to=recipe.to)
            return publish(files, settled, report.with_findings(notes=notes), folder, prepared.model.task.decoder_file)
