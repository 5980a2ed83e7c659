"""The file that `planner measure` writes for an unknown device, on a machine whose timings the test sets."""

from pathlib import Path

import pytest
import yaml

from planner import catalog
from planner.evidence.records import CollectiveTiming
from simulator.hardware.kernels import Kernels, memory_rate
from simulator.hardware.network import Network, Placement
from simulator.layers.op import Op
from simulator.spec import GIB, Cluster, Job

pytestmark = pytest.mark.heavy
PROBE_WIDTH = 256  # the first sizes that the probes try, which are slow enough here
PROBE_COPY_BYTES = 2 * 2**24


@pytest.fixture
def measure(cli, monkeypatch, tmp_path):
    """Every kernel takes `kernel_s`. With `gather_s`, there are several ranks, which gather a GiB in that time."""
    from planner.trials.measuring import collectives
    from planner.trials.measuring.machine import Machine

    monkeypatch.chdir(tmp_path)
    Path("model.yaml").write_text("model: {layers: 1, hidden: 64, ffn_hidden: 128, heads: 2, vocab: 64}")

    def call(*arguments, kernel_s=0.01, gather_s=None, ranks=2, status=0):
        def time_s(machine, work, seconds):
            assert status == 0, "a refusal comes before the wait"
            return kernel_s

        monkeypatch.setattr(Machine, "time_s", time_s)
        timings = [CollectiveTiming("all_gather", ranks, 1, GIB, gather_s)]
        monkeypatch.setattr(collectives, "time_collectives", lambda machine: timings)
        for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            monkeypatch.setenv(name, str(ranks if gather_s else 1))
        done = cli("measure", "model.yaml", "--seq-len", 64, *arguments)
        assert done.status == status, done.err
        return done

    return call


def simulated_gather_s(device, ranks, factors):
    cluster = Cluster(device=device, gpus=ranks, gpus_per_node=ranks, nvlink_domain=ranks, inter_node_gbit_per_gpu=1)
    constants = catalog.fitted().constants(device, "megatron").scaled(factors)
    return Network(cluster, device, constants).collective_s("all_gather", Placement(ranks, ranks), GIB)


@pytest.mark.parametrize(
    ("ranks", "gather_s", "topology"), [(2, 0.05, "pcie"), (8, 0.2, "pcie"), (8, 0.003, "switched")]
)
def test_the_written_link_gives_its_timing_back(measure, ranks, gather_s, topology):
    measure("-o", "u.yaml", ranks=ranks, gather_s=gather_s)
    device = catalog.cluster_device("u-device.yaml")
    assert device.topology == topology
    assert simulated_gather_s(device, ranks, {}) == pytest.approx(gather_s, rel=1e-3)


@pytest.mark.parametrize("framework", ["megatron", "transformers"])
def test_the_written_rates_give_their_timings_back(measure, framework):
    measure("-o", "u.yaml", "--framework", framework, kernel_s=0.01)
    device = catalog.cluster_device("u-device.yaml")
    constants = catalog.fitted().constants(device, framework)
    kernels = Kernels(device, constants, catalog.framework(framework), Job(seq_len=64, global_batch=1))
    square = Op("square", "matmul", flops=2 * PROBE_WIDTH**3, shape=(PROBE_WIDTH, PROBE_WIDTH, PROBE_WIDTH, 1))
    assert kernels.times(square).forward_s == pytest.approx(0.01, rel=1e-3)
    assert PROBE_COPY_BYTES / memory_rate(device, constants) == pytest.approx(0.01, rel=1e-3)


def factors_of(path):
    return yaml.safe_load(Path(path).read_text())["factors"]


def fill_in_by_hand(path):
    text = Path(path).read_text().replace("fp8_tflops: 0.0", "fp8_tflops: 0.2  # from the datasheet")
    text = "# Our rack.\n" + text.replace("gbit_per_gpu: 200.0", "gbit_per_gpu: 25")
    Path(path).write_text(text)
    return text


def test_earlier_factors_keep_the_device_that_they_are_relative_to(measure):
    measure("-o", "u.yaml", gather_s=0.5)
    text = fill_in_by_hand("u-device.yaml")
    for _ in range(2):
        done = measure("--calibration", "u.yaml", "-o", "u2.yaml", "--json", kernel_s=0.02)
        assert Path(done.json()["device_file"]).read_text() == Path("u-device.yaml").read_text() == text
    device = catalog.cluster_device("u2-device.yaml")
    assert simulated_gather_s(device, 2, factors_of("u2.yaml")) == pytest.approx(0.5, rel=0.01)


def test_a_repeat_leaves_the_file_alone_and_puts_what_changed_into_factors(measure):
    measure("-o", "u.yaml", gather_s=0.05)
    text = fill_in_by_hand("u-device.yaml")
    measure("-o", "u.yaml", kernel_s=0.02, gather_s=0.1)
    assert Path("u-device.yaml").read_text() == text
    factors = factors_of("u.yaml")
    assert simulated_gather_s(catalog.cluster_device("u-device.yaml"), 2, factors) == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize(("arguments", "name"), [((), "u"), (("--calibration", "u.yaml"), "u2")])
def test_a_link_that_was_assumed_is_filled_in_and_nothing_else_changes(measure, arguments, name):
    measure("-o", "u.yaml")
    before = fill_in_by_hand("u-device.yaml").splitlines()
    measure(*arguments, "-o", f"{name}.yaml", kernel_s=0.02, gather_s=0.003, ranks=8)
    after = Path(f"{name}-device.yaml").read_text().splitlines()
    changed = {old.partition(":")[0] for old, new in zip(before, after, strict=True) if old != new}
    assert changed == {"link_gb_per_s", "topology", "gpus_per_node"}
    assert simulated_gather_s(catalog.cluster_device(f"{name}-device.yaml"), 8, {}) == pytest.approx(0.003, rel=1e-3)


def test_an_assumed_link_stays_once_a_factor_is_fitted_to_it(measure):
    measure("-o", "u.yaml")
    measure("--device", "u-device.yaml", "-o", "u.yaml", gather_s=0.1)
    measure("--calibration", "u.yaml", "-o", "u2.yaml", gather_s=0.1)
    assert Path("u2-device.yaml").read_text() == Path("u-device.yaml").read_text()


def test_factors_without_their_device_are_refused(measure):
    measure("-o", "u.yaml")
    Path("u-device.yaml").rename("moved.yaml")
    assert "--device" in measure("--calibration", "u.yaml", "-o", "u2.yaml", status=2).err
    measure("--calibration", "u.yaml", "--device", "moved.yaml", "-o", "u2.yaml")


def test_factors_of_another_device_are_refused(measure):
    Path("h.yaml").write_text("device: h800")
    assert "is for h800" in measure("--calibration", "h.yaml", "-o", "u.yaml", status=2).err


@pytest.mark.parametrize("arguments", [(), ("--calibration", "u.yaml")])
@pytest.mark.parametrize("text", ["like: h100\n", "bf16_tflops: [\n"])
def test_another_file_in_the_way_is_refused_and_kept(measure, arguments, text):
    measure("-o", "u.yaml")
    Path("v-device.yaml").write_text(text)
    assert "v-device.yaml" in measure(*arguments, "-o", "v.yaml", status=2).err
    assert Path("v-device.yaml").read_text() == text
