"""nccl-tests, as text or as the JSON that -J writes. Both parsers return a `CollectiveRun`."""

from pytest_fabric.importers.formats.base import Format, JsonOutput, TextOutput
from pytest_fabric.importers.formats.nccl_tests.debug_lines import DebugLinesReader
from pytest_fabric.importers.formats.nccl_tests.json_output import read_nccl_tests_json
from pytest_fabric.importers.formats.nccl_tests.text_output import FAILURE, OPENING, NcclTestsReader

FORMAT = Format(
    "nccl-tests",
    text=TextOutput(NcclTestsReader, OPENING, failure=FAILURE, file_reader=DebugLinesReader),
    json=JsonOutput(
        read_nccl_tests_json,
        first_keys=("version", "args", "start_time", "end_time", "env", "config", "results", "errors"),
        signature=r'"nccl_version"\s*:|_perf(?:_mpi)?"',
    ),
)
