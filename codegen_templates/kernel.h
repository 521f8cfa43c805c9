// Everything that a generated kernel may name.
#pragma once

#include "binding.h"
#include "moments.h"
#include "onednn.h"
#include "patches.h"
#include "runs.h"
#include "variance.h"
