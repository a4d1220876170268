VERSION = "0.2.0"
"""Part of the cache key: results that another version stored are not used."""
