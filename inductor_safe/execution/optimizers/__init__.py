"""Runs the update of a `torch.optim` step as fused kernels, and all of its Python as eager does.

Dynamo cannot trace a step faithfully. So torch's own update runs on stand-ins of two elements,
where Python computes every number as it always does. The ATen calls that it makes become a
program which takes those numbers as arguments, and that program updates the real tensors.
"""
