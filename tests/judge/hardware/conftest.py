import pytest

from tests.support.hardware import scenarios
from tests.support.hardware.surveying import survey_with


@pytest.fixture(scope="package", autouse=True)
def _no_gpu_selection_of_this_machine():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        patch.delenv("CUDA_DEVICE_ORDER", raising=False)
        yield


@pytest.fixture(scope="package")
def survey(tmp_path_factory):
    def survey(machine, **variables):
        folder = tmp_path_factory.mktemp("node")
        return survey_with(machine.install(folder) | variables, folder)

    return survey


@pytest.fixture(scope="package")
def h100(survey):
    return survey(scenarios.hgx_h100())


@pytest.fixture(scope="package")
def dgx1(survey):
    return survey(scenarios.dgx1_v100())


@pytest.fixture(scope="package")
def pcie_only(survey):
    return survey(scenarios.pcie_only())


@pytest.fixture(scope="package")
def gb200(survey):
    return survey(scenarios.gb200())
