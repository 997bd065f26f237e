#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "hccl/hccl.h"
#include "hccl_emu.h"

#define EXPECT(wanted, value)                                                                            \
    do {                                                                                                 \
        long long got = (long long)(value);                                                              \
        if (got != (long long)(wanted)) {                                                                \
            const char *text = aclGetRecentErrMsg();                                                     \
            fprintf(stderr, "line %d: %s is %lld; %s\n", __LINE__, #value, got, text ? text : "");       \
            exit(9);                                                                                     \
        }                                                                                                \
    } while (0)
#define OK(call) EXPECT(0, call)
#define IS(mode) (argc > 1 && !strcmp(argv[1], mode))
