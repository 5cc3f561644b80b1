"""Stands in for CoreDNS. It answers HOST.SERVICE.NAMESPACE.svc.cluster.local from the real EndpointSlices.

Run as `python dns.py ADDRESS`, with kubectl on PATH. A pod resolves only if its Service really selects it.
"""

import json
import socket
import struct
import subprocess
import sys

_HEADER, _ADDRESS_RECORD, _NO_SUCH_NAME = 12, 1, 3


def published_names():
    command = ["kubectl", "get", "endpointslices", "--all-namespaces", "--output=json"]
    names = {}
    for each in json.loads(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)["items"]:
        metadata = each["metadata"]
        domain = f"{metadata['labels']['kubernetes.io/service-name']}.{metadata['namespace']}.svc.cluster.local"
        for endpoint in each["endpoints"] or ():
            if endpoint["conditions"]["ready"] and "hostname" in endpoint:
                names[f"{endpoint['hostname']}.{domain}"] = endpoint["addresses"][0]
    return names


def answer(query):
    labels, at = [], _HEADER
    while length := query[at]:
        labels.append(query[at + 1 : at + 1 + length].decode())
        at += 1 + length
    question, kind = query[_HEADER : at + 5], int.from_bytes(query[at + 1 : at + 3], "big")
    address = published_names().get(".".join(labels)) if len(labels) == 6 else None
    record = b""
    if address and kind == _ADDRESS_RECORD:
        record = struct.pack("!HHHIH", 0xC000 + _HEADER, _ADDRESS_RECORD, 1, 0, 4) + socket.inet_aton(address)
    flags = 0x8580 if address else 0x8580 + _NO_SUCH_NAME
    return query[:2] + struct.pack("!5H", flags, 1, bool(record), 0, 0) + question + record


if __name__ == "__main__":
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind((sys.argv[1], 53))
        while True:
            query, asker = server.recvfrom(512)
            server.sendto(answer(query), asker)
