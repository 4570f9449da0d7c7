"""What the chart renders, checked by those who will read it: Serve, rayllm, Ray's autoscaler and Prometheus."""

import contextlib
import json
import re
import subprocess
import tomllib
from importlib.metadata import version

import httpx
import pytest
import yaml
from ray._raylet import IMPLICIT_RESOURCE_PREFIX
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.utils import ResourceRequestUtil
from ray.core.generated.common_pb2 import LabelSelectorOperator
from ray.serve.schema import ServeDeploySchema

from rayllm.config import Autoscaling, ModelConfig, ServiceConfig
from rayllm.serve.launch.spec import FAST_PATH
from rayllm.serve.proxy.limits import ProxyLimits
from tests.support.chart import CHART, EVERYTHING, VALUES_FILES, HelmError, Release, helm
from tests.support.observers import program
from tests.support.server import ROOT, free_port, wait_for

SCHEMA = json.loads((CHART / "values.schema.json").read_text())["definitions"]
EACH = {path.stem: path for path in VALUES_FILES} | {"everything": EVERYTHING}


@pytest.fixture(scope="module", params=EACH)
def release(request):
    return Release(EACH[request.param])


@pytest.fixture(scope="module")
def everything():
    return Release(EVERYTHING)


def service_of(release):
    (application,) = ServeDeploySchema.model_validate(release.serve_config).applications
    return ServiceConfig.parse(application.args)


@pytest.mark.parametrize("name", EACH)
def test_lint_passes(name):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=EACH[name])


def test_the_autoscaler_has_exactly_one_group_that_fits_each_model(release):
    cluster = {"metadata": {"name": "llm", "namespace": "serving"}, "spec": release.cluster}
    groups = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"].values()
    service = service_of(release)
    for model in [*service.models, *(each.prefill for each in service.models if each.prefill)]:
        (group,) = (each for each in groups if each["labels"] == dict(model.label_selector))
        assert group["resources"].get("GPU", 0) == {"cuda": model.ranks_per_node, "cpu": 0}[model.device]
        assert group["resources"]["CPU"] >= 1
        assert group["max_workers"] >= model.scaling.max_replicas * model.nnodes
    assert sum(each["labels"] == dict(service.ingress_label_selector) for each in groups) == 1


def test_the_autoscaler_adds_a_frontend_pod_for_each_ingress_of_a_surge_and_a_gpu_pod_for_a_waking_model(everything):
    def demand(resources, selector):
        labels = [(name, LabelSelectorOperator.LABEL_OPERATOR_IN, [value]) for name, value in selector]
        return ResourceRequestUtil.make(resources, label_selectors=[labels])

    service = service_of(everything)
    (override,) = everything.serve_config["applications"][0]["deployments"]
    share = {f"{IMPLICIT_RESOURCE_PREFIX}rayllm:{override['name']}": 1 / override["max_replicas_per_node"]}
    demands = [demand(share, service.ingress_label_selector)] * 2 * service.num_ingress_replicas
    demands.append(demand({"GPU": 1}, service.models[1].label_selector))

    cluster = {"metadata": {"name": "llm", "namespace": "serving"}, "spec": everything.cluster}
    config = AutoscalingConfig(_derive_autoscaling_config_from_ray_cr(cluster), skip_content_hash=True)
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs=config.get_node_type_configs(),
        resource_requests=ResourceRequestUtil.group_by_count(demands),
    )
    launched = {each.instance_type: each.count for each in ResourceDemandScheduler().schedule(request).to_launch}
    assert launched == {"frontend": 4, "model-small": 1, "model-tiny": 3}


