"""What runs on each node.

It imports only itself, the standard library, torch and pynvml, and imports itself by relative names, so that it
can be loaded where the rest of the package is not installed.
"""
