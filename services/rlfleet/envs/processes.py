"""Gymnasium environments that step side by side, in processes of their own."""

import logging
import multiprocessing
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise

import numpy as np

from rlfleet.core.errors import RunFailure
from rlfleet.core.settings import EnvSettings
from rlfleet.core.spaces import Array, EnvSpec, Step
from rlfleet.envs import worker
from rlfleet.envs.base import FAULTS_IN_A_ROW, VectorEnv

log = logging.getLogger(__name__)

_CLOSING_SECONDS = 5.0


class _Worker:
    def __init__(self, settings: EnvSettings, envs: slice, seed: int) -> None:
        # A fork would copy the actor's threads' locks, and its memory as that changes.
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        arguments = theirs, settings.model_dump_json(), envs.stop - envs.start, seed, envs.start
        self.process = context.Process(target=worker.work, args=arguments)
        self.process.start()
        theirs.close()

    def send(self, message: bytes) -> None:
        # If it has died, the wait for its answer finds that out.
        with suppress(ConnectionError):
            self.pipe.send_bytes(message)

    def end(self, deadline: float) -> int | None:
        self.pipe.close()
        self.process.join(max(0.0, deadline - time.monotonic()))
        self.process.kill()
        self.process.join()
        return self.process.exitcode


class ProcessEnvs(VectorEnv):
    """A process that dies is named and replaced, and its environments start new episodes."""

    def __init__(
        self, settings: EnvSettings, *, count: int, seed: int, on_progress: Callable[[], None]
    ) -> None:
        self.count, self._settings, self._on_progress = count, settings, on_progress
        self._rng = np.random.default_rng(seed)
        edges = np.linspace(0, count, min(count, settings.processes) + 1).astype(int).tolist()
        self._shares = [slice(*pair) for pair in pairwise(edges)]
        self._deaths = [0] * len(self._shares)
        self._workers = [self._start(share) for share in self._shares]
        try:
            for index in range(len(self._workers)):
                self.spec = EnvSpec.model_validate_json(self._answer(index, worker.SPEC))
        except BaseException:
            self.close()
            raise

    def reset(self) -> Step:
        return self._exchange([worker.RESET] * len(self._shares))

    def step(self, actions: Array) -> Step:
        return self._exchange([worker.encode_actions(actions[share]) for share in self._shares])

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSING_SECONDS
        for each in self._workers:
            each.pipe.close()
        for each in self._workers:
            each.end(deadline)

    def whereabouts(self) -> str:
        share = self._shares[self._busy]
        span = f"{share.start} to {share.stop - 1}"
        return f"the process of environments {span} of {self._settings.name}"

    def _start(self, share: slice) -> _Worker:
        return _Worker(self._settings, share, int(self._rng.integers(2**31 - 1)))

    def _exchange(self, messages: list[bytes]) -> Step:
        for each, message in zip(self._workers, messages, strict=True):
            each.send(message)
        step = Step.blank(self.spec, self.count)
        for index, share in enumerate(self._shares):
            data, offset = self._answer(index, worker.STEP), 0
            for array in worker.arrays_of(step):
                rows = array[share]
                rows.ravel()[:] = np.frombuffer(data, rows.dtype, rows.size, offset)
                offset += rows.nbytes
            if step.last[share].any():
                self._deaths[index] = 0
        return step

    def _answer(self, index: int, wanted: bytes) -> bytes:
        self._busy = index
        while True:
            self._on_progress()
            try:
                message = self._workers[index].pipe.recv_bytes()
            except (EOFError, ConnectionError):
                self._replace(index)
                if wanted == worker.STEP:
                    self._workers[index].send(worker.RESET)
                continue
            kind, body = message[:1], message[1:]
            if kind == wanted:
                return body
            if kind == worker.FAILURE:
                raise RunFailure(body.decode())
            if kind == worker.FAULT:
                self.faults += 1
                log.warning("%s", body.decode())

    def _replace(self, index: int) -> None:
        code = self._workers[index].end(time.monotonic() + _CLOSING_SECONDS)
        fault = f"Exit code {code} ended {self.whereabouts()}."
        self.faults += 1
        self._deaths[index] += 1
        if self._deaths[index] >= FAULTS_IN_A_ROW:
            raise RunFailure(f"{fault} That is the {FAULTS_IN_A_ROW}th time in a row.")
        log.warning("%s Its episodes are dropped, and it is replaced.", fault)
        self._workers[index] = self._start(self._shares[index])
