"""To the device and back, with pyACL's calls alone."""

import acl
import numpy as np

HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2

assert acl.init() == 0
assert acl.rt.set_device(0) == 0
sent, received = np.arange(4, dtype="f4"), np.zeros(4, "f4")
pointer, ret = acl.rt.malloc(sent.nbytes, 0)
assert ret == 0
assert acl.rt.memcpy(pointer, sent.nbytes, acl.util.numpy_to_ptr(sent), sent.nbytes, HOST_TO_DEVICE) == 0
assert acl.rt.memcpy(acl.util.numpy_to_ptr(received), sent.nbytes, pointer, sent.nbytes, DEVICE_TO_HOST) == 0
print(received)
assert acl.rt.free(pointer) == acl.rt.reset_device(0) == acl.finalize() == 0
