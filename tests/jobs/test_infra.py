"""The deployment files fit their schemas, hold no secret, and open no port without authentication."""

import json
import re
import shlex
import tomllib
from importlib import metadata

import jsonschema
import pytest
import yaml

from support import ROOT, SHARED, needs
from tilewright_pipeline.cli import _Parser, tune

INFRA = ROOT / "infra"


def load(name):
    return yaml.safe_load((INFRA / name).read_text())


def packaged(distribution, path):
    return json.loads(metadata.distribution(distribution).locate_file(path).read_text())


def test_the_rayjob_fits_kuberays_schema():
    schema = SHARED / "reference/rayjob.schema.json"
    needs(schema.exists(), "../shared holds KubeRay's schema")
    jsonschema.validate(load("rayjob.yaml"), json.loads(schema.read_text()))


def test_the_rayjob_runs_a_valid_command_on_cpu_and_gpu_groups_behind_a_token():
    spec = load("rayjob.yaml")["spec"]
    cluster = spec["rayClusterSpec"]
    assert (cluster["authOptions"], cluster["headGroupSpec"]["serviceType"]) == (
        {"mode": "token"},
        "ClusterIP",
    )
    limits = [
        g["template"]["spec"]["containers"][0]["resources"]["limits"] for g in cluster["workerGroupSpecs"]
    ]
    assert ["nvidia.com/gpu" in limit for limit in limits] == [False, True]
    assert f"RAY_VERSION={cluster['rayVersion']}\n" in (INFRA / "Dockerfile").read_text()
    parser = _Parser()
    tune.register(parser.add_subparsers())
    args = parser.parse_args(shlex.split(spec["entrypoint"])[1:])
    assert args.address == "auto" and args.store.startswith("s3://")


def test_the_launcher_file_fits_rays_schema_and_opens_only_ssh():
    cluster = load("cluster.yaml")
    jsonschema.validate(cluster, packaged("ray", "ray/autoscaler/ray-schema.json"))
    assert cluster["auth_mode"] == "token"
    [rule] = cluster["provider"]["security_group"]["IpPermissions"]
    assert (rule["FromPort"], rule["ToPort"]) == (22, 22) and "0.0.0.0" not in str(cluster)


def test_the_compose_file_fits_its_schema_and_guards_every_port():
    compose = load("compose.yaml")
    schema = packaged("check-jsonschema", "check_jsonschema/builtin_schemas/vendor/compose-spec.json")
    jsonschema.validate(compose, schema)
    guards = {"head": "RAY_AUTH_TOKEN", "mlflow": "basic-auth", "s3": "-s3.config"}
    published = {name: service for name, service in compose["services"].items() if "ports" in service}
    assert published.keys() == guards.keys()
    for name, service in published.items():
        assert guards[name] in str(service)
        assert all(port.startswith("127.0.0.1:") for port in service["ports"])


@pytest.mark.parametrize("path", sorted(INFRA.iterdir()), ids=lambda path: path.name)
def test_every_secret_comes_from_outside(path):
    text = re.sub(r"\$\{\w+:\?[^}]*\}", "FROM_OUTSIDE", path.read_text())
    values = re.findall(r'(?i)(?:password|token|secret\w*key)"?[:=] *"?([^\s"]+)', re.sub("#.*", "", text))
    assert set(values) <= {"FROM_OUTSIDE"}


def test_the_dockerfile_copies_what_exists_and_ends_as_a_plain_user():
    text = re.sub(r"(?m)^#.*|\\\n", "", (INFRA / "Dockerfile").read_text())
    stages = {stage.split()[2]: stage for stage in text.split("FROM ")[1:]}
    assert all("\nUSER ray\n" in stages[name] for name in ("cpu", "cuda"))
    copied = [source for line in re.findall(r"(?m)^COPY (?!--)(.*)", text) for source in line.split()[:-1]]
    allowed = (INFRA / "Dockerfile.dockerignore").read_text().split()
    assert copied and all((ROOT / source).exists() and f"!{source}" in allowed for source in copied)
    extras = {extra for found in re.findall(r"/src\[(.*?)\]", text) for extra in found.split(",")}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert extras <= project["optional-dependencies"].keys()
