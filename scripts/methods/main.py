"""Measure each method beside its plain alternative, for the table in docs/benchmarks/methods.md.

Finished trials are kept in WORK_FOLDER and reused. On one core, all take about an hour.
"""

import argparse
import statistics
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import gans
import pruning
import storage
import students
from data_folders import FASHION_MNIST, PHOTOS
from doc_tables import DocTable, Row, add_write_option
from trials import Comparison, Trial, Workspace

METHODS = DocTable(
    "methods",
    ["Method", "Plain alternative", "Metric", "Result", "Plain", "Difference", "kB", "Plain, kB"],
    text_columns=3,
)
GROUPS = {module.__name__: module for module in (pruning, storage, students, gans)}


def row_of(comparison: Comparison, workspace: Workspace, seeds: range) -> Row:
    def values(trial: Trial, figure: str) -> list[float]:
        return [trial.figures(workspace, seed).get(figure, 0) for seed in seeds]

    trials = (comparison.trial, comparison.plain_trial)
    results, plain_results = (values(trial, comparison.metric) for trial in trials)
    differences = [result - plain for result, plain in zip(results, plain_results, strict=True)]
    difference = f"{statistics.fmean(differences):+.2f}"
    if len(set(differences)) > 1:
        difference += f" ± {statistics.stdev(differences) / len(seeds) ** 0.5:.2f}"
    means = [f"{statistics.fmean(each):.2f}" for each in (results, plain_results)]
    sizes = [f"{size:,.0f}" if (size := statistics.fmean(values(trial, "kB"))) else "" for trial in trials]
    return [comparison.method, comparison.alternative, comparison.metric, *means, difference, *sizes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--fashion", type=Path, default=FASHION_MNIST, help="Fashion-MNIST's IDX files")
    parser.add_argument("--photos", type=Path, default=PHOTOS, help="a folder with calib/ and val/")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--spare-test-set", action="store_true", help="test on held-out training images instead")
    add_write_option(parser)
    options = parser.parse_args()
    folder = options.work / "spared" if options.spare_test_set else options.work
    workspace = Workspace(folder, options.fashion, options.photos, options.spare_test_set)
    comparisons = [comparison for name in options.only for comparison in GROUPS[name].COMPARISONS]
    METHODS.publish([row_of(each, workspace, range(options.seeds)) for each in comparisons], options.write)


if __name__ == "__main__":
    main()
