"""The driver's view of a cluster: its nodes, and the actors on them, each replaced when it dies."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tilewright.errors import TilewrightError
from tilewright_pipeline.cluster.actors import Actor, BuilderActor, Kit
from tilewright_pipeline.cluster.devices import Machine
from tilewright_pipeline.cluster.session import ClusterError

MAX_DEATHS = 5


class Lost(ClusterError):
    """An actor died during a call. The next call gets a new one, if the node is still there."""


class Raised(ClusterError):
    """A call raised in its actor."""


@functools.cache
def _remote(role: Any) -> Any:
    # Actors reserve nothing, so that jobs can share a node: the locks say who may use it when.
    return ray.remote(num_cpus=0)(role)


class Post:
    """A role on a node, and the actor that fills it now. `epoch` counts those that have died."""

    def __init__(self, node_id: str, role: type[Actor], *args: object) -> None:
        self.node_id, self._args = node_id, args
        self._role: Any = role
        self.epoch = self.load = 0
        self.closed = False
        self._actor: Any = None
        self._calls: set[asyncio.Future[Any]] = set()

    async def call(self, method: str, *args: object) -> Any:
        if self.closed:
            raise Lost("its node has left")
        if self._actor is None:
            here = NodeAffinitySchedulingStrategy(self.node_id, soft=False)
            self._actor = (
                _remote(self._role)
                .options(scheduling_strategy=here, enable_task_events=False)
                .remote(*self._args)
            )
        epoch = self.epoch
        self._calls.add(answer := asyncio.wrap_future(getattr(self._actor, method).remote(*args).future()))
        self.load += 1
        try:
            return await answer
        except RayTaskError as error:
            cause = error.cause
            said = str(cause) if isinstance(cause, TilewrightError) else f"{type(cause).__name__}: {cause}"
            raise Raised(said) from error
        except RayError as error:
            if epoch == self.epoch:
                self._dismiss()
            lines = str(error).strip().splitlines() or [type(error).__name__]
            why = lines[-1] if getattr(error, "actor_init_failed", False) else "its process died"
            raise Lost(why) from error
        finally:
            self.load -= 1
            self._calls.discard(answer)

    def close(self) -> None:
        """Calls under way fail at once: those to a machine that lost power might never."""
        self.closed = True
        self._dismiss()
        for answer in self._calls:
            if not answer.done():
                answer.set_exception(Lost("its node has left"))

    def _dismiss(self) -> None:
        self.epoch += 1
        if self._actor is not None:
            ray.kill(self._actor)
            self._actor = None


@dataclass(eq=False)
class Node:
    id: str
    machine: Machine
    builder: Post

    @property
    def label(self) -> str:
        return f"{self.machine.host}/{self.id[:6]}"


class Fleet:
    """The nodes that have a CPU to give and all the `labels`."""

    def __init__(self, kit: Kit, targets: list[str], labels: Mapping[str, str], say: Callable[[str], None]):
        self.kit, self._targets, self._labels, self._say = kit, targets, labels, say
        self.nodes: dict[str, Node] = {}
        self.troubles: dict[str, str] = {}
        self._posts: list[Post] = []
        self._surveys: dict[str, asyncio.Task[None]] = {}

    def post(self, node_id: str, role: type[Actor], *args: object) -> Post:
        self._posts.append(post := Post(node_id, role, self.kit, *args))
        return post

    async def refresh(self, wait: bool) -> None:
        """Drop the nodes that have left, and survey those that have joined, waiting for that if asked."""
        alive = {
            node["NodeID"]: int(node["Resources"].get("CPU", 0))
            for node in await asyncio.to_thread(ray.nodes)
            if node["Alive"] and self._labels.items() <= node.get("Labels", {}).items()
        }
        for post in self._posts:
            if post.node_id not in alive:
                post.close()
        self._posts = [post for post in self._posts if not post.closed]
        for node_id in self.nodes.keys() - alive:
            self._say(f"Node {self.nodes.pop(node_id).label} has left.")
        for node_id, cpus in alive.items():
            if cpus and node_id not in self._surveys:
                self._surveys[node_id] = asyncio.create_task(self._survey(node_id, cpus))
        if wait:
            await asyncio.gather(*self._surveys.values())

    async def _survey(self, node_id: str, cpus: int) -> None:
        builder = self.post(node_id, BuilderActor, self._targets, cpus)
        for _ in range(2):
            try:
                self.nodes[node_id] = Node(node_id, await builder.call("machine"), builder)
                return
            except ClusterError as error:
                trouble = f"no builder starts on it: {error}"
        self.troubles[node_id[:6]] = trouble
        self._say(f"Node {node_id[:6]} is left out: {trouble}")

    def missing(self) -> dict[str, str]:
        """For each target that no node offers, why not."""
        missing = {}
        for target in self._targets:
            why = {node.label: node.machine.refusals.get(target) for node in self.nodes.values()}
            if all(why.values()):
                reasons = [f"{label}: {reason}" for label, reason in (why | self.troubles).items()]
                none = f"no node has a CPU{f' and the labels {dict(self._labels)}' if self._labels else ''}"
                missing[target] = "; ".join(reasons[:4]) + "; ..." * (len(reasons) > 4) or none
        return missing

    async def demand(self, resources: set[str]) -> None:
        """Until cancelled, show the autoscaler a task that needs one of each of these resources."""
        options = {"CPU": {"num_cpus": 1}, "GPU": {"num_cpus": 1, "num_gpus": 1}}
        wish: Any = ray.remote(label_selector=dict(self._labels))(_nothing)
        pending = [wish.options(**options[resource]).remote() for resource in resources]
        try:
            await asyncio.Future()
        finally:
            for task in pending:
                ray.cancel(task)

    def close(self) -> None:
        for survey in self._surveys.values():
            survey.cancel()
        for post in self._posts:
            post.close()


def _nothing() -> None:
    pass


def scalable_resources() -> dict[str, int]:
    """The most of each resource that the cluster's autoscaler may provide. Empty if it has none."""
    from ray._private.state import state

    return state.get_max_resources_from_cluster_config() or {}
