"""Views of a report or a plan."""
