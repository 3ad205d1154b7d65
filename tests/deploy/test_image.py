"""Builds the Dockerfile and runs the image, with buildah: no Docker engine and no registry. Needs root."""

import json
import os
import signal
import subprocess

import numpy as np
import psutil
import pytest

from quantwire import Client
from tests.support.server import ROOT, running_server

pytestmark = pytest.mark.deploy

# The build reaches packages the way this machine does.
PIP = {name: os.environ[name] for name in ("PIP_CERT", "PIP_FIND_LINKS") if os.path.exists(os.getenv(name, ""))}
EXTENSION = """
printf '#include <Python.h>\\nstatic PyModuleDef m = {PyModuleDef_HEAD_INIT, "probe"};
PyMODINIT_FUNC PyInit_probe(void) { return PyModule_Create(&m); }' > /tmp/probe.c
include=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
gcc -shared -fPIC -I"$include" /tmp/probe.c -o /cache/probe.so
PYTHONPATH=/cache python -c 'import probe, triton; print(probe.__name__)'
"""


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """The command that runs a program in the image, and the image's configuration."""
    folder = tmp_path_factory.mktemp("image")
    base = ["buildah", "--storage-driver", "vfs", "--root", str(folder / "root"), "--runroot", str(folder / "run")]

    def buildah(*arguments):
        return subprocess.check_output([*base, *arguments], cwd=ROOT, text=True).strip()

    subprocess.run(["debootstrap", "--variant=minbase", "bookworm", folder / "debian"], check=True, capture_output=True)
    try:
        empty = buildah("from", "scratch")
        buildah("add", empty, folder / "debian", "/")
        variables = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"} | {name: f"/mnt/{name}" for name in PIP}
        buildah("config", *(f"--env={name}={value}" for name, value in variables.items()), empty)
        buildah("commit", "--format=docker", empty, "base")
        mounts = [f"--volume={path}:/mnt/{name}:ro" for name, path in PIP.items()]
        buildah(
            "build",
            "--isolation=chroot",
            "--pull-never",
            "--format=docker",
            "--build-arg=BASE=localhost/base",
            *mounts,
            "-t",
            "quantwire",
            ".",
        )
        configuration = json.loads(buildah("inspect", "--type=image", "quantwire"))["Docker"]["config"]
        yield [*base, "run", "--isolation=chroot", buildah("from", "--pull-never", "quantwire"), "--"], configuration
    finally:
        subprocess.run([*base, "rm", "--all"], capture_output=True)
        subprocess.run([*base, "rmi", "--all", "--force"], capture_output=True)


def inside(image, script):
    return subprocess.run([*image[0], "sh", "-ec", script], capture_output=True, text=True)


def test_its_user_can_write_only_to_the_caches_the_socket_and_temporary_folders(image):
    assert inside(image, "id -u").stdout.strip() == "10001"
    writable = inside(image, "find / -xdev -type d -writable -prune 2>/dev/null").stdout.split()
    assert "/cache" in writable and set(writable) <= {"/cache", "/tmp", "/var/tmp", "/run/lock", "/run/quantwire"}


def test_it_builds_a_c_extension_as_triton_will(image):
    finished = inside(image, EXTENSION)
    assert finished.stdout.strip() == "probe", finished.stderr


def test_it_looks_for_the_driver_where_gke_mounts_it(image):
    assert "/usr/local/nvidia/lib64" in inside(image, 'echo "$LD_LIBRARY_PATH"').stdout.strip().split(":")


def test_it_passes_check_and_fills_its_cache(image):
    finished = inside(image, "quantwire-server --check && ls /cache")
    assert finished.returncode == 0 and "numba" in finished.stdout, finished.stderr


def test_it_will_not_start_without_a_key(image):
    assert "QUANTWIRE_API_KEY" in inside(image, "quantwire-server").stderr


def test_it_answers_the_sdk_passes_its_health_check_and_drains(image):
    run, configuration = image
    with running_server(
        "--host", "127.0.0.1", "--api-key", "key", command=[*run, *configuration["Entrypoint"]]
    ) as server:
        (process,) = (
            each
            for each in psutil.Process(server.process.pid).children(True)
            if each.uids().real == 10001 and "quantwire" in each.name()
        )
        try:
            assert Client(server.url, api_key="key").scale(np.float32([1, 2]), 3).tolist() == [3, 6]
            subprocess.run(
                [*run, "env", f"QUANTWIRE_PORT={server.port}", *configuration["Healthcheck"]["Test"][1:]], check=True
            )
        finally:
            process.send_signal(signal.SIGTERM)
        assert server.process.wait(20) == 0
