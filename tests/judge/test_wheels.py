"""The wheel that is advised for a driver and its GPUs."""

import pytest

from pytest_fabric.evidence.inventory import Gpu, Inventory
from pytest_fabric.judge.findings.wheels import wheel_advice

COMMAND = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/"
KINDS = ["torch_import", "torch_without_cuda", "torch_newer_than_driver", "torch_without_kernels"]


def node(driver, *capabilities):
    return Inventory(cuda=driver, gpus=[Gpu(compute_capability=each) for each in capabilities])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("inventory", "index"),
    [
        (node("13.0", "9.0"), "cu130"),
        (node("13.1", "10.3"), "cu130"),
        (node("14.0", "8.9"), "cu130"),
        (node("13.0", "7.0"), "cu126"),
        (node("13.0", "7.0", "9.0"), "cu126"),
        (node("12.8", "9.0"), "cu126"),
        (node("12.2", "8.0"), "cu126"),
        (node("12.8", "10.0"), "cu128"),
        (node("11.4", "8.0"), "cu118"),
        (node("12.4", None), "cu126"),
        (node(None, "9.0"), "cu126"),
        (node(None, "11.0"), "cu130"),
        (None, "cu126"),
    ],
)
def test_the_wheel_suits_both_the_driver_and_every_gpu(kind, inventory, index):
    hint, command = wheel_advice(kind, inventory)
    assert command == COMMAND + index
    assert hint.startswith(f"install a torch built for CUDA {index[2:4]}.{index[4]} ")
    assert hint.endswith(".")


def test_what_is_unknown_is_said():
    assert "unknown" not in wheel_advice("torch_without_cuda", node("12.8", "9.0"))[0]
    assert "must show CUDA 12.0 or later" in wheel_advice("torch_without_cuda", node(None, "9.0"))[0]
    assert "covers 7.5 to 12.x" in wheel_advice("torch_without_cuda", node("13.0", None))[0]


@pytest.mark.parametrize(
    ("inventory", "said"),
    [
        (node("10.2", "7.0"), "upgraded to one for CUDA 11.0 or later"),
        (node("12.8", "11.0"), "upgraded to one for CUDA 13.0 or later"),
        (node("11.4", "3.5"), "has kernels for compute capability 3.5"),
        (node("14.0", "15.0"), "has kernels for compute capability 15.0"),
        (node("13.0", "7.0", "12.0"), "has kernels for compute capability 7.0 and 12.0"),
    ],
)
def test_no_command_is_given_where_no_wheel_fits(inventory, said):
    hint, command = wheel_advice("torch_without_kernels", inventory)
    assert command is None
    assert said in hint


def test_a_node_without_gpus_needs_only_the_cpu_wheel():
    assert wheel_advice("torch_import", Inventory())[1] == COMMAND + "cpu"
