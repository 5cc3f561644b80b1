"""The former path of this reader, which tests/judge/hardware/test_port_kinds.py still imports."""

from pytest_fabric.importers.formats.ibstat import IbstatReader

__all__ = ["IbstatReader"]
