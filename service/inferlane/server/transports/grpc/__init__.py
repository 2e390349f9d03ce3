"""The gRPC edge: protobuf in, core types out."""
