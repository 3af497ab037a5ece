// The harness reports trouble by throwing, which ends a test, a thread's task or a child process alike.
#pragma once

#include <rdma/fabric.h>

#include <memory>
#include <string>

namespace ibx::test {

// As a defaulted parameter, the caller's place in the source.
struct Where {
    Where(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
    const char* file;
    int line;
};

[[noreturn]] void fail(const std::string& why, Where where = {});
void require(bool holds, const char* what, Where where = {});

// Passes on the result of a libfabric call unless it is an error.
long check(long result, Where where = {});
// The same for a system call, which leaves its error in errno.
long check_system(long result, Where where = {});

struct Closer {
    template <class Fid>
    void operator()(Fid* object) const {
        fi_close(&object->fid);
    }
    void operator()(fi_info* info) const { fi_freeinfo(info); }
};

template <class Fid>
using Owned = std::unique_ptr<Fid, Closer>;
using Info = Owned<fi_info>;

// Lets a call fill an owning handle: check(fi_cq_open(domain, &attr, out(cq), nullptr)).
template <class Fid>
class Out {
public:
    explicit Out(Owned<Fid>& owner) : owner_(owner) {}
    ~Out() { owner_.reset(object_); }
    operator Fid**() { return &object_; }

private:
    Owned<Fid>& owner_;
    Fid* object_ = nullptr;
};

template <class Fid>
Out<Fid> out(Owned<Fid>& owner) {
    return Out<Fid>(owner);
}

// Returns what fi_close() returned, and keeps the object if that is an error.
template <class Fid>
int try_close(Owned<Fid>& owner) {
    const int result = fi_close(&owner->fid);
    if (result == 0) static_cast<void>(owner.release()); // NOLINT(bugprone-unused-return-value)
    return result;
}

class Fd {
public:
    explicit Fd(int number = -1) : number_(number) {}
    Fd(Fd&& other) noexcept { std::swap(number_, other.number_); }
    Fd& operator=(Fd&& other) noexcept {
        std::swap(number_, other.number_);
        return *this;
    }
    ~Fd();
    [[nodiscard]] int get() const { return number_; }

private:
    int number_ = -1;
};

} // namespace ibx::test
