// Precompiled for Inductor's C++ wrapper under torch.compile.
#pragma once

#include <torch/csrc/inductor/cpp_wrapper/cpu.h>

#include "inductor/dispatcher_calls.h"
