/* The process must end with its last thread. */
#include <pthread.h>

#include "check.h"

static void *work(void *main_thread) {
    pthread_join(*(pthread_t *)main_thread, NULL);
    usleep(200000); /* several ticks of the emulator, which must not end the process yet */
    OK(aclrtSetDevice(0));
    OK(aclrtSynchronizeDevice());
    puts("worked");
    return NULL;
}

int main(void) {
    static pthread_t main_thread, worker;
    aclrtStream stream;
    OK(aclInit(NULL));
    OK(aclrtSetDevice(0));
    OK(aclrtCreateStream(&stream));
    main_thread = pthread_self();
    pthread_create(&worker, NULL, work, &main_thread);
    pthread_exit(NULL);
}
