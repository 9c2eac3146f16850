// Loops on torch's intra-op threads.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace myop::kernels {

// Calls body(begin, end) on disjoint ranges that cover [0, count). `elements_per_item` says roughly how many
// elements one item touches, so that a small job stays on the calling thread.
void parallel_for(int64_t count, int64_t elements_per_item, c10::function_ref<void(int64_t, int64_t)> body);

// How many threads a job of this many elements deserves.
int useful_threads(int64_t elements);

// Calls body(task) for each task in [0, tasks), on as many threads.
void parallel_tasks(int tasks, c10::function_ref<void(int)> body);

// The same for tasks of uneven length, which the threads that `elements` deserve take one after another.
void parallel_queue(int64_t tasks, int64_t elements, c10::function_ref<void(int64_t)> body);

}  // namespace myop::kernels
