"""Readers and sample data that tasks share. Knows no task."""
