# Written by scripts/generate. DO NOT EDIT!
"""Messages and gRPC stubs for the v2 inference protocol.

These can be imported beside tritonclient, except under protobuf's pure-Python implementation.
The two sets of classes are distinct, so convert between them through bytes.
"""
