#include "link/verbs/contexts.h"

#include <fcntl.h>
#include <rdma/rdma_cma.h>
#include <sys/stat.h>

#include "link/verbs/fork_guard.h"
#include "support/failure.h"
#include "support/threads/fork.h"

namespace ibx::verbs {
namespace {

bool is_same_device_file(int left, int right) {
    struct stat first {};
    struct stat second {};
    return fstat(left, &first) == 0 && fstat(right, &second) == 0 && first.st_rdev == second.st_rdev;
}

} // namespace

AdapterList::AdapterList() {
    ForkGuard::require_clean_fork();
    const ForkGuard guard;
    errno = 0;
    list_.reset(ibv_get_device_list(&count_));
    if (!list_) count_ = 0;
    if (!list_ && (errno == ENOMEM || errno == EMFILE)) fail_from_errno("listing RDMA adapters");
}

void AdapterList::free_list(ibv_device** list) noexcept {
    const ForkGuard guard;
    ibv_free_device_list(list);
}

ibv_device* AdapterList::named(const std::string& name) const {
    for (ibv_device* device : all()) {
        if (name == ibv_get_device_name(device)) return device;
    }
    fail(FI_ENODEV, "there is no RDMA adapter named ", quote(name), "; ibx_info lists the adapters");
}

Context open_context(ibv_device* device) {
    const std::string action = concat("opening the adapter ", ibv_get_device_name(device));
    Context context(checked(ibv_open_device(device), action.c_str()));
    close_in_children(context->cmd_fd, true);
    adopt_descriptor(context->async_fd);
    return context;
}

void close_context(ibv_context* context) noexcept {
    close_in_children(context->cmd_fd, false);
    close_in_children(context->async_fd, false);
    ibv_close_device(context);
}

void release_removed_adapters() noexcept {
    const ForkGuard guard;
    const Handle<ibv_context*, rdma_free_devices> list(rdma_get_devices(nullptr));
}

// librdmacm allocates a PD on its own context when an id is bound, though ibx never uses that PD. The number
// of the closed descriptor may by now belong to another file, or to `own`.
void repair_cm_context(const ibv_context& own) noexcept {
    const ForkGuard guard;
    const Handle<ibv_context*, rdma_free_devices> list(rdma_get_devices(nullptr));
    for (ibv_context** next = list.get(); next && *next; ++next) {
        ibv_context& theirs = **next;
        if (theirs.device != own.device) continue;
        if (theirs.cmd_fd != own.cmd_fd && is_same_device_file(theirs.cmd_fd, own.cmd_fd)) return;
        theirs.cmd_fd = fcntl(own.cmd_fd, F_DUPFD_CLOEXEC, 0);
    }
}

void adopt_descriptor(int fd) noexcept {
    fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK);
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    close_in_children(fd, true);
}

} // namespace ibx::verbs
