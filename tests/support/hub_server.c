#include "support/hub_server.h"

#include <arpa/inet.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/sha.h"

struct HubServer {
    int listener;
    char address[32];
    pthread_t thread;
    atomic_int connections;
    pthread_mutex_t lock; // for what follows
    const char *main;
    const HubServer *store;
    Fault fault;
    char log[1 << 14];
};

typedef struct {
    HubServer *server;
    int socket;
    char method[8], revision[64], file[128];
    int64_t first_byte;
    const char *commit;
    const HubServer *store;
    Fault fault;
} Request;

static HubServer *servers[4];
static size_t server_count;

static const char *header(const char *text, const char *start) {
    const char *found = strcasestr(text, start), *value = found ? found + strlen(start) : "";
    return text_of("%.*s", (int)strcspn(value, "\r"), value);
}

static bool read_request(Request *r) {
    char text[4096] = "";
    for (size_t size = 0; !strstr(text, "\r\n\r\n");) {
        const ssize_t count = recv(r->socket, text + size, sizeof text - 1 - size, 0);
        if (count <= 0)
            return false;
        size += (size_t)count;
    }
    sscanf(text, "%7s /org/model/resolve/%63[^/]/%127[^? ]", r->method, r->revision, r->file);
    const char *range = header(text, "\nRange: bytes="),
               *token = header(text, "\nAuthorization: Bearer ");
    r->first_byte = strtoll(range, NULL, 10);
    const char *line = text_of("%s %s%s%s%s\n", r->method, r->file,
                               *range ? text_of(" from %lld", (long long)r->first_byte) : "",
                               *token ? " with " : "", token);
    HubServer *s = r->server;
    pthread_mutex_lock(&s->lock);
    snprintf(s->log + strlen(s->log), sizeof s->log - strlen(s->log), "%s", line);
    if (s->fault.on && strncmp(line, s->fault.on, strlen(s->fault.on)) == 0) {
        r->fault = s->fault;
        if (s->fault.times && !--s->fault.times)
            s->fault.on = NULL;
    }
    r->commit = strcmp(r->revision, "main") == 0 ? s->main : r->revision;
    r->store = s->store;
    pthread_mutex_unlock(&s->lock);
    return true;
}

static void send_head(const Request *r, int status, int64_t length, const char *headers) {
    const char *head =
        text_of("HTTP/1.1 %d X\r\nConnection: close\r\nContent-Length: %lld\r\n%s\r\n", status,
                (long long)length, headers ? headers : "");
    send(r->socket, head, strlen(head), MSG_NOSIGNAL);
}

static void send_body(const Request *r, const char *bytes, int64_t size) {
    enum { PIECES = 20 };
    size = r->fault.cut_after ? min_i64(size, r->fault.cut_after) : size;
    for (int i = 0; i < PIECES; i++) {
        const Range piece = split_range(size, PIECES, i);
        usleep((useconds_t)(1e6 * r->fault.seconds / PIECES));
        send(r->socket, bytes + piece.first, (size_t)piece.count, MSG_NOSIGNAL);
    }
    if (r->fault.stalls)
        recv(r->socket, &(char){0}, 1, 0);
}

static void send_file(const Request *r, char *bytes, int64_t size) {
    const bool large = strstr(r->file, ".safetensors");
    Sha hash = large ? sha256_begin() : sha1_begin_git_blob(size);
    sha_add(&hash, bytes, (size_t)size);
    const Digest etag = sha_digest(hash);
    if (large && r->store) {
        send_head(r, 302, 0,
                  text_of("X-Repo-Commit: %s\r\nX-Linked-Etag: \"%s\"\r\nX-Linked-Size: %lld\r\n"
                          "Location: %s/org/model/resolve/%s/%s?Signature=signed\r\n",
                          r->commit, etag.text, (long long)size, r->store->address, r->commit,
                          r->file));
        return;
    }
    const int64_t first = r->fault.ignores_range ? 0 : r->first_byte;
    const char *headers =
        r->fault.headers ? r->fault.headers
                         : text_of("X-Repo-Commit: %s\r\nETag: \"%s\"\r\n", r->commit, etag.text);
    if (first)
        headers = text_of("%sContent-Range: bytes %lld-%lld/%lld\r\n", headers, (long long)first,
                          (long long)size - 1, (long long)size);
    if (r->fault.corrupts) // a different byte each time, if the times are counted
        bytes[size - 1 - r->fault.times] ^= 1;
    send_head(r, first ? 206 : 200, size - first, headers);
    if (strcmp(r->method, "GET") == 0)
        send_body(r, bytes + first, size - first);
}

