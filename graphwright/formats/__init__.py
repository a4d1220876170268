"""Reading and writing files. Protobuf stays behind this boundary."""
