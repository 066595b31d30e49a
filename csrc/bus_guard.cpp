#include "bus_guard.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#include <mutex>

namespace stoker {
namespace {

struct Guard {
  sigjmp_buf jump;
  const char* volatile address;
};

// Not thread_local: its first use in a thread may allocate, which a signal handler must not.
pthread_key_t current_guard;
struct sigaction previous;

void on_bus_error(int signal, siginfo_t* info, void* context) {
  if (auto* guard = static_cast<Guard*>(pthread_getspecific(current_guard))) {
    guard->address = static_cast<const char*>(info->si_addr);
    siglongjmp(guard->jump, 1);
  }
  if (previous.sa_flags & SA_SIGINFO) return previous.sa_sigaction(signal, info, context);
  sigaction(SIGBUS, &previous, nullptr);
  raise(signal);
}

}  // namespace

void install_bus_guard() {
  static std::once_flag once;
  std::call_once(once, [] {
    pthread_key_create(&current_guard, nullptr);
    struct sigaction action {};
    action.sa_sigaction = on_bus_error;
    // With SA_NODEFER the jump has no signal mask to restore, which saves a system call for each guard.
    action.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
    sigaction(SIGBUS, &action, &previous);
  });
}

const char* guarded(void (*work)(void*), void* context) {
  static const char unknown = 0;
  Guard guard;
  if (sigsetjmp(guard.jump, 0) != 0) {
    pthread_setspecific(current_guard, nullptr);
    return guard.address ? guard.address : &unknown;
  }
  pthread_setspecific(current_guard, &guard);
  work(context);
  pthread_setspecific(current_guard, nullptr);
  return nullptr;
}

}  // namespace stoker
