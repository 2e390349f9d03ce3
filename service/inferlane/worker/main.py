"""A worker's entry point, and the routing of its messages to its lanes."""

import gc
import os
import socket
import threading
import traceback
from queue import SimpleQueue

from inferlane.core.hosting import HOSTED
from inferlane.devices.base import Platform
from inferlane.devices.platform import CudaPlatform
from inferlane.devices.registry import Devices
from inferlane.ipc import messages as m
from inferlane.ipc.arena import Arena
from inferlane.ipc.launch import ENVIRONMENT_KEY, Launch
from inferlane.runtimes.base import Instance, RuntimeFactory
from inferlane.runtimes.registry import open_runtime
from inferlane.worker import process
from inferlane.worker.connection import Connection, Connections
from inferlane.worker.lane import Lane
from inferlane.worker.preloading import preload
from inferlane.worker.services import LaneServices
from inferlane.worker.task import RequestTask, TaskContext


class Worker:
    def __init__(self, launch: Launch, platform: Platform, runtimes: RuntimeFactory) -> None:
        self._launch = launch
        self._runtimes = runtimes
        self._devices = Devices(platform)
        self._connection = Connection(
            socket.socket(fileno=launch.channel_fd),
            self._devices,
            self._handle,
            self._on_close,
            arena=None if launch.arena_fd is None else Arena(launch.arena_fd),
            region=launch.region,
            shared=launch.shared,
        )
        door = socket.socket(fileno=launch.door_fd)
        self._connections = Connections(self._connection, door, self._devices)
        self._lanes: dict[int, Lane] = {}
        self._tasks: dict[int, RequestTask] = {}
        self._batch: list[m.Submit] = []
        self._for_main_thread: SimpleQueue[Lane | None] = SimpleQueue()

    def run(self) -> None:
        threading.Thread(target=self._pump, name="inferlane inbox", daemon=True).start()
        # A lone model gets the main thread, as on Triton: only there can it handle signals.
        if lane := self._for_main_thread.get():
            lane.serve()

    def _pump(self) -> None:
        try:
            self._connection.inbox.pump()
        except BaseException:  # a deaf worker would hang its requests
            traceback.print_exc()
            os._exit(1)

    def _handle(self, message: m.Message) -> None:
        match message:
            case m.Submit():
                self._batch.append(message)
            case m.Run():
                self._run_batch(self._lanes[message.lane_id])
            case m.Reply():
                self._connection.calls.on_reply(message)
            case m.Release(token):
                self._connection.tensors.release(token)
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
            case m.Collect():
                threading.Thread(target=_collect, daemon=True).start()  # finalizers may block
            case m.Verbosity(verbose):
                self._connections.verbose = verbose
            case m.Open(question_id, lane_id, instance):
                self._add_lane(lane_id, Instance(**instance)).open(question_id, self._runtimes)
            case m.Complete(question_id, lane_id, config_json):
                self._lanes[lane_id].complete(question_id, config_json)
            case m.Initialize(question_id, lane_id, config_json):
                self._lanes[lane_id].initialize(question_id, config_json)
            case m.Probe(question_id, lane_id):
                self._lanes[lane_id].probe(question_id)
            case m.Finalize(question_id, lane_id):
                self._lanes.pop(lane_id).finalize(question_id)
            case _:
                raise TypeError(f"a worker cannot handle {type(message).__name__}")

    def _run_batch(self, lane: Lane) -> None:
        tasks = []
        for submit in self._batch:
            if task := self._tasks.get(submit.call_id):
                task.receive(submit)  # it was rescheduled
            else:
                task = self._tasks[submit.call_id] = RequestTask(submit, lane.context)
            tasks.append(task)
        self._batch.clear()
        lane.run(tasks)

    def _add_lane(self, lane_id: int, instance: Instance) -> Lane:
        services = LaneServices(
            lane_id, instance.model, self._connections, self._devices, self._launch.shared
        )
        context = TaskContext(self._connection, services, self._tasks)
        context.picks_outputs = instance.backend in HOSTED
        lane = self._lanes[lane_id] = Lane(lane_id, instance, context)
        if self._launch.shared:
            threading.Thread(target=_serve, args=([lane],), name=instance.name, daemon=True).start()
        else:
            self._for_main_thread.put(lane)
        return lane

    def _on_close(self) -> None:
        if self._lanes:  # the front end died
            process.end_process_group()
        self._for_main_thread.put(None)


def _collect() -> None:
    from inferlane.runtimes.triton_python.orphans import collect  # torch's workers never need it

    collect()


def _serve(lane: list[Lane]) -> None:
    """In a list, so that the thread can let go of it: the worker may outlive the model."""
    lane.pop().serve()
    gc.collect()


def main(platform: Platform | None = None, runtimes: RuntimeFactory = open_runtime) -> None:
    launch = Launch.load(os.environ.pop(ENVIRONMENT_KEY))
    process.prepare(launch)
    preload(launch.imports)
    Worker(launch, platform or CudaPlatform(), runtimes).run()
