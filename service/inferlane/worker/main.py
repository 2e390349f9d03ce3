"""A worker's entry point, and the routing of its messages to its lanes."""

import functools
import gc
import os
import socket
import threading
import traceback
from queue import SimpleQueue

from inferlane.core.allocator import give_back_free_blocks
from inferlane.core.padding import Padding
from inferlane.ipc import messages as m
from inferlane.ipc.arena import Arena
from inferlane.ipc.launch import ENVIRONMENT_KEY, Launch
from inferlane.ipc.links import LinkSpec, receive_link
from inferlane.worker import fork_server, process
from inferlane.worker.connection import Connection, Connections
from inferlane.worker.copier import Copier
from inferlane.worker.devices.base import Platform
from inferlane.worker.devices.platform import CudaPlatform
from inferlane.worker.devices.registry import Devices
from inferlane.worker.direct.callee import ServedLink, no_link
from inferlane.worker.lane import Lane
from inferlane.worker.preloading import preload
from inferlane.worker.runtimes.base import Instance, RuntimeFactory
from inferlane.worker.runtimes.registry import open_runtime
from inferlane.worker.services import LaneServices
from inferlane.worker.task import RequestTask, TaskContext


class Worker:
    def __init__(self, launch: Launch, platform: Platform, runtimes: RuntimeFactory) -> None:
        self._launch = launch
        self._runtimes = runtimes
        self._devices = Devices(platform)
        self._fork_socket = socket.socket(fileno=launch.fork_fd)
        self._connection = Connection(
            socket.socket(fileno=launch.channel_fd),
            self._devices,
            self._handle,
            self._on_close,
            arena=None if launch.arena_fd is None else Arena(launch.arena_fd),
            region=launch.region,
            shared=launch.shared,
            exporters_fd=launch.exporters_fd,
            fork_socket=self._fork_socket,
        )
        self._copier = Copier(self._connection, self._devices)
        self._connections = Connections(self._connection, self._fork_socket, self._devices)
        self._lanes: dict[int, Lane] = {}
        self._tasks: dict[int, RequestTask] = {}
        self._for_main_thread: SimpleQueue[Lane | None] = SimpleQueue()
        self._freeing = threading.Lock()

    def run(self) -> None:
        threading.Thread(target=self._pump, name="inferlane inbox", daemon=True).start()
        # A lone model gets the main thread, as on Triton: only there can it handle signals.
        if lane := self._for_main_thread.get():
            lane.serve()
        # A thread that comes back from torch while the interpreter exits aborts the process.
        self._freeing.acquire()

    def _pump(self) -> None:
        try:
            self._connection.inbox.pump()
        except BaseException:  # a worker that reads no messages would hang its requests
            traceback.print_exc()
            os._exit(1)

    def _handle(self, message: m.Message) -> None:
        match message:
            case m.Run():
                self._run_batch(self._lanes[message.lane_id], message.requests)
            case m.Release():
                self._connection.tensors.release(message.token)
            case m.Reply():
                self._connection.calls.on_reply(message)
            case m.Credit(call_id, cost):
                if task := self._tasks.get(call_id):
                    task.credit(cost)
            case m.Cancel(call_id):
                if task := self._tasks.get(call_id):
                    task.cancel()
            case m.Answer():
                self._connection.calls.on_answer(message)
            case m.Elsewhere(call_id):
                self._connection.calls.on_elsewhere(call_id)
            case m.Download() | m.OpenRegion() | m.ReadRegion() | m.WriteRegion() | m.CloseRegion():
                self._copier.handle(message)
            case m.Lend(fields):
                self._lend(LinkSpec(*fields))
            case m.Recall(fields):
                self._recall(LinkSpec(*fields))
            case m.Verbosity(verbose):
                self._connections.verbose = verbose
            case m.Open(question_id, lane_id, instance):
                self._add_lane(lane_id, Instance(**instance)).open(question_id, self._runtimes)
            case m.Complete(question_id, lane_id, config_json):
                self._lanes[lane_id].complete(question_id, config_json)
            case m.Initialize(question_id, lane_id, config_json, fields):
                padding = Padding(*fields) if fields else None
                self._lanes[lane_id].initialize(question_id, config_json, padding)
            case m.AbortSequence(lane_id, sequence_id, reason):
                if lane := self._lanes.get(lane_id):
                    lane.abort_sequence(sequence_id, reason)
            case m.Probe(question_id, lane_id):
                self._lanes[lane_id].probe(question_id)
            case m.Finalize(question_id, lane_id):
                if lane := self._lanes.pop(lane_id, None):  # a hung one may be told twice
                    lane.finalize(question_id)
            case _:
                raise TypeError(f"a worker cannot handle {type(message).__name__}")

    def _run_batch(
        self, lane: Lane, requests: list[m.WireRequest], link: ServedLink | None = None
    ) -> None:
        tasks = []
        for call_id, header, inputs, arrived in requests:
            if (task := self._tasks.get(call_id)) is None:  # or else it was rescheduled
                task = self._tasks[call_id] = RequestTask(call_id, arrived, lane.context, link)
            task.receive(header, inputs)
            tasks.append(task)
        lane.run(tasks, is_direct=link is not None)

    def _lend(self, spec: LinkSpec) -> None:
        if not (sockets := receive_link(self._fork_socket, spec.call_id, 1)):
            return  # the system has closed the link, so the caller ends the lease
        connection = self._connection
        run = functools.partial(self._run_batch, self._lanes[spec.lane_id])
        link = connection.calls.served_link = ServedLink(sockets[0], spec, connection.outbox, run)
        connection.inbox.attach(link)

    def _recall(self, spec: LinkSpec) -> None:
        connection = self._connection
        connection.inbox.detach()
        if link := connection.calls.served_link:
            link.recall()
            connection.calls.served_link = None
        else:
            connection.outbox.send(no_link(spec))
        self._lanes[spec.lane_id].end_lease()

    def _add_lane(self, lane_id: int, instance: Instance) -> Lane:
        services = LaneServices(
            lane_id, instance.model, self._connections, self._devices, self._launch.shared
        )
        context = TaskContext(self._connection, services, self._tasks)
        lane = self._lanes[lane_id] = Lane(instance, context)
        if self._launch.shared:
            name = instance.name
            threading.Thread(target=self._serve, args=([lane],), name=name, daemon=True).start()
        else:
            self._for_main_thread.put(lane)
        return lane

    def _on_close(self) -> None:
        if self._lanes:  # the front end died
            process.end_process_group()
        self._for_main_thread.put(None)

    def _serve(self, lane: list[Lane]) -> None:
        """The lane comes in a list so that this thread can drop it. The worker outlives it."""
        lane.pop().serve()
        with self._freeing:  # one at a time, since `gc.collect` does nothing while another runs
            # A model's classes and globals always form cycles, so only a full collection frees its
            # weights. This pauses the worker's other models, but only once for each unload.
            gc.collect()
            give_back_free_blocks()
            self._devices.release_memory()


def main(platform: Platform | None = None, runtimes: RuntimeFactory = open_runtime) -> None:
    launch = Launch.load(os.environ.pop(ENVIRONMENT_KEY))
    if launch.is_fork_server:
        launch = fork_server.serve(launch)
    process.prepare(launch)
    gc.freeze()  # our own modules are never freed, so no collection needs to scan them
    preload(launch.imports)
    Worker(launch, platform or CudaPlatform(), runtimes).run()
