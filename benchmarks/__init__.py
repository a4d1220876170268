"""`make bench`: graphwright beside Grappler, measured in one run. See docs/performance.md."""
