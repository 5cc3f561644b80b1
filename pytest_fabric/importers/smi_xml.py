"""The former path of this reader, which tests/gpu/test_gpu_health.py still imports."""

from pytest_fabric.importers.formats.nvidia_smi_xml import read_smi_xml

__all__ = ["read_smi_xml"]
