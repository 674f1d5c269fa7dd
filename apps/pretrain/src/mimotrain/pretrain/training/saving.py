"""Decides when a run saves, and saves beside training."""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from mimotrain.pretrain.activity import activity
from mimotrain.pretrain.checkpoints import store
from mimotrain.pretrain.checkpoints.buffers import buffer_files, gathered_buffers
from mimotrain.pretrain.checkpoints.frozen_models import starting_boxes
from mimotrain.pretrain.checkpoints.kept_files import files_to_keep
from mimotrain.pretrain.checkpoints.manifest import Manifest, Place, StoredTeacher
from mimotrain.pretrain.checkpoints.places import places_to_keep
from mimotrain.pretrain.checkpoints.same_data import RECORD_DIGESTS, VALID_DIGESTS
from mimotrain.pretrain.checkpoints.state import held_shards, own_boxes
from mimotrain.pretrain.checkpoints.writer import CheckpointWriter, Staging
from mimotrain.pretrain.config.paths import anchored
from mimotrain.pretrain.hooks.lines import is_due
from mimotrain.pretrain.records import RunError, StepRecord
from mimotrain.pretrain.runtime.frozen import teachers_among
from mimotrain.pretrain.together import is_on_every_rank
from mimotrain.pretrain.training.hook_calls import HookCalls
from mimotrain.pretrain.training.run import Run
from mimotrain.schedules import Pending, Reduction


