/* Closes every descriptor above 2, gives the numbers to a file of its own, and goes on using the emulator.
 *
 * Usage: closes_descriptors FILE [crash]
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "acl/acl.h"

int main(int argc, char **argv)
{
    void *memory;
    if (aclInit(NULL) || aclrtSetDevice(0) || aclrtSynchronizeDevice())
        return 9;
    for (int fd = 3; fd < 4096; fd++)
        close(fd);
    for (int count = 0; count < 32; count++)
        open(argv[1], O_RDWR | O_CREAT, 0600);
    if (aclrtMalloc(&memory, 64, ACL_MEM_MALLOC_HUGE_FIRST))
        return 9;
    if (argc > 2)
        abort(); // crash
    puts("ready");
    fflush(stdout);
    getchar();
    return aclrtFree(memory);
}
