// Precompiled for a kernel that is a Python module: the prefix, and what Inductor's binding uses.
#pragma once

#include "inductor/prefix.h"

#define PY_SSIZE_T_CLEAN
#include <Python.h>
