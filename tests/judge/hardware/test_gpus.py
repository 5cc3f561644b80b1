"""Count, model, memory and PCIe link."""

import pytest
from pynvml import NVML_ERROR_NOT_SUPPORTED

from tests.support.hardware import scenarios
from tests.support.hardware.surveying import H100_LIMITS


def test_a_healthy_node_meets_its_limits(h100):
    assert {label: (each.outcome, each.value, each.limit) for label, each in h100.results(H100_LIMITS).items()} == {
        "gpus-count": ("pass", 8, 8),
        "gpus-model": ("pass", "NVIDIA H100 80GB HBM3", "H100"),
        "gpus-memory": ("pass", 81559 * 2**20, 79 * 2**30),
        "gpus-pcie": ("pass", "gen5 x16", "gen5 x16"),
        "gpu_links": ("pass", "NV18", "NV18"),
    }
    assert h100.inventory.gpu_problem(8) is None
    assert h100.inventory.gpu_problem(9) == "9 ranks need 9 GPUs, and 8 can be used"


def test_gpus_are_in_pci_order_and_switches_are_not_gpus(h100):
    built = scenarios.hgx_h100().gpus
    assert [(gpu.uuid, gpu.bus_id) for gpu in h100.inventory.gpus] == [(gpu.uuid, gpu.bus_id) for gpu in built]
    assert h100.inventory.pci_gpus == [gpu.bus_id for gpu in built]


def test_each_gpu_has_the_cpus_of_its_socket(h100):
    assert h100.inventory.gpus[0].cpus == [*range(48), *range(96, 144)]
    assert h100.inventory.gpus[7].cpus == [*range(48, 96), *range(144, 192)]


def test_pci_domains_are_kept_and_ordered_as_numbers(survey):
    machine = scenarios.hgx_h100(gpus=3)
    bus_ids = ["0002:00:00.0", "a000:00:00.0", "10000:01:00.0"]
    for gpu, bus_id in zip(machine.gpus, bus_ids, strict=True):
        gpu.bus_id = bus_id
    gpus = survey(machine).inventory.gpus
    assert [(gpu.bus_id, len(gpu.cpus)) for gpu in gpus] == [(bus_id, 96) for bus_id in bus_ids]


@pytest.mark.parametrize("count", [7, 9])
def test_the_count_is_exact(h100, count):
    result = h100.judge(f"gpus: {{count: {count}}}")
    assert (result.outcome, result.statement) == ("fail", f"8 GPUs (8 on the PCI bus); required exactly {count}")


def test_one_gpu_listed_twice_counts_once(survey):
    machine = scenarios.hgx_h100()
    machine.gpus[1].uuid = machine.gpus[0].uuid
    node = survey(machine)
    result = node.judge("gpus: {count: 8}")
    assert (result.outcome, result.value) == ("fail", 7)
    assert node.inventory.gpu_problem(8) == "two GPUs report the same UUID"


@pytest.mark.parametrize(
    ("name", "matching", "others"),
    [
        ("NVIDIA H100 80GB HBM3", ["H100", "h100", "H100 80GB"], ["H10", "100", "H200", "H100 HBM3", "'-'"]),
        ("NVIDIA GH100", ["GH100"], ["H100"]),
        ("NVIDIA GH200 120GB", ["GH200"], ["H200"]),
        ("NVIDIA A100-SXM4-80GB", ["A100", "A100-SXM4", "A100 SXM4"], ["A10", "A100-SXM4-40GB"]),
    ],
)
def test_the_model_is_matched_by_whole_words(survey, name, matching, others):
    machine = scenarios.hgx_h100(gpus=1)
    machine.gpus[0].name = name
    node = survey(machine)
    outcomes = {model: node.judge(f"gpus: {{model: {model}}}").outcome for model in matching + others}
    assert outcomes == dict.fromkeys(matching, "pass") | dict.fromkeys(others, "fail")


