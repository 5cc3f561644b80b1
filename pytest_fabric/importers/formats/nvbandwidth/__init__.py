"""nvbandwidth, as text or as the JSON that --json prints. Both parsers return a `CopyRun`."""

from pytest_fabric.importers.formats.base import Format, JsonOutput, TextOutput
from pytest_fabric.importers.formats.nvbandwidth.json_output import read_nvbandwidth_json
from pytest_fabric.importers.formats.nvbandwidth.text_output import OPENING, NvbandwidthReader

FORMAT = Format(
    "nvbandwidth",
    text=TextOutput(NvbandwidthReader, OPENING),
    json=JsonOutput(read_nvbandwidth_json, first_keys=("nvbandwidth",), signature=r'"nvbandwidth"\s*:'),
)
