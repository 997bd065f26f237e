/* A shared library with a thread that sleeps on a condition, as the idle workers of OpenBLAS do. */
#define _GNU_SOURCE
#include <pthread.h>
#include <semaphore.h>
#include <sys/syscall.h>
#include <unistd.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t work = PTHREAD_COND_INITIALIZER;
static sem_t started;
static int worker_tid;

static void *idle(void *unused)
{
    worker_tid = (int)syscall(SYS_gettid);
    sem_post(&started);
    pthread_mutex_lock(&mutex);
    for (;;)
        pthread_cond_wait(&work, &mutex);
    return unused;
}

/* Returns the kernel's id of the new thread. */
int start_worker(void)
{
    pthread_t thread;
    sem_init(&started, 0, 0);
    pthread_create(&thread, NULL, idle, NULL);
    sem_wait(&started);
    return worker_tid;
}
