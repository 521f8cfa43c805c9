// Everything that a generated kernel may name.
#pragma once

#include "binding.h"
#include "columns.h"
#include "moments.h"
#include "runs.h"
