# Written by scripts/generate. DO NOT EDIT!
"""The descriptor pool that our stubs share.

Other packages, tritonclient among them, put the same `inference.*` names in protobuf's default
pool, where a second definition is an error.
"""

from google.protobuf.descriptor_pool import DescriptorPool

POOL = DescriptorPool()
