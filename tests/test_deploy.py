"""The files in deploy/: alerts that fire when they should, on series that exist."""

import dataclasses
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import yaml

import oscar_kv
from tests.engines.sglang import servers
from tests.tiny_models import random_profile, tiny_model

ROOT = Path(__file__).parents[1]
ALERTS = ROOT / "deploy/alerts.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}

HEALTHY = {
    **{f'oscar_kv:drift{{layer="{layer}"}}': "1x70" for layer in range(8)},
    "oscar_kv:error": "0.1x70",
    'oscar_kv:info{profile="a"}': "1x70",
    'oscar_kv:info{profile="a",tp_rank="1"}': "1x70",
    "oscar_kv:sink_hits_total": "0+100x70",
    "oscar_kv:sink_misses_total": "0+5x70",
    "sglang:num_queue_reqs": "3x70",
    "sglang:token_usage": "0.9x70",
}
FAULTS = [
    (None, {}),
    ("OscarKvDrift", {name: "1.3x70" for name in HEALTHY if "drift" in name}),
    ("OscarKvLayerDrift", {'oscar_kv:drift{layer="0"}': "2.5x70"}),
    ("OscarKvNotFinite", {"oscar_kv:error": "NaN " * 71}),
    ("OscarKvNotFinite", {"oscar_kv:error": "Inf " * 71}),
    ("OscarKvMixedProfiles", {'oscar_kv:info{profile="b"}': "1x70"}),
    ("OscarKvSinkMisses", {"oscar_kv:sink_misses_total": "0+20x70"}),
    ("OscarKvQueueWithFreeCache", {"sglang:token_usage": "0.2x70"}),
]

EXPORT = """
import sys, prometheus_client
from oscar_kv import load_profile
from oscar_kv.attention import Windows
from oscar_kv.serving.metrics import Metrics
Metrics(load_profile(sys.argv[1]), Windows(64, 256), dict(model_name="m")).report_errors(0, 0.1, 0.1)
print(prometheus_client.generate_latest().decode())
"""


def test_each_alert_fires_on_its_fault_alone(tmp_path):
    if not (promtool := shutil.which("promtool")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs promtool: scripts/test fetches it")
    assert {alert for alert, _ in FAULTS} == {None, *RULES}

    def case(alert, series):
        firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": text.strip()} for name, text in (HEALTHY | series).items()],
            "promql_expr_test": [{"expr": query, "eval_time": "70m", "exp_samples": firing}],
        }

    tests = tmp_path / "tests.yaml"
    tests.write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [case(*fault) for fault in FAULTS]}))
    for command in (["check", "rules", ALERTS], ["test", "rules", tests]):
        result = subprocess.run([promtool, *command], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.sglang
def test_the_rules_name_only_series_that_are_exported(tmp_path):
    profile = random_profile(tiny_model())
    dataclasses.replace(profile, statistics={"layers.0.key.error": torch.tensor(0.1)}).save(path := tmp_path / "p")
    python = servers.sglang_python()
    page = subprocess.check_output([python, "-c", EXPORT, path], env=servers.environment(), text=True)
    (folder,) = Path(python).parents[1].glob("lib/*/site-packages/sglang/srt/observability")
    theirs = re.findall(r'name="(sglang:\w+)"', "".join(file.read_text() for file in folder.rglob("*.py")))
    named = set(re.findall(r"\w+:\w+", " ".join(rule["expr"] for rule in RULES.values())))
    assert named and named <= {*re.findall(r"(?m)^(oscar_kv:\w+)\{", page), *theirs}
    assert f'profile="{profile.digest}",version="{oscar_kv.__version__}"}} 1.0' in page
