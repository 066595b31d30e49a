// Turns a bus error into a return value. Touching a mapped page raises one when the file has been cut
// short or the disk fails.
#pragma once

namespace stoker {

// Installs the handler, once. Bus errors outside `guarded` go to the handler that was there before.
void install_bus_guard();

// Runs `work`, and returns the address that faulted, or null. As a fault jumps out of it, `work` must
// not throw, lock, or own anything with a destructor.
const char* guarded(void (*work)(void*), void* context);

template <class Work>
const char* guarded(Work work) {
  return guarded([](void* context) { (*static_cast<Work*>(context))(); }, &work);
}

}  // namespace stoker
