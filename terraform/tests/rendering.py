"""Runs Terraform, and reads what it made."""

import json
import re
import subprocess
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/deploying.md").read_text()


@dataclass(frozen=True)
class Rendered:
    """The resources of a state or a plan."""

    root_module: dict

    def resources(self, kind):
        modules = [self.root_module, *self.root_module.get("child_modules", [])]
        return [each["values"] for module in modules for each in module["resources"] if each["type"] == kind]

    def chart_values(self, chart):
        """None if the chart is not installed."""
        releases = (each for each in self.resources("helm_release") if each["chart"].endswith(chart))
        return next((yaml.safe_load(each["values"][0]) for each in releases), None)

    def manifests(self, kind):
        return [each for each in map(yaml.safe_load, self.chart_values("/chart")["manifests"]) if each["kind"] == kind]

    def manifest(self, kind):
        (manifest,) = self.manifests(kind)
        return manifest

    @property
    def cluster(self):
        return self.manifest("RayService")["spec"]["rayClusterConfig"]

    @property
    def groups(self):
        cluster = self.cluster
        return {"head": cluster["headGroupSpec"]} | {each["groupName"]: each for each in cluster["workerGroupSpecs"]}

    @property
    def config_text(self):
        return self.manifest("RayService")["spec"]["serveConfigV2"]

    @property
    def application(self):
        return yaml.safe_load(self.config_text)["applications"][0]

    @property
    def deployments(self):
        return {each["name"]: each for each in self.application["deployments"]}


def terraform(folder, *arguments, env=None):
    return subprocess.run(["terraform", *arguments], cwd=folder, env=env, capture_output=True, text=True, timeout=300)


def run_example(folder, name, *arguments):
    """The exit code and the messages of `terraform test` on an example."""
    selection = ["-filter=tests/example.tftest.hcl", f"-var-file=examples/{name}.tfvars"]
    result = terraform(folder, "test", "-json", *selection, *arguments)
    return result.returncode, [json.loads(line) for line in result.stdout.splitlines()]


def applied(folder, name, *arguments):
    """An example, applied against mock providers."""
    code, messages = run_example(folder, name, "-verbose", *arguments)
    assert code == 0, diagnostics(messages)
    (state,) = (each["test_state"] for each in messages if "test_state" in each)
    return Rendered(state["root_module"])


def diagnostics(messages):
    return "\n".join(f"{each['@message']}: {each['diagnostic']['detail']}" for each in messages if "diagnostic" in each)


def environment(group):
    return {each["name"]: each for each in group["template"]["spec"]["containers"][0]["env"]}


def may_use_kms(rendered, policy_name, action, service, bucket_or_object):
    """Whether a role's policy allows a call that a service makes on a key of the user's own."""
    (policy,) = (each["policy"] for each in rendered.resources("aws_iam_role_policy") if each["name"] == policy_name)
    call = {
        "kms:ViaService": f"{service}.amazonaws.com",
        "kms:EncryptionContext:aws:s3:arn": f"arn:aws:s3:::{bucket_or_object}",
    }
    return any(
        fnmatchcase("arn:aws:kms:us-west-2:111122223333:key/theirs", statement["Resource"])
        and all(
            any(fnmatchcase(call[name], pattern) for pattern in patterns)
            for name, patterns in statement["Condition"]["StringLike"].items()
        )
        for statement in json.loads(policy)["Statement"]
        if action in statement["Action"]
    )


def code_blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", MANUAL)


def selects(selector, labels):
    return selector.items() <= labels.items()
