"""Speed, memory and compile time of eager, stock Inductor and this backend, with bits checked.

jobs           what is measured (suite, workloads, whole_jobs, models)
sides          who is measured
run_time       a row measured in this process (timing, memory)
compile_time   a row measured in fresh processes (first_call)
traffic        a stream of requests (streams), served in a fresh process
runtimes       a model beside ONNX Runtime and OpenVINO, on one thread and on all
results        the rows as JSON, and for people (table, chart)
"""
