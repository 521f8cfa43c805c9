// Everything that a generated kernel may name.
#pragma once

#include "binding.h"
#include "gradient_sums.h"
#include "moments.h"
#include "onednn.h"
#include "patches.h"
#include "runs.h"
#include "scans.h"
#include "variance.h"
