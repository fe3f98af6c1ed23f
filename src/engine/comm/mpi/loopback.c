// A shared library that `moxie node` preloads into mpirun. Open MPI's launcher listens on every
// interface even for a single-host job, and has no option to prevent that. This wrapper of bind()
// replaces the wildcard address with the loopback address.
#undef _GNU_SOURCE // with _GNU_SOURCE, glibc declares bind()'s address as a union type
#define _DEFAULT_SOURCE
#include <netinet/in.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

// libc's declaration of bind() uses reserved parameter names.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
__attribute__((visibility("default"))) int bind(int fd, const struct sockaddr *address,
                                                socklen_t size) {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } own = {0};
    if (size < sizeof own.v4 || (address->sa_family != AF_INET && address->sa_family != AF_INET6))
        return (int)syscall(SYS_bind, fd, address, size);
    size = size < sizeof own ? size : sizeof own;
    memcpy(&own, address, size);
    if (own.any.sa_family == AF_INET && own.v4.sin_addr.s_addr == htonl(INADDR_ANY))
        own.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    if (own.any.sa_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&own.v6.sin6_addr))
        own.v6.sin6_addr = in6addr_loopback;
    return (int)syscall(SYS_bind, fd, &own, size);
}
