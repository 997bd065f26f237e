/* Two processes each wait for the other's record before making their own. Give a second argument to swap the two. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "acl/acl.h"

#define CHECK(call) do { if (call) { fprintf(stderr, "%s\n", aclGetRecentErrMsg()); exit(1); } } while (0)

/* A key travels as the target of a symbolic link, which appears whole or not at all. */
static void swap_keys(const char *folder, int rank, char key[65])
{
    char path[4096];
    ssize_t length;
    snprintf(path, sizeof path, "%s/key%d", folder, rank);
    if (symlink(key, path))
        perror(path), exit(1);
    snprintf(path, sizeof path, "%s/key%d", folder, 1 - rank);
    while ((length = readlink(path, key, 64)) < 0)
        usleep(1000);
    key[length] = 0;
    unlink(path);
}

int main(int argc, char **argv)
{
    int rank = atoi(getenv("RANK_ID") ? getenv("RANK_ID") : getenv("OMPI_COMM_WORLD_RANK"));
    aclrtNotify mine, theirs;
    aclrtStream stream;
    char key[65];

    CHECK(aclInit(NULL));
    CHECK(aclrtSetDevice(rank));
    CHECK(aclrtCreateStream(&stream));
    CHECK(aclrtCreateNotify(&mine, ACL_NOTIFY_DEFAULT));
    CHECK(aclrtNotifyGetExportKey(mine, key, sizeof key, ACL_RT_NOTIFY_EXPORT_FLAG_DISABLE_PID_VALIDATION));
    swap_keys(argv[1], rank, key);
    CHECK(aclrtNotifyImportByKey(&theirs, key, ACL_RT_NOTIFY_IMPORT_FLAG_ENABLE_PEER_ACCESS));

    if (argc > 2)
        CHECK(aclrtRecordNotify(theirs, stream));
    CHECK(aclrtWaitAndResetNotify(mine, stream, 0));
    if (argc <= 2)
        CHECK(aclrtRecordNotify(theirs, stream));
    printf("rank %d is enqueued\n", rank);
    CHECK(aclrtSynchronizeStream(stream));
    CHECK(aclFinalize());
    return 0;
}
