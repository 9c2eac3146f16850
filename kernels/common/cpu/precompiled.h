// The headers that take most of a CPU kernel's parsing, parsed once for each instruction set.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <memory>
#include <vector>