static void answer(const Request *r) {
    const char *path = text_of("served/%s/%s", r->commit, r->file);
    struct stat status;
    if (r->fault.status) {
        send_head(r, r->fault.status, 0, r->fault.headers);
    } else if (!*r->file) {
        send_head(r, 401, 0, "X-Error-Message: Invalid username or password.\r\n");
    } else if (!path_exists(text_of("served/%s", r->commit))) {
        send_head(r, 404, 0, "X-Error-Code: RevisionNotFound\r\n");
    } else if (stat(path, &status) != 0) {
        send_head(r, 404, 0,
                  text_of("X-Error-Code: EntryNotFound\r\nX-Repo-Commit: %s\r\n", r->commit));
    } else {
        send_file(r, status.st_size ? read_file(path, NULL) : (char[]){""}, status.st_size);
    }
}

static void *serve_connection(void *context) {
    Request *request = context;
    if (read_request(request) && !request->fault.hangs_up)
        answer(request);
    close(request->socket);
    request->server->connections--;
    return NULL;
}

static void *serve(void *context) {
    HubServer *server = context;
    for (int socket; (socket = accept4(server->listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;) {
        Request *request = keep(allocate(1, sizeof *request));
        *request = (Request){server, socket};
        server->connections++;
        pthread_t thread;
        REQUIRE(pthread_create(&thread, NULL, serve_connection, request) == 0);
        pthread_detach(thread);
    }
    return NULL;
}

static int bind_loopback(char text[32]) {
    const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *generic = (struct sockaddr *)&address;
    REQUIRE(fd >= 0 && bind(fd, generic, sizeof address) == 0 &&
            getsockname(fd, generic, &(socklen_t){sizeof address}) == 0);
    snprintf(text, 32, "http://127.0.0.1:%d", ntohs(address.sin_port));
    return fd;
}

int hub_make_unreachable(void) {
    char address[32];
    const int fd = bind_loopback(address);
    setenv("HF_ENDPOINT", address, 1);
    return fd;
}

static HubServer *start(void) {
    REQUIRE(server_count < COUNT_OF(servers));
    HubServer *server = servers[server_count++] = keep(allocate(1, sizeof *server));
    server->listener = bind_loopback(server->address);
    server->main = FIRST_COMMIT;
    pthread_mutex_init(&server->lock, NULL);
    REQUIRE(listen(server->listener, 64) == 0);
    REQUIRE(pthread_create(&server->thread, NULL, serve, server) == 0);
    return server;
}

HubServer *hub_server_start(void) {
    HubServer *server = start();
    setenv("HF_ENDPOINT", server->address, 1);
    setenv("HF_HUB_OFFLINE", "0", 1);
    setenv("no_proxy", "*", 1);
    return server;
}

HubServer *hub_server_add_store(HubServer *hub) {
    HubServer *store = start();
    pthread_mutex_lock(&hub->lock);
    hub->store = store;
    pthread_mutex_unlock(&hub->lock);
    return store;
}

static void stop(HubServer *server) {
    shutdown(server->listener, SHUT_RDWR);
    pthread_join(server->thread, NULL);
    close(server->listener);
    while (server->connections)
        usleep(1000);
}

int leave_hub_folder(void **state) {
    while (server_count)
        stop(servers[--server_count]);
    return leave_scratch_folder(state);
}

const char *hub_server_address(const HubServer *server) {
    return server->address;
}

void hub_server_move_main(HubServer *server, const char *commit) {
    pthread_mutex_lock(&server->lock);
    server->main = commit;
    pthread_mutex_unlock(&server->lock);
}

void hub_server_fail(HubServer *server, Fault fault) {
    pthread_mutex_lock(&server->lock);
    server->fault = fault;
    pthread_mutex_unlock(&server->lock);
}

const char *hub_server_log(HubServer *server) {
    pthread_mutex_lock(&server->lock);
    const char *log = text_of("%s", server->log);
    *server->log = '\0';
    pthread_mutex_unlock(&server->lock);
    return log;
}

void serve_file(const char *commit, const char *file, const void *bytes, int64_t size) {
    assert_ok(folder_create(text_of("served/%s", commit), &error));
    write_bytes(text_of("served/%s/%s", commit, file), bytes, (size_t)size);
}

void serve_model(const char *commit, const char *folder) {
    static const char *const FILES[] = {"config.json", "model.safetensors"};
    for (size_t i = 0; i < COUNT_OF(FILES); i++) {
        int64_t size;
        const char *bytes = read_file(text_of("%s/%s", folder, FILES[i]), &size);
        serve_file(commit, FILES[i], bytes, size);
    }
}
