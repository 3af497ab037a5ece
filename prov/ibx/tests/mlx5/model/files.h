// The model's device files. libibverbs, libmlx5 and librdmacm open them, and write their commands there.
// They go on doing so while the process exits, so no static object of the model has a destructor.
#pragma once

#include <cerrno>
#include <cstring>
#include <memory>
#include <span>

namespace ibx::mlx5_model {

// Guards all of the model, and is taken before the simulated adapter's lock. It puts off cancellation.
class Lock {
public:
    Lock();
    Lock(const Lock&) = delete;
    ~Lock();

private:
    int cancel_state_ = 0;
};

// Each call gives an error number, or 0. With EAGAIN, a blocking caller waits until the descriptor is
// readable.
class File {
public:
    virtual ~File() = default;
    virtual int write(std::span<const std::byte> /*command*/) { return EINVAL; }
    virtual int read(void* /*event*/) { return EINVAL; }
};

// Takes over `fd`, and gives it back. A failed one passes through.
int install(int fd, std::shared_ptr<File> file);
// The same with a copy of `fd`, which stays its owner's.
int install_copy(int fd, std::shared_ptr<File> file);
std::shared_ptr<File> file_at(int fd);
bool is_readable(int fd);

// Each gives a descriptor, or -1 with errno set.
int open_uverbs(int adapter);
int open_rdma_cm();

// The part at the front of `bytes`. Fields that an older caller leaves out are 0.
template <typename Part>
Part take(std::span<const std::byte>& bytes) {
    Part part{};
    const size_t size = std::min(sizeof part, bytes.size());
    std::memcpy(&part, bytes.data(), size);
    bytes = bytes.subspan(size);
    return part;
}

template <typename T>
T* pointer_to(uint64_t address) {
    return reinterpret_cast<T*>(address);
}

} // namespace ibx::mlx5_model
