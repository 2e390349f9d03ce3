"""Sizing thread pools to the CPUs that the container has."""

import json
import os

import pytest

from inferlane.server.pool.launch.cpus import available_cpus
from tests.support.clients import infer
from tests.support.models import out

UNSET = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "")
REPORTING = """
class TritonPythonModel:
    def execute(self, requests):
        seen = [os.environ[name + "_NUM_THREADS"] for name in ("OMP", "MKL", "OPENBLAS")]
        if requests[0].request_id() == "torch":
            import torch
            seen = torch.get_num_threads()
        return [reply(SEEN=np.array([json.dumps(seen)], object))]
"""


def seen(server, model, **options):
    return json.loads(infer(server.client(), model, {}, **options)["SEEN"][0])


def test_instances_share_the_cpus(serve, repository):
    for count in (1, 2):
        instances = f"instance_group {{ count: {count} kind: KIND_CPU }}"
        repository.add(f"times_{count}", REPORTING, out("SEEN", "BYTES") + instances)
    server, half = serve(env=UNSET), max(1, available_cpus() // 2)
    assert seen(server, "times_1") == [str(available_cpus())] * 3
    assert seen(server, "times_2") == [str(half)] * 3
    assert seen(server, "times_2", request_id="torch") == half


def test_the_users_own_setting_stays_in_charge(serve, repository):
    repository.add("model", REPORTING, out("SEEN", "BYTES"))
    assert seen(serve(env=UNSET | {"OMP_NUM_THREADS": "5"}), "model") == ["5", "", ""]


V1 = "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_"
SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        (None, {}, 16),
        ("0::/", {"sys/fs/cgroup/cpu.max": "max 100000\n"}, 16),
        ("0::/", {"sys/fs/cgroup/cpu.max": "350000 100000\n"}, 3),
        ("0::/", {"sys/fs/cgroup/cpu.max": "10000 100000\n"}, 1),
        ("0::/", {"sys/fs/cgroup/cpu.max": "6400000 100000\n"}, 16),
        ("0::/pod/box", {"sys/fs/cgroup/pod/cpu.max": "200000 100000\n"}, 2),
        ("4:cpu,cpuacct:/box", {V1 + "quota_us": "400000\n", V1 + "period_us": "100000\n"}, 4),
        ("4:cpu,cpuacct:/", {V1 + "quota_us": "-1\n", V1 + "period_us": "100000\n"}, 16),
        (None, {SIBLINGS.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}, 8),
    ],
)
def test_affinity_quota_and_hyperthreads_count(tmp_path, monkeypatch, cgroup, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    for name, text in (files | ({"proc/self/cgroup": cgroup} if cgroup else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_cpus(tmp_path) == expected
