"""Runs the ops against their references, and says where their code came from."""

import numpy as np

import registry
from boxnorm import box_iou, rms_norm, swiglu

x = np.random.default_rng(0).random((100, 4), np.float32)
boxes = x + np.float32([0, 0, 1, 1])
for op, args in (rms_norm, (x, x[0])), (box_iou, (boxes, boxes)), (swiglu, (x, x[0])):
    np.testing.assert_allclose(op(*args), op.__wrapped__(*args), rtol=1e-5)
    print(op.name, registry.lookup(op).library)
print("gradients", [each.shape for each in swiglu.grad(x, x[0], x)])
