"""The file that `planner measure` writes for an unknown device, on a machine whose timings the test sets."""

from pathlib import Path

import pytest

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
