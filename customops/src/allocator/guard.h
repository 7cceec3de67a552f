// Keeps the process alive when a mapped file is cut short, as `cp` does to the file it overwrites.
//
// Reading a mapping past the end of its file raises SIGBUS. Inside a guarded range the rest of the
// range reads as zeros instead, so whoever guards it must check the file afterwards. Any other
// SIGBUS goes to the handler that was there before.
#pragma once

#include <cstddef>

namespace onnxopt {

// Returns a slot for `unguard`, or -1 if too many ranges are guarded already.
int guard(const void* address, size_t bytes);
void unguard(int slot);

}  // namespace onnxopt
