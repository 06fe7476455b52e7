"""Parallel execution on threads, devices and processes, within the available memory."""
