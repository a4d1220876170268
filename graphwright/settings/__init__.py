"""How users spell the options: as flags, as keyword arguments and as message fields."""
