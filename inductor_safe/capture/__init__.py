"""From Dynamo's graph to the ATen calls that eager would make, forward and backward.

`tracing` runs the graph on fake tensors (`interpreter`, `interception`, `recorder`, `layouts`),
and cuts up the recording (`outputs`, `edges`, `passes`).
"""
