"""The training loop. The same code runs on a CPU, on a GPU, or in several processes.

A step's batch, dropout and augmentation depend only on the seed and the step's number. So a run that resumes from a
snapshot needs no generator's state, and ends with the same weights as one that never stopped.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edgekit.errors import InputError
from edgekit.progress import console, track
from edgekit.results.training import History, Record
from edgekit.training.accelerator import open_accelerator
from edgekit.training.augment import augment
from edgekit.training.objective import Objective
from edgekit.training.placement import on_device
from edgekit.training.samples import Samples
from edgekit.training.schedule import Schedule
from edgekit.training.scores import evaluating
from edgekit.training.snapshot import Snapshot, run_digest

MAX_RECORDS = 20
"""A heuristic: enough to show a loss curve, while a run of many short epochs spends little time on validation."""
_MIN_PRUNED_SHARE = 0.001
"""A tensor with more exact zeros than this was pruned. A heuristic: chance gives far fewer, and pruning far more."""


def fit(
    objective: Objective,
    samples: Samples,
    schedule: Schedule,
    score: Callable[[nn.Module], float] | None = None,
    snapshot: Path | None = None,
    snapshot_seconds: float = 30,
    keep_zeros: bool = True,
    quiet: bool = False,
    keep_best: bool = True,
) -> History:
    """Train `objective.model` in place on `samples`, and return the losses and scores.

    The model ends in eval mode, on the device that it came from. The caller's random state is left as it was.

    `score` evaluates the model on validation data, and higher is better. It is called at the start and after each
    epoch, or 20 times in a longer run, and the best weights are the ones kept. Without `keep_best` the last ones are.

    With `snapshot`, the state is saved to that file every `snapshot_seconds`, and a run that finds the file resumes
    from it. Delete it once the result is stored. `keep_zeros` holds pruned weights at zero. `quiet` prints no losses.
    """
    total_steps = schedule.total_steps(len(samples))
    steps_per_epoch = schedule.steps_per_epoch(len(samples))
    record_interval = steps_per_epoch * math.ceil(total_steps / steps_per_epoch / MAX_RECORDS)
    description = repr(objective)  # taken before `on_device` changes any layer's padding mode

    with open_accelerator() as accelerator, on_device(objective, samples, accelerator.device):
        optimizer = schedule.create_optimizer(objective)
        pruning_masks = _pruning_masks(objective.model) if keep_zeros else []
        monitor = _Monitor(objective, score, keep_best, accelerator, total_steps, quiet)
        state_file = None
        if snapshot:
            digest = run_digest(objective, description, schedule.model_dump_json(), samples.digest())
            state_file = Snapshot(snapshot, digest, objective, optimizer)
        if state_file and state_file.path.exists():
            monitor.history, monitor.best_weights = state_file.restore()
        else:
            monitor.record()

        prepared_objective, prepared_optimizer = accelerator.prepare(objective.train(), optimizer)
        steps = range(monitor.history.steps, total_steps)
        batches = _batch_rows(len(samples), schedule, steps.start, accelerator.process_index, accelerator.num_processes)
        last_saved = time.monotonic()
        for step in track(steps, "Training") if accelerator.is_main_process else steps:
            _seed_step(schedule.seed, step, accelerator.process_index, accelerator.device)
            inputs, labels = samples.take(next(batches), accelerator.device)
            loss = prepared_objective(augment(inputs, schedule.augment), labels)
            loss_value = loss.item()
            steps_done = step + 1
            if not math.isfinite(loss_value):
                raise InputError(
                    f"the loss is {loss_value} at step {steps_done}: try a learning rate below {schedule.lr}"
                )

            accelerator.backward(loss)
            for group in optimizer.param_groups:
                group["lr"] = schedule.lr_at(step, total_steps) * group["lr_scale"]
            prepared_optimizer.step()
            prepared_optimizer.zero_grad()
            with torch.no_grad():
                objective.after_step(steps_done, total_steps)
                for weight, is_pruned in pruning_masks:
                    weight.masked_fill_(is_pruned, 0)

            monitor.count_step(loss_value)
            is_last = steps_done == total_steps
            if is_last or steps_done % record_interval == 0:
                monitor.record()
            snapshot_is_due = is_last or time.monotonic() - last_saved >= snapshot_seconds
            if state_file and snapshot_is_due and accelerator.is_main_process:
                state_file.save(monitor.history, monitor.best_weights)
                last_saved = time.monotonic()

        if monitor.best_weights:
            objective.model.load_state_dict(monitor.best_weights)
        if accelerator.num_processes > 1:  # each has its own batch-norm statistics from the last step
            for buffer in objective.model.buffers():
                torch.distributed.broadcast(buffer, src=0)
        accelerator.wait_for_everyone()
    return monitor.history


@dataclass
class _Monitor:
    """Keeps the history of a run, and the weights that had the best validation score."""

    objective: Objective
    score: Callable[[nn.Module], float] | None
    keep_best: bool
    accelerator: Any
    total_steps: int
    quiet: bool
    history: History = field(default_factory=History)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    recent_losses: list[float] = field(default_factory=list)

    def count_step(self, loss: float) -> None:
        self.history.steps += 1
        self.recent_losses.append(loss)

    def record(self) -> None:
        """Add the mean loss since the last record, and the model's score, to the history."""
        loss = float(np.mean(self.recent_losses)) if self.recent_losses else None
        self.recent_losses.clear()
        score = self._validation_score()
        record = Record(step=self.history.steps, loss=loss, score=score)
        self.history.records.append(record)

        best = self.history.best
        if self.keep_best and score is not None and (best is None or score >= (best.score or 0)):
            self.history.best = record
            self.best_weights = {name: tensor.clone() for name, tensor in self.objective.model.state_dict().items()}
        if loss is not None and self.accelerator.is_main_process and not self.quiet:
            validation = "" if score is None else f", validation {score:.4g}"
            console.print(f"step {record.step}/{self.total_steps}: loss {loss:.4g}{validation}", highlight=False)

    def _validation_score(self) -> float | None:
        if self.score is None:
            return None
        with evaluating(self.objective):
            score = self.score(self.objective.model)
        if self.accelerator.num_processes > 1:  # all take the first one's score, so that they keep the same weights
            scores = self.accelerator.gather(torch.tensor([score], device=self.accelerator.device))
            return float(scores[0])
        return score


