/* How a C program's threads and processes end. A C++ program has its runtime loaded from the start, which
 * hides some of these faults. Each argument names a case, which runs in a process of its own. */
#include <pthread.h>
#include <rdma/fi_ext_ibx.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "example.h"

enum { SKIPPED = 77, NOBODY = 65534, LARGE = 1 << 20 };

struct node {
    struct fi_info* info;
    struct fid_fabric* fabric;
    struct fid_domain* domain;
    struct fid_av* av;
    struct fid_cq* cq;
    struct fid_ep* ep;
    char name[32];
};

static void expect(int holds, const char* what) { check(holds ? 0 : -FI_EOTHER, what); }

static enum fi_threading threading = FI_THREAD_SAFE;

static void open_node(struct node* node) {
    struct fi_av_attr table = {.type = FI_AV_TABLE};
    size_t size = sizeof node->name;
    node->info = find_ibx(FI_EP_RDM, FI_MSG | FI_RMA, NULL, NULL, 0);
    node->info->domain_attr->threading = threading;
    check(fi_fabric(node->info->fabric_attr, &node->fabric, NULL), "fi_fabric");
    check(fi_domain(node->fabric, node->info, &node->domain, NULL), "fi_domain");
    check(fi_av_open(node->domain, &table, &node->av, NULL), "fi_av_open");
    node->ep = open_endpoint(node->domain, node->info, &node->av->fid, &node->cq);
    check(fi_getname(&node->ep->fid, node->name, &size), "fi_getname");
}

static void close_node(struct node* node) {
    struct fid* objects[] = {&node->ep->fid, &node->cq->fid, &node->av->fid, &node->domain->fid,
                             &node->fabric->fid};
    for (size_t i = 0; i < sizeof objects / sizeof objects[0]; ++i) check(fi_close(objects[i]), "fi_close");
    fi_freeinfo(node->info);
}

/* The peer gets address 0. */
static void insert(struct node* node, const char* name) {
    expect(fi_av_insert(node->av, name, 1, NULL, 0, NULL) == 1, "fi_av_insert");
}

static void expect_traffic_on_the_link(struct node* node) {
    struct fi_ibx_ops* ops;
    char statistic[32];
    uint64_t frames = 0;
    snprintf(statistic, sizeof statistic, "%s_frames", getenv("FI_IBX_LINK"));
    check(fi_open_ops(&node->ep->fid, FI_IBX_OPS, 0, (void**)&ops, NULL), "fi_open_ops");
    check(ops->statistic(node->ep, statistic, &frames), "reading a statistic");
    expect(frames > 0, "the chosen link carries the traffic");
}

/* It polls and never sleeps, so it has no point at which the thread may be cancelled. */
static void await_both(struct node* a, int of_a, struct node* b, int of_b) {
    struct fi_cq_msg_entry entry;
    while (of_a > 0 || of_b > 0) {
        const ssize_t from_a = fi_cq_read(a->cq, &entry, 1), from_b = fi_cq_read(b->cq, &entry, 1);
        expect(from_a != -FI_EAVAIL && from_b != -FI_EAVAIL, "no operation fails");
        of_a -= from_a == 1;
        of_b -= from_b == 1;
        sched_yield();
    }
}

static void exchange(struct node* from, struct node* to, size_t size) {
    static char message[LARGE], buffer[LARGE];
    memset(message, (int)size + 1, size);
    check(fi_recv(to->ep, buffer, size, NULL, FI_ADDR_UNSPEC, NULL), "fi_recv");
    check(fi_send(from->ep, message, size, NULL, 0, NULL), "fi_send");
    await_both(from, 1, to, 1);
    expect(memcmp(message, buffer, size) == 0, "the message arrives");
}

static void stop_for_a_while(pid_t process) {
    check(kill(process, SIGSTOP), "kill");
    if (fork() != 0) return;
    sleep(1);
    _exit(kill(process, SIGCONT));
}

