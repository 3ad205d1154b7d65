import json
import subprocess
import sys

import pytest
import yaml

from quantwire_kernels.engine.pipeline_file import load_pipelines
from quantwire_service.commands.serve import DRAIN_SECONDS, LAME_DUCK_SECONDS
from tests.support.server import ROOT, TOOLS, environment, running_server

pytestmark = pytest.mark.deploy


def compose(file, **variables):
    command = [TOOLS / "docker-compose", "-f", file, "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, env=environment(**variables), capture_output=True, text=True)


def test_promtool_takes_the_alerts_and_the_dashboards_queries(tmp_path):
    panels = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())["panels"]
    queries = [each["expr"].replace("$__rate_interval", "5m") for panel in panels for each in panel["targets"]]
    rules = [{"record": f"panel:{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "panels.yaml").write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    subprocess.run(
        [TOOLS / "promtool", "check", "rules", ROOT / "deploy/monitoring/alerts.yaml", tmp_path / "panels.yaml"],
        check=True,
    )


def test_hadolint():
    subprocess.run([TOOLS / "hadolint", "Dockerfile"], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("file", "devices"),
    [
        ("docker-compose.yml", ["cuda"]),
        ("deploy/compose.cpu.yml", ["cpu"]),
        ("deploy/compose.multi-gpu.yml", ["cuda"] * 2),
    ],
)
def test_compose(file, devices):
    assert "set it to the key that callers must send" in compose(file).stderr
    finished = compose(file, QUANTWIRE_API_KEY="key", TORCH_INDEX="an index")
    assert finished.returncode == 0, finished.stderr
    servers = [each for each in json.loads(finished.stdout)["services"].values() if each["image"] == "quantwire:local"]
    assert [each["build"] for each in servers if "build" in each] == [
        {"context": str(ROOT), "dockerfile": "Dockerfile", "args": {"TORCH_INDEX": "an index"}}
    ]
    assert [each["environment"]["QUANTWIRE_DEVICE"] for each in servers] == devices
    for server, device in zip(servers, devices, strict=True):
        mounts = {volume["target"]: volume["source"] for volume in server["volumes"]}
        assert mounts == {"/cache": "cache", "/pipelines": str(ROOT / "deploy" / "pipelines")}
        assert server["read_only"] and server["restart"]
        assert int(server["stop_grace_period"].rstrip("s")) > DRAIN_SECONDS + LAME_DUCK_SECONDS
        assert ("nvidia" in str(server.get("deploy"))) == (device == "cuda")
    assert load_pipelines(ROOT / "deploy" / "pipelines" / "pipelines.yaml") == {}


def test_the_sidecar_s_application_runs_against_its_server(tmp_path):
    services = json.loads(compose("deploy/compose.sidecar.yml", QUANTWIRE_API_KEY="key").stdout)["services"]
    server, application = services["quantwire"], services["application"]
    assert (server["ipc"], application["ipc"]) == ("shareable", "service:quantwire")
    assert f"USER {application['user']}" in (ROOT / "Dockerfile").read_text()
    folder = application["volumes"][0]["target"]
    assert application["volumes"][0] in server["volumes"]
    variables = {name: value.replace(folder, str(tmp_path)) for name, value in server["environment"].items()}
    with running_server(**variables | {"QUANTWIRE_PIPELINES": ""}):
        command = [sys.executable, "-c", application["entrypoint"][-1].replace(folder, str(tmp_path))]
        assert subprocess.check_output(command, env=environment(**application["environment"])) == b"0.015625\n"


def test_the_manifests_probes_name_routes_that_need_no_key():
    deployment, _ = yaml.safe_load_all((ROOT / "deploy" / "kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert {each["httpGet"]["path"] for name, each in container.items() if name.endswith("Probe")} == {
        "/healthz",
        "/readyz",
    }
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert deployment["spec"]["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
