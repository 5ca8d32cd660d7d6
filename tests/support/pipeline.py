"""The path of experience in one process: environment, policy, writer, replay, unpacker."""

from collections import Counter

import numpy as np
import torch

from rlfleet.actor.episodes import EpisodeReturns
from rlfleet.actor.segments import writer_for
from rlfleet.agents import Situation
from rlfleet.agents.registry import agent_of
from rlfleet.envs.factory import make_envs
from rlfleet.learner.unpack import Unpacker
from rlfleet.replay.exchange import Exchange
from rlfleet.replay.memory_store import MemoryStore
from rlfleet.replay.queue import Queue
from rlfleet.wire.v1 import replay_pb2 as pb


def open_exchange(manifest, store=None):
    store = store or MemoryStore(manifest.run_id, capacity=None)
    exchange = Exchange(manifest, store, Counter(), hold_seconds=0)
    exchange.maintain()
    return exchange


def insert_request(manifest, block, writer="w"):
    return pb.InsertRequest(
        run_id=manifest.run_id,
        writer=writer,
        sequence=block.sequence,
        chunks=block.chunks,
        items=block.items,
        steps=block.steps,
    )


class Player:
    """Acts like an actor, and remembers everything."""

    def __init__(self, manifest, network=None, seed=0):
        torch.manual_seed(seed)
        self.manifest, self.agent = manifest, agent_of(manifest)
        self.network = network or self.agent.network()
        self.policy = self.agent.policy(self.network, np.random.default_rng(seed))
        count = manifest.settings.actor.envs
        self.envs = make_envs(manifest.settings.env, count=count, seed=seed)
        self.writer = writer_for(manifest.table, count, self.policy)
        self.situation = Situation(np.zeros(count), updates=1)
        self.history, self._returns = [], EpisodeReturns(count)
        self._state, self._step = self.policy.initial_state(count), self.envs.reset()

    @torch.no_grad()
    def next_block(self):
        while True:
            for env, episode_return in self._returns.add(self._step):
                self.policy.end_episode(env, episode_return, self.situation)
            decision = self.policy.act(self._step, self._state, self.situation)
            self.history.append((self._step, decision))
            following = self.envs.step(decision.actions)
            block = self.writer.append(self._step, decision.actions, decision.extras, following)
            self._state, self._step = decision.state, following
            if block is not None:
                return block

    def play(self, blocks):
        return [self.next_block() for _ in range(blocks)]


def places(manifest, blocks):
    """(environment, anchor's row in the stream, before, after, priority) of each item, by id."""
    length = manifest.table.chunk_length
    return [
        (stream, block.sequence * length + anchor, before, after, priority)
        for block in blocks
        for stream, anchor, before, after, priority in zip(
            *(getattr(block.items, f) for f in ("stream", "anchor", "before", "after", "priority")),
            strict=True,
        )
    ]


def every_item(manifest, blocks):
    """All items once and in order, through replay. Equal strata of equal masses give that."""
    count = len(places(manifest, blocks))
    table = manifest.table.model_copy(update={"priority_exponent": 0.0, "replay_ratio": 1e-9})
    exchange = open_exchange(manifest.model_copy(update={"table": table}))
    for block in blocks:
        assert exchange.insert(insert_request(manifest, block)).outcome == 1
    reply, chunks = exchange.sample(pb.SampleRequest(items=count))
    (batch,) = Unpacker(table).unpack(reply, chunks, batches=1)
    assert batch.items["id"].tolist() == list(range(count))
    return batch


def every_segment(manifest, blocks):
    """All segments once and in order, through a queue."""
    count = sum(len(block.chunks) for block in blocks)
    table = manifest.table.model_copy(update={"batch_size": count})
    queue = Queue(manifest.model_copy(update={"table": table}), Counter(), hold_seconds=0)
    for block in blocks:
        queue.insert(insert_request(manifest, block))
    (batch,) = Unpacker(table).unpack(*queue.sample(pb.SampleRequest(items=count)), batches=1)
    return batch


def some_batch(manifest, blocks=2, seed=0, network=None):
    collect = every_segment if manifest.table.is_queue else every_item
    return collect(manifest, Player(manifest, network, seed).play(blocks))
