// The bytes behind an allocation. Those of device memory lie in one sparse file for each process, so that
// another process can map them. No part of the file is used twice.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace ibx::cuda::model {

// What memory holds until it is first written.
constexpr int kPoison = 0xDB;

// Where another process finds device memory.
struct FilePlace {
    int32_t pid;
    int32_t fd;
    uint64_t inode; // tells processes apart, even when a pid is used again
    uint64_t offset;
    uint64_t size;

    bool is_own() const;
};

class Storage {
public:
    // Each gives null if it cannot.
    static std::shared_ptr<Storage> on_host(size_t size);
    static std::shared_ptr<Storage> on_device(size_t size);
    static std::shared_ptr<Storage> import(const FilePlace& place);

    Storage(const Storage&) = delete;
    Storage& operator=(const Storage&) = delete;
    ~Storage();

    std::byte* bytes() const { return bytes_; }
    const FilePlace& place() const { return place_; }
    // Other processes can import it only in between these two.
    void offer();
    void withdraw();

private:
    struct Header;

    Storage(Header* header, std::byte* bytes, const FilePlace& place)
        : header_(header), bytes_(bytes), place_(place) {}

    Header* header_; // the page before device memory
    std::byte* bytes_;
    FilePlace place_;
};

} // namespace ibx::cuda::model
