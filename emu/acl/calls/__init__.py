"""The calls, by subject. Importing this package declares them all."""

from emu.acl.calls import (  # noqa: F401
    callbacks,
    collectives,
    communicators,
    copies,
    devices,
    events,
    kernels,
    memory,
    notifies,
    primitives,
    refused,
    resources,
    streams,
    system,
)