static void exit_after(int unfinished_sends) {
    int names[2];
    struct node node;
    char name[sizeof node.name], text[8] = "", spoilt;
    check(pipe(names), "pipe");
    const pid_t sender = fork();
    open_node(&node);
    if (sender == 0) {
        check(read(names[0], name, sizeof name), "read");
        stop_for_a_while(getppid()); /* so that no connection is made before the exit */
        insert(&node, name);
        for (int count = 0; count < unfinished_sends; ++count) {
            /* As if the buffer had gone with main(). */
            void* buffer = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            check(fi_send(node.ep, buffer, 1, NULL, 0, NULL), "fi_send");
        }
        check(fi_inject(node.ep, "last", 5, 0), "fi_inject");
        exit(0);
    }
    int status = -1;
    size_t length = 0;
    for (int count = 0; count < unfinished_sends; ++count)
        check(fi_recv(node.ep, &spoilt, 1, NULL, FI_ADDR_UNSPEC, NULL), "fi_recv");
    check(fi_recv(node.ep, text, sizeof text, NULL, FI_ADDR_UNSPEC, NULL), "fi_recv");
    check(write(names[1], node.name, sizeof node.name), "write");
    expect(waitpid(sender, &status, 0) == sender && status == 0, "the sender exits");
    for (int ended = 0; ended <= unfinished_sends; ++ended) {
        struct fi_cq_msg_entry entry;
        struct fi_cq_err_entry error = {0};
        if (fi_cq_sread(node.cq, &entry, 1, NULL, TIMEOUT_MS) == 1) {
            length += entry.len;
        } else {
            expect(fi_cq_readerr(node.cq, &error, 0) == 1, "a send that was given up fails its receive");
        }
    }
    expect(length == 5 && strcmp(text, "last") == 0, "the message arrives");
    expect_traffic_on_the_link(&node);
    close_node(&node);
}

static void first_inject_then_exit(void) { exit_after(0); }

static void send_and_inject_then_exit(void) { exit_after(1); }

static void exit_at_once(int signal) { exit(signal == SIGSEGV ? 0 : 1); } /* NOLINT: the mistake under test */

/* The thread faults on its payload while it holds the domain's lock. */
static void exit_from_a_handler(void) {
    int output[2], status = -1;
    char said[512] = "";
    check(pipe(output), "pipe");
    const pid_t child = fork();
    if (child == 0) {
        struct node node;
        open_node(&node);
        insert(&node, node.name);
        check(dup2(output[1], STDERR_FILENO), "dup2");
        signal(SIGSEGV, exit_at_once);
        fi_inject(node.ep, mmap(NULL, 8, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 8, 0);
        _exit(1);
    }
    close(output[1]);
    expect(waitpid(child, &status, 0) == child && status == 0, "the process exits");
    check(read(output[0], said, sizeof said - 1), "read");
    expect(strstr(said, "exiting from inside a libfabric call") != NULL, "a line says what was given up");
}

static void* sleep_on_cq(void* cq) {
    struct fi_cq_msg_entry entry;
    return (void*)fi_cq_sread(cq, &entry, 1, NULL, -1);
}

static void* sleep_on_counter(void* counter) { return (void*)(long)fi_cntr_wait(counter, 1, -1); }

static void* sleep_on_eq(void* eq) {
    struct fi_eq_entry entry;
    uint32_t type;
    return (void*)fi_eq_sread(eq, &type, &entry, sizeof entry, -1, 0);
}

static void expect_cancelled(pthread_t thread) {
    void* result = NULL;
    expect(pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED, "the thread is cancelled");
}

static void cancel_asleep(void) {
    struct node a, b;
    struct fid_cntr* counter;
    struct fid_eq* eq;
    struct fi_cntr_attr counting = {.wait_obj = FI_WAIT_UNSPEC};
    struct fi_eq_attr events = {.wait_obj = FI_WAIT_UNSPEC};
    open_node(&a);
    open_node(&b);
    insert(&a, b.name);
    check(fi_cntr_open(b.domain, &counting, &counter, NULL), "fi_cntr_open");
    check(fi_eq_open(b.fabric, &events, &eq, NULL), "fi_eq_open");
    void* (*const sleepers[])(void*) = {sleep_on_cq, sleep_on_counter, sleep_on_eq};
    void* const objects[] = {b.cq, counter, eq};
    for (int round = 0; round < 6; ++round) {
        pthread_t thread;
        expect(pthread_create(&thread, NULL, sleepers[round % 3], objects[round % 3]) == 0, "pthread_create");
        if (round < 3) usleep(50000);
        pthread_cancel(thread);
        expect_cancelled(thread);
    }

    check(fi_recv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL), "fi_recv");
    check(fi_inject(a.ep, NULL, 0, 0), "fi_inject");
    await_completion(b.cq);
    check(fi_cntr_add(counter, 1), "fi_cntr_add");
    check(fi_cntr_wait(counter, 1, TIMEOUT_MS), "fi_cntr_wait");
    expect_traffic_on_the_link(&b);
    check(fi_close(&counter->fid), "fi_close");
    check(fi_close(&eq->fid), "fi_close");
    close_node(&a);
    close_node(&b);
}

