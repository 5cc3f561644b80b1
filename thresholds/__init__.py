"""The shipped profiles, and the JSON Schema for threshold files."""
