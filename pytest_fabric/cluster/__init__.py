"""The controller: starts agents, decides what they measure and for how long, and records it."""
