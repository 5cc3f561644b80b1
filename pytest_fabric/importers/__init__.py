"""Reads the output of stock tools, such as nccl-tests and ibstat, and turns it into evidence.

An import has five steps:

1. `files` lists the files, and unpacks archives.
2. `text` turns a file's bytes into numbered lines, without colours and launchers' prefixes.
3. `reading` gives each line to the reader of every format. A file is recognised by its content, never by its name,
   and may hold several tools' output. Each run or dump that a reader finds is one `Content` (see `model`). `commands`
   picks out pasted command lines, and `unread` keeps track of the lines that no reader claimed.
4. Each `Content` adds its trials, hardware, faults and notes to the `FileEvidence` of its file. `nodes` names its node.
5. `assemble` joins all the files into the records of one run. `inventory` merges what they show of each node.

To add a format:

1. Write one module in `formats/`, or a package if the tool has several kinds of output. It holds the parser (a `Reader`
   for text, or a function for JSON or XML), a `Content` subclass whose `add_to` converts it to evidence, and a `FORMAT`
   that describes it (see `formats.base`). `formats.p2p_bandwidth` is an example of a benchmark.
2. List that `FORMAT` in `FORMATS`, in `formats/__init__.py`.
3. A tool that describes hardware returns `Hardware` and needs no `Content` of its own, as `formats.ibstatus` shows.
   Say in `inventory.merge` which facts are taken from it.
4. Write a small sample in tests/importers/outputs.py, and list it in `SAMPLES`. A test fails for a format without one.
"""