def test_only_the_ingress_pods_get_clients(release):
    (port,) = release.spec["serveService"]["spec"]["ports"]
    named = {
        group: {each["name"]: each["containerPort"] for each in release.container(group)["ports"]}
        for group in release.groups
    }
    (group,) = (group for group, ports in named.items() if port["targetPort"] in ports)
    assert release.groups[group]["labels"] == dict(service_of(release).ingress_label_selector)
    assert named[group][port["targetPort"]] == release.serve_config["http_options"]["port"]
    assert release.spec["excludeHeadPodFromServeSvc"] == (group != "head")
    assert "serve" not in named["head"]  # KubeRay would then ignore the target port


def test_every_pod_takes_the_fast_path_and_outlasts_its_streams(release):
    service = service_of(release)
    assert release.spec["rayClusterDeletionDelaySeconds"] > service.shutdown_timeout_s
    for group in release.groups:
        env = release.env(group)
        serves = {name: value for name, value in env.items() if name.startswith("RAY_SERVE_")}
        assert serves == FAST_PATH
        drain_s = int(env["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert drain_s < release.pod(group)["terminationGracePeriodSeconds"]
        if group != "head" or "frontend" not in release.groups:
            assert drain_s >= ProxyLimits.of(service).hard_stop_s


def test_settings_reach_the_service_unchanged(everything):
    service = service_of(everything)
    for model, given in zip(service.models, EVERYTHING["models"], strict=True):
        for name in given.keys() - {"workers", "autoscaling_config"}:
            assert getattr(model, name) == given[name]
    assert service.models[1].autoscaling_config == Autoscaling(max_replicas=3, min_replicas=0)
    assert service.num_ingress_replicas == everything.groups["frontend"]["replicas"] == 2


def test_pods_are_sized_from_their_ranks_and_a_model_may_have_its_own_nodes(everything):
    assert {name: group.get("replicas") for name, group in everything.groups.items()} == {
        "head": None,
        "frontend": 2,
        "model-big-70b": 4,
        "model-small": 0,
        "model-tiny": 3,
    }
    assert everything.container("model-big-70b")["resources"] == {
        "requests": {"cpu": 33, "memory": "143Gi"},
        "limits": {"memory": "143Gi", "nvidia.com/gpu": 8, "example.test/rdma": 1},
    }
    assert everything.container("model-tiny")["resources"]["limits"]["cpu"] == 5
    assert everything.pod("model-small")["nodeSelector"] == {"card": "l4"}
    assert [each["key"] for each in everything.pod("model-small")["tolerations"]] == ["example.test/gpu", "spot"]
    assert "tolerations" not in everything.pod("model-tiny")


def test_every_pod_has_the_secrets_and_the_cache_because_any_may_build_the_application(everything):
    for group in everything.groups:
        env = everything.env(group)
        mounts = {each["name"]: each["mountPath"] for each in everything.container(group)["volumeMounts"]}
        volumes = {each["name"]: each for each in everything.pod(group)["volumes"]}
        assert env["HF_TOKEN"] == {"secretKeyRef": {"name": "hub", "key": "token"}}
        assert (env["NCCL_BUFFSIZE"], env["OTEL_SERVICE_NAME"]) == ("8388608", "yes")
        assert env["HF_HOME"].startswith(f"{mounts['cache']}/")
        claim = everything.one("PersistentVolumeClaim")["metadata"]["name"]
        assert volumes["cache"]["persistentVolumeClaim"] == {"claimName": claim}
        (item,) = volumes["api-keys"]["secret"]["items"]
        assert service_of(everything).api_keys_file == f"{mounts['api-keys']}/{item['path']}"


def test_editing_scaling_or_appending_a_model_builds_no_second_cluster():
    def as_kuberay_compares(values):
        cluster = Release(values).cluster
        for group in cluster["workerGroupSpecs"]:
            del group["replicas"]  # not the bounds: KubeRay would keep the old ones in silence
        return cluster

    before = as_kuberay_compares({"models": [{"model": "a"}]})
    after = as_kuberay_compares({"models": [{"model": "a", "num_replicas": 5, "max_num_seqs": 8}, {"model": "b"}]})
    assert after["workerGroupSpecs"].pop()["groupName"] == "model-b"
    assert after == before


@pytest.mark.parametrize("key", ["tolerations", "podSpec"])
def test_a_change_of_tolerations_alone_builds_a_second_cluster(key):
    def as_kuberay_compares(taint):
        tolerations = [{"key": taint, "operator": "Exists"}]
        given = {key: tolerations if key == "tolerations" else {"tolerations": tolerations}}
        groups = Release(dict.fromkeys(("head", "frontend", "workers"), given)).groups.values()
        for group in groups:
            assert tolerations[0] in group["template"]["spec"].pop("tolerations")
        return groups

    assert all(old != new for old, new in zip(as_kuberay_compares("a"), as_kuberay_compares("b"), strict=True))


def test_a_pod_that_cannot_write_to_the_cache_says_so_or_takes_it_over(everything, tmp_path):
    for group in everything.groups:
        (check,) = everything.pod(group)["initContainers"]
        assert check["volumeMounts"] == [{"name": "cache", "mountPath": check["command"][-1]}]
    assert subprocess.run([*check["command"][:-1], tmp_path], check=False).returncode == 0
    refused = subprocess.run([*check["command"][:-1], tmp_path / "absent"], capture_output=True, text=True, check=False)
    assert (refused.returncode, "cache.claim.chown" in refused.stdout) == (1, True)

    values = {"cache": {"claim": {"size": "1Ti", "chown": True}}, "podSecurityContext": {"runAsUser": 1234567}}
    (chown,) = Release(values).pod("head")["initContainers"]
    assert (chown["command"], chown["securityContext"]["runAsUser"]) == (["chown", "1234567:1000", "/cache"], 0)
    assert "initContainers" not in Release().pod("head")


def test_a_model_on_two_nodes_without_rdma_gets_a_warning():
    def notes(**model):
        values = {"models": [{"model": "a", "tensor_parallel_size": 2, **model}]}
        return helm("install", "llm", CHART, "--dry-run=client", values=values).partition("NOTES:")[2]

    assert "no RDMA device" in notes(nnodes=2)
    assert "no RDMA device" not in notes() + notes(nnodes=2, workers={"resources": {"limits": {"rdma/hca": 1}}})


def test_budgets_let_one_pod_of_a_group_go_and_keep_a_head_that_cannot_be_replaced(everything):
    def budgets(release):
        specs = [each["spec"] for each in release.all("PodDisruptionBudget")]
        found = {spec["selector"]["matchLabels"]["rayllm/group"]: spec for spec in specs}
        for group, spec in found.items():
            assert spec["selector"]["matchLabels"] == release.groups[group]["template"]["metadata"]["labels"]
        return {group: spec["minAvailable"] for group, spec in found.items()}

    assert budgets(everything) == {"frontend": 1, "model-big-70b": 3, "model-tiny": 2}
    assert budgets(Release(CHART / "values-llama70b.yaml")) == {"head": 1, "frontend": 1}


def test_the_alerts_are_those_of_deploy_for_this_release_alone(everything, tmp_path):
    original = (ROOT / "deploy/alerts.yml").read_text()
    assert (CHART / "files/alerts.yml").read_text() == original, "copy deploy/alerts.yml to helm/rayllm/files"
    scrape = everything.one("ScrapeConfig")["spec"]
    assert scrape["staticConfigs"] == [{"targets": ["llm-serve-svc.serving.svc:8000"]}]
    (job,) = (each["replacement"] for each in scrape["relabelings"] if each["targetLabel"] == "job")

    queries = as_prometheus_reads(everything.one("PrometheusRule")["spec"], tmp_path)
    selectors = [found for query in queries for found in re.findall(r"\b(up|\w+:\w+)(\{.*?\})?", query)]
    assert [name for name, _ in selectors] == re.findall(r"\bup(?=\{)|vllm:\w+", original.replace("rayllm:", "vllm:"))
    assert all(f'job="{job}"' in labels for _, labels in selectors)


def as_prometheus_reads(rules, folder):
    (folder / "rules.yml").write_text(yaml.safe_dump(rules))
    (folder / "prometheus.yml").write_text("rule_files: [rules.yml]")
    address = f"127.0.0.1:{free_port()}"

    def groups():
        assert process.poll() is None, "Prometheus refused the rules"
        with contextlib.suppress(httpx.HTTPError):
            reply = httpx.get(f"http://{address}/api/v1/rules", trust_env=False)
            return reply.raise_for_status().json()["data"]["groups"]

    with subprocess.Popen([program("prometheus"), f"--web.listen-address={address}"], cwd=folder) as process:
        try:
            return [rule["query"] for group in wait_for(groups) for rule in group["rules"]]
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("name", "kind", "differences"),
    [
        ("model", ModelConfig, {"workers"}),
        ("settings", ServiceConfig, {"models", "env_vars"}),
        ("autoscaling", Autoscaling, set()),
    ],
)
def test_the_schema_has_the_settings_of_config_py(name, kind, differences):
    properties, settings = SCHEMA[name]["properties"], kind.__dataclass_fields__
    assert properties.keys() ^ settings.keys() == differences, "update helm/rayllm/values.schema.json"
    for setting, schema in properties.items():
        for value in [*schema.get("enum", ()), *(schema[key] for key in ("minimum", "maximum") if key in schema)]:
            settings[setting].metadata["parse"](value)


def test_versions_and_defaults_follow_the_package():
    chart, values = (yaml.safe_load((CHART / name).read_text()) for name in ("Chart.yaml", "values.yaml"))
    release = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert chart["appVersion"] == release
    assert yaml.safe_load((CHART / "values-cpu.yaml").read_text())["image"]["tag"] == f"{release}-cpu"
    assert values["image"]["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]
    assert values["settings"]["shutdown_timeout_s"] == ServiceConfig((ModelConfig("m"),)).shutdown_timeout_s


def one_model(**settings):
    return {"models": [{"model": "m", **settings}]}


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (one_model(max_modle_len=5), "max_modle_len"),
        (one_model(max_model_len="lots"), "max_model_len"),
        (one_model(device="auto"), "device"),
        (one_model(tensor_parallel_size=3, nnodes=2), "`nnodes` must divide"),
        (one_model(tensor_parallel_size=2, pipeline_parallel_size=3, nnodes=2), "must divide `pipeline_parallel_size`"),
        (one_model(num_replicas=2, autoscaling_config={"max_replicas": 2}), "has both"),
        (one_model(autoscaling_config={"min_replicas": 3, "max_replicas": 2}), "more than `max_replicas`"),
        (one_model(num_replicas=65), "workers.maxPods is 64"),
        ({"settings": {"ingress_autoscaling_config": {"max_replicas": 17}}}, "frontend.maxPods is 32"),
        (one_model(label_selector={"a": "b"}), "`workers.nodeSelector`"),
        ({"models": [{"model": "a/M"}, {"model": "b/m"}]}, "another `served_model_name`"),
        ({"ingress": {"enabled": True}}, "with no key"),
        ({"service": {"type": "LoadBalancer"}}, "with no key"),
        ({"apiKeys": {"secret": "a"}, "monitoring": {"enabled": True}}, "Prometheus needs a key"),
        ({"cache": {"claim": {"size": "1Ti"}, "volume": {"emptyDir": {}}}}, "both name the cache"),
        ({"frontend": {"replicas": 0}, "head": {"faultTolerance": {"redisAddress": "r:1"}}}, "`frontend.replicas`"),
    ],
)
def test_a_mistake_in_the_values_is_named_before_anything_is_installed(values, words):
    with pytest.raises(HelmError, match=words):
        Release(values)


def test_a_name_too_long_for_kuberay_is_refused():
    with pytest.raises(HelmError, match="at most 47"):
        Release(name="a" * 48)
