// Makes it safe to throw from an allocation.
//
// A few of onnxruntime's kernels allocate inside a parallel loop. An exception there unwinds the
// calling thread's stack while the pool's workers still read it. So the thread first waits until
// the workers have run out of work. They are known by a name, which they inherit.
#pragma once

namespace onnxopt {

// While this is on, the threads that the calling thread starts are workers.
void start_workers(bool on);
// Notes an allocation that no account sees, which may be a worker's.
void note_allocation();
void wait_for_workers();

}  // namespace onnxopt
