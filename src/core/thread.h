#pragma once

#include <pthread.h>
#include <signal.h>

// Starts a thread that nobody joins. It blocks every signal, which belongs to the host's threads.
// Returns 0, or the error's number.
static inline int start_thread(void *(*run)(void *), void *argument) {
  sigset_t all, before;
  pthread_t thread;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int status = pthread_create(&thread, NULL, run, argument);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (status == 0) pthread_detach(thread);
  return status;
}
