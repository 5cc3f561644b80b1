"""A project's own tests that count in the verdict, and the `fabric` fixture."""