def _pruning_masks(model: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Return each pruned weight tensor with the mask of its zeros.

    A tensor that is all zeros was initialized so, and must be free to grow.
    """
    masks: list[tuple[Tensor, Tensor]] = []
    for weight in model.parameters():
        if weight.ndim > 1:
            is_zero = weight == 0
            if _MIN_PRUNED_SHARE < is_zero.float().mean() < 1:
                masks.append((weight, is_zero))
    return masks


def _batch_rows(
    sample_count: int, schedule: Schedule, first_step: int, rank: int, processes: int
) -> Iterator[np.ndarray]:
    """Yield, for each step from `first_step` on, the indices of this process's part of the batch."""
    batch_size = min(schedule.batch_size, sample_count)
    if batch_size < 2 * processes:  # batch norm cannot train on one sample
        raise InputError(f"each of {processes} process(es) needs two samples a step, but a batch has {batch_size}")
    steps_per_epoch = schedule.steps_per_epoch(sample_count)
    epoch, first_batch = divmod(first_step, steps_per_epoch)
    while True:
        order = np.random.default_rng([schedule.seed, epoch]).permutation(sample_count)
        for index in range(first_batch, steps_per_epoch):
            batch = order[index * batch_size : (index + 1) * batch_size]
            yield batch[rank::processes]
        epoch += 1
        first_batch = 0


def _seed_step(seed: int, step: int, rank: int, device: torch.device) -> None:
    """Seed torch's generators for one step of one process."""
    step_seed = int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0])
    torch.default_generator.manual_seed(step_seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(step_seed)
