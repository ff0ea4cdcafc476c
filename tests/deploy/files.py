import re
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def text_of(name, rdma=False):
    """With `rdma`, as a user leaves it who takes the marked choices."""
    text = (DEPLOY / name).read_text()
    return re.sub(r"(?m)^( *)# RDMA: ", r"\1", text) if rdma else text


def read(name, rdma=False):
    return yaml.safe_load(text_of(name, rdma))


def cluster_spec(name, rdma=False):
    spec = read(f"kuberay/{name}.yaml", rdma)["spec"]
    return spec.get("rayClusterSpec", spec)


def pods(name, rdma=False):
    spec = cluster_spec(name, rdma)
    groups = [spec["headGroupSpec"], *spec["workerGroupSpecs"]]
    return [group["template"]["spec"] for group in groups]


def environment(pod):
    entries = pod["containers"][0]["env"]
    return {each["name"]: each.get("value") or each["valueFrom"] for each in entries}


def instructions(kind):
    """The arguments of the Dockerfile's instructions of one kind."""
    lines = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    return [line.removeprefix(f"{kind} ") for line in lines if line.startswith(f"{kind} ")]
