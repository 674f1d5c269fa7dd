"""Writes a run's config and checkpoints."""

import shutil
from collections.abc import Callable
from pathlib import Path

from torch.distributed.checkpoint import CheckpointException

from mimotrain.pretrain.checkpoints import store
from mimotrain.pretrain.checkpoints.manifest import Manifest, StoredFile
from mimotrain.pretrain.checkpoints.state import state_boxes
from mimotrain.pretrain.checkpoints.tensors import write_tensors
from mimotrain.pretrain.records import Hook, RunError, RunInfo, StepRecord
from mimotrain.pretrain.runtime.bitwise import conditions
from mimotrain.pretrain.training.output_dir import write_config
from mimotrain.pretrain.training.run import Run


class CheckpointHook(Hook):
    """Saves at every `checkpoint.save_interval`, and before the run stops."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def before_run(self, info: RunInfo) -> None:
        if info.rank == 0 and info.progress.step < info.train_iters:
            write_config(self._run.config)
            start = self._run.starting_point
            if start.checkpoint and start.resumed:
                for folder in start.checkpoint.damaged_newer:
                    store.set_aside(folder)

    def after_step(self, record: StepRecord) -> None:
        settings = self._run.config.checkpoint
        if settings.save and (record.last or (settings.save_interval and record.step % settings.save_interval == 0)):
            save(self._run)

    def save_before_error(self) -> None:
        """Saves a run that an error is about to end, although its weights are sound."""
        if self._run.config.checkpoint.save:
            save(self._run)


def save(run: Run) -> None:
    """Writes a checkpoint, whole or not at all, and only then prunes older ones. Every rank must call this."""
    world, output_dir = run.world, run.config.output_dir
    folder = store.folder_for(output_dir, run.progress.step)
    draft = store.draft_of(folder)

    def collectively(action: Callable[[], object], acting: bool) -> None:
        """Runs `action` on the ranks that are `acting`, waits for them, and raises any failure on every rank."""
        problem = None
        try:
            if acting:
                action()
        except (OSError, CheckpointException) as error:
            problem = _cause(error, output_dir)
        for message in world.share(problem).values():
            if world.rank == 0:
                shutil.rmtree(draft, ignore_errors=True)
            raise RunError(
                f"cannot save step {run.progress.step} to {folder}: {message}\nEarlier checkpoints are whole."
            )

    def write() -> None:
        write_tensors(draft, state_boxes(run.modules, run.optimizer, saving=True), world.host_group)

    def commit() -> None:
        # Each rank has hashed the file that it wrote, which its own machine has cached.
        files = {name: stored for theirs in everyone.values() for name, stored in theirs.items()}
        files |= {path.name: StoredFile.of(path) for path in draft.iterdir() if path.name not in files}
        store.commit(folder, _manifest(run, files))
        if keep := run.config.checkpoint.keep_last:
            store.prune(output_dir, keep)

    collectively(lambda: store.begin(folder), world.rank == 0)
    collectively(lambda: list(draft.parent.iterdir()), True)  # Makes a network file system look again.
    collectively(write, True)
    everyone = world.share({path.name: StoredFile.of(path) for path in draft.glob(f"__{world.rank}_*")})
    collectively(commit, world.rank == 0)


def _manifest(run: Run, files: dict[str, StoredFile]) -> Manifest:
    return Manifest(
        config=run.config,
        progress=run.progress,
        updates=run.optimizer.updates,
        batch_sizes=[phase for phase in run.plan.schedule.phases if phase.step <= run.progress.step],
        recent_losses=list(run.recent_losses),
        bad_steps_in_a_row=run.bad_steps_in_a_row,
        data_fingerprint=run.train_loader.fingerprint,
        conversations=run.train_loader.corpus.turns(0) is not None or bool(run.config.model.encoders),
        skipped_records=sorted(run.train_loader.skipped),
        files=files,
        bitwise_conditions=conditions(run.config, run.world.device, run.context.dtype),
    )


def _cause(error: BaseException, output_dir: Path) -> str:
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    while not isinstance(error, OSError) and error.__context__:
        error = error.__context__
    free = f" The disk has {shutil.disk_usage(output_dir).free / 1e6:,.0f} MB free." if output_dir.exists() else ""
    return f"{getattr(error, 'strerror', None) or error}.{free}"
