"""What passes need to know of ops, one table for each aspect."""