def test_one_odd_gpu_is_named(survey):
    machine = scenarios.hgx_h100()
    machine.gpus[6].name, machine.gpus[6].mebibytes = "NVIDIA A100-SXM4-40GB", 40960
    model, memory = survey(machine).results("gpus: {model: H100, memory: 79 GiB}").values()
    assert (model.outcome, model.value) == ("fail", "NVIDIA A100-SXM4-40GB")
    assert model.statement == "GPU 6 (0000:b9:00.0) has NVIDIA A100-SXM4-40GB; required model H100"
    assert (memory.outcome, memory.value) == ("fail", 40 * 2**30)
    assert memory.statement == "GPU 6 (0000:b9:00.0) has 40 GiB; required at least 79 GiB of memory"


@pytest.mark.parametrize(
    ("limit", "outcome"),
    [("79 GiB", "pass"), ("80 GiB", "fail"), ("80 GB", "pass"), ("81559 MiB", "pass"), ("81560 MiB", "fail")],
)
def test_memory_has_no_tolerance(h100, limit, outcome):
    result = h100.judge(f"gpus: {{memory: {limit}}}")
    assert (result.outcome, result.value, result.measured) == (outcome, 81559 * 2**20, "79.65 GiB")


@pytest.mark.parametrize(("slot", "text"), [((4, 16), "gen4 x16"), ((5, 8), "gen5 x8")])
def test_a_bad_slot_fails_though_its_link_is_at_its_maximum(survey, slot, text):
    machine = scenarios.hgx_h100()
    machine.gpus[2].pcie_max = machine.gpus[2].pcie_now = slot
    result = survey(machine).judge("gpus: {pcie: gen5 x16}")
    assert (result.outcome, result.value) == ("fail", text)
    assert result.statement == f"GPU 2 (0000:75:00.0) has {text}; required a PCIe link of at least gen5 x16"


def test_the_pcie_value_is_the_slowest_link(survey):
    machine = scenarios.hgx_h100()
    machine.gpus[1].pcie_max = machine.gpus[1].pcie_now = (4, 16)
    machine.gpus[5].pcie_max = machine.gpus[5].pcie_now = (5, 4)
    node = survey(machine)
    missed, met = node.judge("gpus: {pcie: gen5 x16}"), node.judge("gpus: {pcie: gen4 x4}")
    assert (missed.outcome, missed.value) == ("fail", "gen5 x4")
    assert (met.outcome, met.value) == ("pass", "gen5 x4")


def test_what_nvml_does_not_give_is_unknown_and_hides_no_miss(survey):
    machine = scenarios.hgx_h100()
    machine.gpus[1].failures = dict.fromkeys(
        ["MemoryInfo", "MaxPcieLinkWidth", "CurrPcieLinkWidth", "Serial"], NVML_ERROR_NOT_SUPPORTED
    )
    node = survey(machine)
    for result in node.results("gpus: {memory: 79 GiB, pcie: gen5 x16}").values():
        assert (result.outcome, result.statement[:15]) == ("error", "not observable:")
        assert "GPU 1" in result.statement
        assert "topology.advisory" in result.advice
    assert node.outcomes("gpus: {memory: 80 GiB, pcie: gen6 x16}") == {"gpus-memory": "fail", "gpus-pcie": "fail"}


@pytest.mark.parametrize(
    ("advisory", "verdict", "not_required"),
    [
        ("", "reject", []),
        ("gpus.pcie", "accept", ["gpus-pcie"]),
        ("gpus.memory, gpu_links", "reject", ["gpus-memory", "gpu_links"]),
        ("gpus", "accept", ["gpus-memory", "gpus-pcie"]),
    ],
)
def test_an_advisory_miss_is_reported_and_changes_nothing_else(h100, advisory, verdict, not_required):
    limits = f"gpus: {{memory: 79 GiB, pcie: gen6 x16}}, gpu_links: NV18, advisory: [{advisory}]"
    results = h100.results(limits)
    assert h100.judgement(limits).verdict == verdict
    assert results["gpus-pcie"].outcome == "fail"
    assert [label for label, result in results.items() if not result.check.required] == not_required
