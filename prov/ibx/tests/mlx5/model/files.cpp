// Stands in front of the C library, and takes the calls that are meant for the RDMA part of a kernel.
#undef _FORTIFY_SOURCE
#include "mlx5/model/files.h"

#include <dlfcn.h>
#include <linux/netlink.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <atomic>
#include <cstdarg>
#include <stdexcept>
#include <utility>

#include "mlx5/model/engine.h"
#include "sim/world.h"

namespace ibx::mlx5_model {
namespace {

constexpr std::string_view kFolder = "/dev/infiniband/";
constexpr std::string_view kUverbs = "uverbs";
constexpr char kAnyDevice[] = "/dev/null"; // whose number the sysfs folder gives for every device file
constexpr int kMostDescriptors = 1 << 20;

using Files = std::map<int, std::shared_ptr<File>>;

pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
Files* files = nullptr;
std::atomic<bool> installed[kMostDescriptors]; // so that other descriptors need no lock

bool is_installed(int fd) { return fd >= 0 && fd < kMostDescriptors && installed[fd]; }
bool is_device(const char* path) { return std::string_view(path).starts_with(kFolder); }

template <auto& function>
auto& next(const char* name) {
    static const auto found = reinterpret_cast<decltype(&function)>(dlsym(RTLD_NEXT, name));
    return *found;
}

// As with a real kernel, a child cannot use what its parent opened.
void forget_parent() {
    pthread_mutex_init(&mutex, nullptr);
    for (const auto& [fd, file] : *std::exchange(files, new Files)) installed[fd] = false;
    Engine::forget();
}

[[gnu::constructor]] void start_model() {
    setenv("SYSFS_PATH", IBX_MODEL_SYSFS, 1);
    files = new Files;
    pthread_atfork([] { pthread_mutex_lock(&mutex); }, [] { pthread_mutex_unlock(&mutex); }, forget_parent);
}

// One thread may destroy an object while another's command names it, which a kernel refuses.
int answer(File& file, auto call) try { return call(file); } catch (const std::out_of_range&) {
    return ENOENT;
}

// What the driver rang for before a command takes effect before it, and its results are there after it.
ssize_t run(int fd, size_t size, auto call) {
    for (;;) {
        int error = EBADF;
        {
            const Lock lock;
            engine().run();
            if (const std::shared_ptr<File> file = file_at(fd)) error = answer(*file, call);
            engine().run();
        }
        if (error == 0) return ssize_t(size);
        if (error != EAGAIN || (fcntl(fd, F_GETFL) & O_NONBLOCK)) return sim::fail_with(error);
        pollfd readable{fd, POLLIN, 0};
        if (poll(&readable, 1, -1) < 0) return -1;
    }
}

int open_device(std::string_view name) {
    const Lock lock;
    engine();
    if (name.starts_with(kUverbs)) return open_uverbs(std::stoi(std::string(name.substr(kUverbs.size()))));
    return name == "rdma_cm" ? open_rdma_cm() : sim::fail_with(ENOENT);
}

} // namespace

Lock::Lock() {
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state_);
    pthread_mutex_lock(&mutex);
}

Lock::~Lock() {
    pthread_mutex_unlock(&mutex);
    pthread_setcancelstate(cancel_state_, nullptr);
}

int install(int fd, std::shared_ptr<File> file) {
    if (fd < 0) return fd;
    (*files)[fd] = std::move(file);
    installed[fd] = true;
    return fd;
}

int install_copy(int fd, std::shared_ptr<File> file) {
    return fd < 0 ? sim::fail_with(EMFILE) : install(fcntl(fd, F_DUPFD_CLOEXEC, 0), std::move(file));
}

std::shared_ptr<File> file_at(int fd) { return is_installed(fd) ? files->at(fd) : nullptr; }

bool is_readable(int fd) {
    pollfd readable{fd, POLLIN, 0};
    return poll(&readable, 1, 0) > 0;
}

} // namespace ibx::mlx5_model

namespace model = ibx::mlx5_model;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
int open(const char* path, int flags, ...) {
    if (model::is_device(path)) return model::open_device(path + model::kFolder.size());
    va_list rest;
    va_start(rest, flags);
    const mode_t mode = __OPEN_NEEDS_MODE(flags) ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return model::next<open>("open")(path, flags, mode);
}

int close(int fd) {
    if (model::is_installed(fd)) {
        const model::Lock lock;
        model::installed[fd] = false;
        model::files->erase(fd);
    }
    return model::next<close>("close")(fd);
}

ssize_t write(int fd, const void* bytes, size_t size) {
    if (!model::is_installed(fd)) return model::next<write>("write")(fd, bytes, size);
    const std::span command(static_cast<const std::byte*>(bytes), size);
    return model::run(fd, size, [&](model::File& file) { return file.write(command); });
}

ssize_t read(int fd, void* bytes, size_t size) {
    if (!model::is_installed(fd)) return model::next<read>("read")(fd, bytes, size);
    return model::run(fd, size, [&](model::File& file) { return file.read(bytes); });
}

int stat(const char* path, struct stat* status) noexcept {
    return fstatat(AT_FDCWD, model::is_device(path) ? model::kAnyDevice : path, status, 0);
}

int fstat(int fd, struct stat* status) noexcept {
    return model::is_installed(fd) ? stat(model::kAnyDevice, status)
                                   : model::next<fstat>("fstat")(fd, status);
}

// Libraries that were built for a glibc before 2.33 call these instead.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" int __xstat(int /*version*/, const char* path, struct stat* status) { return stat(path, status); }
extern "C" int __fxstat(int /*version*/, int fd, struct stat* status) { return fstat(fd, status); }
// NOLINTEND(bugprone-reserved-identifier)

int access(const char* path, int mode) noexcept {
    return model::next<access>("access")(model::is_device(path) ? model::kAnyDevice : path, mode);
}

// Whoever sleeps to give the adapter time finds its work done, however busy the machine is.
int nanosleep(const timespec* span, timespec* left) {
    if (const model::Lock lock; model::files && !model::files->empty()) model::engine().run();
    return model::next<nanosleep>("nanosleep")(span, left);
}

// With no netlink, libibverbs looks for adapters under SYSFS_PATH, and so finds none of the machine's own.
int socket(int family, int type, int protocol) noexcept {
    if (family == AF_NETLINK && protocol == NETLINK_RDMA) return ibx::sim::fail_with(EPROTONOSUPPORT);
    return model::next<socket>("socket")(family, type, protocol);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