class Saver:
    """Saves at the config's intervals, and before the run stops or fails. Every rank calls every method."""

    def __init__(self, run: Run, hooks: HookCalls) -> None:
        self._hooks = hooks
        self._run, self._settings, start = run, run.config.checkpoint, run.starting_point
        resumed = start.checkpoint if start.resumed else None
        self._writer, self._staging = CheckpointWriter(run.world, resumed), Staging(pin=run.world.device.type == "cuda")
        self._small_files: dict[str, bytes | memoryview] = {}
        self._config, self._places = anchored(run.config), dict[str, Place]()
        if run.world.rank == 0 and self._settings.save:
            self._places = places_to_keep(run.config, resumed)
            self._small_files |= files_to_keep(run.config, run.tokenizer, start.checkpoint, start.copies)
            self._small_files[RECORD_DIGESTS] = memoryview(run.train_loader.corpus.record_digests.view("u1").data)
            if run.valid_loader:
                self._small_files[VALID_DIGESTS] = run.valid_loader.corpus.record_digests.tobytes()
        if run.world.rank == 0 and resumed and run.progress.step < run.plan.horizon.train_iters:
            for folder in resumed.damaged_newer:
                store.set_aside(folder)
        self._saved_step, self._saved_at = run.progress.step, time.monotonic()
        self._frozen_writes = self._count_frozen_writes()
        self._starting = starting_boxes(run.frozen_models.values())
        self._in_flight: Future[None] | None = None
        self._unlogged_wait_s = 0.0
        self._time_is_up: Pending[bool] = lambda: False
        self._has_failed: Pending[bool] = lambda: False

    def poll(self, reduction: Reduction) -> None:
        """Lets the ranks agree, through `reduction`, on what each sees at another moment."""
        minutes, saving = self._settings.save_interval_in_mins, self._in_flight
        self._time_is_up = reduction.any(bool(minutes and time.monotonic() - self._saved_at >= 60 * minutes))
        self._has_failed = reduction.any(bool(saving and saving.done() and saving.exception()))

    def with_wait(self, record: StepRecord) -> StepRecord:
        """Adds the time that training has waited for saves to the next record that is logged."""
        if not (self._unlogged_wait_s and is_due(record, self._run.config.train.log_interval)):
            return record
        waited, self._unlogged_wait_s = self._unlogged_wait_s, 0.0
        return dataclasses.replace(record, metrics={**record.metrics, "checkpoint_wait_s": waited})

    def after_step(self, record: StepRecord) -> None:
        settings = self._settings
        if record.last or (settings.save_interval and record.step % settings.save_interval == 0):
            self._save(in_background=settings.async_save and not record.last)
        elif self._time_is_up():
            # They are there against a crash, unless keep_last has no other saves to count.
            self._save(settings.async_save, temporary=bool(settings.save_interval or not settings.keep_last))
        elif self._has_failed():
            self._wait()

    def after_error(self, error: Exception) -> None:
        """Saves the last sound step if the ranks can still agree, and says in a note on `error` what came of it."""
        run = self._run
        if not (run.can_be_saved and (run.world.size == 1 or is_on_every_rank(error))):
            with contextlib.suppress(Exception):  # The other ranks' threads may yet finish it.
                self._wait()
            return
        try:
            self._wait()
            if self._settings.save and run.progress.step > self._saved_step:
                self._save(in_background=False)
                how = (
                    "and the same command resumes from it" if self._settings.save_optimizer else "without the optimizer"
                )
                error.add_note(f"Step {run.progress.step} was saved, {how}.")
        except RunError as failure:
            error.add_note(f"Also: {failure}")

    def _save(self, in_background: bool, temporary: bool = False) -> None:
        if not self._settings.save:
            return
        run, started = self._run, time.perf_counter()
        self._wait()
        self._saved_step, self._saved_at = run.progress.step, time.monotonic()
        trained = own_boxes(run.modules, run.optimizer, trainable=True, with_moments=self._settings.save_optimizer)
        has_frozen, link = self._frozen_state()
        frozen = own_boxes(run.modules, run.optimizer, trainable=False) + self._starting if has_frozen else None
        if in_background:
            trained = self._staging.copies_of(trained)
            # Weights that have not changed since the last save need no copy, even if they must be written after all.
            # Under an FSDP, though, each step swaps the starting model's in place.
            if frozen and (not link or (self._starting and run.config.parallel.uses_fsdp)):
                frozen = Staging(pin=False).copies_of(frozen)
        small_files = self._small_files | dict(self._hooks.state_files())
        if run.description.settings.has_own_buffers:
            small_files |= buffer_files(gathered_buffers(run.modules, run.world))
        manifest = self._manifest(temporary)
        write = functools.partial(self._writer.write, manifest, trained, frozen, small_files, link_frozen=link)
        if in_background:
            self._in_flight = _in_thread(write)
        else:
            with activity(f"Saving step {run.progress.step}"):
                write()
        self._unlogged_wait_s += time.perf_counter() - started

    def _wait(self) -> None:
        """Waits for the save that is under way, and raises if it has failed."""
        saving, self._in_flight = self._in_flight, None
        if saving:
            with activity("Waiting for the last save"):
                saving.result()

    def _frozen_state(self) -> tuple[bool, bool]:
        """Tells whether any rank has frozen weights, and whether they are still those of the last checkpoint."""
        world, writes = self._run.world, self._count_frozen_writes()
        stale = writes != self._frozen_writes or (world.rank == 0 and not self._writer.can_link_frozen_weights())
        self._frozen_writes = writes
        has_frozen, is_stale = zip(*world.all_gather((bool(writes or self._starting), stale)).values(), strict=True)
        return any(has_frozen), any(has_frozen) and not any(is_stale)

    def _count_frozen_writes(self) -> list[int]:
        """Returns torch's count of writes to each frozen shard. A forward step of the user's might change one."""
        frozen = held_shards(self._run.modules, self._run.optimizer, trainable=False)
        return [shard.main._version for _, shard, _ in frozen]

    def _manifest(self, temporary: bool) -> Manifest:
        run, corpus = self._run, self._run.train_loader.corpus
        return Manifest(
            config=self._config,
            progress=run.progress,
            updates=run.optimizer.updates,
            batch_sizes=[phase for phase in run.plan.schedule.phases if phase.step <= run.progress.step],
            recent_losses=list(run.recent_losses),
            bad_steps_in_a_row=run.bad_steps_in_a_row,
            data_fingerprint=corpus.fingerprint,
            valid_fingerprint=run.valid_loader.corpus.fingerprint if run.valid_loader else None,
            places=self._places,
            conversations=corpus.has_conversations or bool(run.config.model.encoders),
            videos=corpus.has_videos,
            skipped_records=sorted(run.train_loader.skipped),
            files={},
            bitwise_conditions=run.context.numerics.conditions(),
            objective=run.objective.identity,
            teachers={
                name: StoredTeacher(origin=teacher.origin, digest=teacher.digest)
                for name, teacher in teachers_among(run.frozen_models).items()
            },
            temporary=temporary,
            new_tokens=run.description.new_tokens,
        )


def _in_thread(action: Callable[[], None]) -> Future[None]:
    """Starts `action` in a thread that, unlike an executor's, a second Ctrl-C need not wait for."""
    outcome = Future[None]()

    def run() -> None:
        try:
            action()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="checkpoint", daemon=True).start()
    return outcome
