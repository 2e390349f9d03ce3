# Written by scripts/generate. DO NOT EDIT!
"""The descriptor pool that our stubs share.

Other packages, tritonclient among them, put the same `inference.*` names in protobuf's default
pool, where a second definition is an error.
"""

import copyreg
from collections.abc import Iterable

from google.protobuf.descriptor import Descriptor
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

POOL = DescriptorPool()


def pickle_by_class(descriptors: Iterable[Descriptor]) -> None:
    """Make pickle and copy.copy rebuild these messages, and those nested in them, as our classes.

    Left alone, protobuf looks a nested message up in the default pool, and finds nothing or
    another package's class.
    """
    for descriptor in descriptors:
        copyreg.pickle(GetMessageClass(descriptor), _reduce)
        pickle_by_class(descriptor.nested_types)


def _reduce(message: Message) -> tuple[type[Message], tuple[()], object]:
    return type(message), (), message.__getstate__()
