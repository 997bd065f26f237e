// A handler on another stack makes a call. Then main waits on a future, for a thread that is stuck.
#include <acl/acl.h>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <future>

int main()
{
    aclrtStream stream;
    aclrtNotify notify;
    aclInit(nullptr);
    aclrtSetDevice(0);
    aclrtCreateStream(&stream);
    aclrtCreateNotify(&notify, 0);

    stack_t other = {malloc(1 << 20), 0, 1 << 20};
    struct sigaction action = {};
    action.sa_flags = SA_ONSTACK | SA_RESETHAND;
    action.sa_handler = [](int) { printf("handled %d\n", aclrtSynchronizeDevice()); };
    sigaltstack(&other, nullptr);
    sigaction(SIGUSR1, &action, nullptr);
    raise(SIGUSR1);

    aclrtWaitAndResetNotify(notify, stream, 0);
    std::promise<int> result;
    std::thread([&] { aclrtSetDevice(0), result.set_value(aclrtSynchronizeStream(stream)); }).detach();
    return result.get_future().get();
}
