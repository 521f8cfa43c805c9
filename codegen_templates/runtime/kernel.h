// Everything that a generated kernel may name.
#pragma once

#include "runtime/binding.h"
#include "reduce/gradient_sums.h"
#include "reduce/moments.h"
#include "math/estimates.h"
#include "math/onednn.h"
#include "math/replicas.h"
#include "simd/pairs.h"
#include "simd/transposed.h"
#include "runtime/runs.h"
#include "reduce/scans.h"
#include "reduce/variance.h"
