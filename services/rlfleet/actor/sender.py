"""Sends blocks to replay from a thread of its own, so that stepping goes on."""

import logging
import threading
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing

from rlfleet.actor.weights import WeightFollower
from rlfleet.actor.writer import SealedBlock
from rlfleet.core.manifest import Manifest
from rlfleet.runtime.mailbox import Mailbox
from rlfleet.runtime.member import Member
from rlfleet.runtime.service import RETRY_SECONDS
from rlfleet.runtime.waits import Wait
from rlfleet.wire.calls import Unreachable
from rlfleet.wire.limits import HOLD_SECONDS
from rlfleet.wire.v1 import replay_pb2 as pb

log = logging.getLogger(__name__)

_RATE_LIMIT = Wait("rate_limit", "the learner to catch up with the replay ratio")


class Sender:
    """Holds one block in flight, one in line, and the few that later items may reach into."""

    def __init__(
        self,
        member: Member,
        manifest: Manifest,
        weights: WeightFollower,
        on_stored: Callable[[int], None],
    ) -> None:
        self._member, self._weights = member, weights
        self._weights_period, self._steps_on_weights = manifest.settings.actor.weights_period, 0
        self._run_id = manifest.run_id
        self._writer = uuid.uuid4().hex[:12]
        self._on_stored = on_stored
        self._client = member.replay_client()
        self._outbox: Mailbox[pb.InsertRequest] = Mailbox()
        self._earlier: deque[pb.InsertRequest] = deque(maxlen=manifest.table.reach)
        self._closed = threading.Event()
        member.service.spawn("sender", self._send_until_closed)

    def before_step(self) -> bool:
        """A pool takes steps of any weights, so these change whenever newer ones have arrived.
        Returns whether they did."""
        has_changed = self._weights.load_if_arrived()
        self._steps_on_weights = 1 if has_changed else self._steps_on_weights + 1
        if self._steps_on_weights >= self._weights_period:
            self._weights.ask()
        return has_changed

    def send(self, block: SealedBlock, episodes: int, returns: Sequence[float]) -> None:
        """Waits, under a name, while the line is full."""
        request = pb.InsertRequest(
            run_id=self._run_id,
            writer=self._writer,
            sequence=block.sequence,
            chunks=block.chunks,
            items=block.items,
            steps=block.steps,
            episodes=episodes,
            returns=returns,
        )
        self._member.service.wait_for(
            lambda timeout: self._outbox.offer(request, timeout) or None,
            self._reason,
            self._member.tick,
        )

    def close(self) -> None:
        self._closed.set()

    def _reason(self) -> Wait:
        trouble = self._client.trouble
        return self._member.blame(Wait("replay", f"replay ({trouble})")) if trouble else _RATE_LIMIT

    def _send_until_closed(self) -> None:
        with closing(self._client):
            while not self._closed.is_set():
                if request := self._outbox.take(HOLD_SECONDS):
                    self._deliver(request)
                    self._earlier.append(request)

    def _deliver(self, request: pb.InsertRequest) -> None:
        if not self._insert(request):
            # Replay has restarted empty, or has evicted what these items reach into.
            for old in self._earlier:
                self._insert(self._without_items(old))
            if not self._insert(request):
                log.warning("Replay is too small to hold whole windows, so some are dropped.")
                request.ClearField("items")
                self._insert(request)
        self._on_stored(request.steps)

    def _insert(self, request: pb.InsertRequest) -> bool:
        """Tries until it is stored. False if replay lacks earlier chunks."""
        while not self._closed.is_set():
            try:
                reply = self._client.insert(request)
            except Unreachable:
                self._closed.wait(RETRY_SECONDS)
                continue
            if reply.outcome != pb.InsertResponse.OUTCOME_THROTTLED:
                return reply.outcome == pb.InsertResponse.OUTCOME_STORED
            request.turn = reply.turn
        return True

    def _without_items(self, request: pb.InsertRequest) -> pb.InsertRequest:
        return pb.InsertRequest(
            run_id=self._run_id,
            writer=self._writer,
            sequence=request.sequence,
            chunks=request.chunks,
        )
