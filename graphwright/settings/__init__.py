"""Reads configs, and converts `Options` from keyword arguments and to and from messages."""