static atomic_int lived_to_the_end;

static void* live_with_a_cancel_pending(void* unused) {
    static char region[LARGE], local[LARGE];
    struct node a, b;
    struct fid_mr* mr;
    struct fid* waitable;
    pthread_cancel(pthread_self());
    open_node(&a);
    open_node(&b);
    insert(&a, b.name);
    insert(&b, a.name);
    for (size_t size = 1; size <= LARGE; size *= 16) {
        /* A peer that may be asleep is woken by a system call. */
        waitable = &b.cq->fid;
        fi_trywait(b.fabric, &waitable, 1);
        exchange(&a, &b, size);
        exchange(&b, &a, size);
    }
    for (int count = 0; count < 300; ++count) exchange(&a, &b, 8);
    check(fi_mr_reg(b.domain, region, LARGE, FI_REMOTE_READ, 0, 0, 0, &mr, NULL), "fi_mr_reg");
    check(fi_read(a.ep, local, LARGE, NULL, 0, (uintptr_t)region, fi_mr_key(mr), NULL), "fi_read");
    await_both(&a, 1, &b, 0);
    expect(fi_send(a.ep, local, 1, NULL, 99, NULL) == -FI_EINVAL, "a wrong address is refused");
    check(fi_close(&mr->fid), "fi_close");
    expect_traffic_on_the_link(&a);
    close_node(&b);
    for (int polls = 0; polls < 2000; ++polls) fi_cq_read(a.cq, NULL, 0);
    close_node(&a);
    lived_to_the_end = 1;
    pthread_testcancel();
    return unused;
}

static void cancel_pending(void) {
    pthread_t thread;
    fi_freeinfo(find_ibx(FI_EP_RDM, FI_MSG, NULL, NULL, 0)); /* libfabric's own start reads files */
    expect(pthread_create(&thread, NULL, live_with_a_cancel_pending, NULL) == 0, "pthread_create");
    expect_cancelled(thread);
    expect(lived_to_the_end, "no call that does not sleep ends the thread");
}

/* At this level the calls take their short paths, with no mutex. */
static void cancel_serialised(void) {
    threading = FI_THREAD_DOMAIN;
    cancel_pending();
}

static pthread_barrier_t memory_is_gone;

static void* post_until_refused(void* ep) {
    ssize_t result;
    pthread_barrier_wait(&memory_is_gone);
    while (malloc(1)) continue; /* NOLINT(clang-analyzer-unix.Malloc) */
    while ((result = fi_recv(ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL)) == 0) continue;
    return (void*)result;
}

static void no_memory(void) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    puts("SKIPPED: a sanitizer's allocator ends the process at a limit on its address space");
    exit(SKIPPED);
#endif
    struct node node;
    pthread_t thread;
    void* result = NULL;
    const struct rlimit nothing_more = {0, RLIM_INFINITY};
    open_node(&node);
    if (geteuid() == 0) check(setuid(NOBODY), "setuid");
    pthread_barrier_init(&memory_is_gone, NULL, 2);
    expect(pthread_create(&thread, NULL, post_until_refused, node.ep) == 0, "pthread_create");
    check(setrlimit(RLIMIT_AS, &nothing_more), "setrlimit");
    pthread_barrier_wait(&memory_is_gone);
    pthread_join(thread, &result);
    expect((ssize_t)result == -FI_ENOMEM, "the call gives -FI_ENOMEM");
    close_node(&node);
}

int main(int argc, char** argv) {
    const struct {
        const char* name;
        void (*run)(void);
    } cases[] = {{"exit", first_inject_then_exit},
                 {"exit-unfinished", send_and_inject_then_exit},
                 {"exit-in-handler", exit_from_a_handler},
                 {"cancel-asleep", cancel_asleep},
                 {"cancel-pending", cancel_pending},
                 {"cancel-serialised", cancel_serialised},
                 {"no-memory", no_memory}};
    const size_t count = sizeof cases / sizeof cases[0];
    expect(argc > 1 && getenv("FI_IBX_LINK"), "there are cases to run and a link to run them on");
    for (char** name = argv + 1; *name; ++name) {
        size_t index = 0;
        while (index < count && strcmp(cases[index].name, *name) != 0) ++index;
        expect(index < count, "the case is known");
        const pid_t child = fork();
        if (child == 0) {
            alarm(150);
            cases[index].run();
            exit(0);
        }
        int status = -1;
        waitpid(child, &status, 0);
        const int result = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
        printf("%s: status %d\n", *name, result);
        fflush(stdout);
        if (result != 0) return result;
    }
    return 0;
}
