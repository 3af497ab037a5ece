#include "memory/mappings.h"

#include <fcntl.h>
#include <sys/ioctl.h>

#include <cerrno>
#include <cinttypes>
#include <fstream>

namespace ibx {
namespace {

constexpr char kMapsPath[] = "/proc/self/maps";

// The argument of PROCMAP_QUERY, which is in Linux from 6.11 on and missing from older headers.
struct AreaQuery {
    uint64_t size = sizeof(AreaQuery);
    uint64_t options, address;
    uint64_t start, end, flags, page_size, offset, inode;
    uint32_t device_major, device_minor, name_size, build_id_size;
    uint64_t name, build_id;
};
constexpr unsigned long kQueryArea = _IOWR('f', 17, AreaQuery);

// Shared anonymous memory is a file too. A System V segment may have inode 0, but it has a device.
bool has_no_file(uint64_t inode, unsigned major, unsigned minor) { return (inode | major | minor) == 0; }

} // namespace

std::optional<MappedArea> scan_for_area(std::istream& maps, uintptr_t address) {
    for (std::string line; std::getline(maps, line);) {
        PageRange pages{};
        unsigned major = 0, minor = 0;
        uint64_t inode = 0;
        const int fields = std::sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR " %*s %*s %x:%x %" SCNu64,
                                       &pages.start, &pages.end, &major, &minor, &inode);
        if (fields != 5 || address < pages.start) break;
        if (address < pages.end) return MappedArea{pages, has_no_file(inode, major, minor)};
    }
    return std::nullopt;
}

OwnMappings::OwnMappings() : maps_(open(kMapsPath, O_RDONLY | O_CLOEXEC)) {}

std::optional<MappedArea> OwnMappings::area_at(uintptr_t address) const {
    AreaQuery query{.address = address};
    if (ioctl(maps_.get(), kQueryArea, &query) == 0) {
        return MappedArea{{query.start, query.end},
                          has_no_file(query.inode, query.device_major, query.device_minor)};
    }
    if (errno == ENOENT) return std::nullopt;
    std::ifstream maps(kMapsPath);
    return scan_for_area(maps, address);
}

std::optional<PageRange> OwnMappings::anonymous_around(PageRange pages) const {
    PageRange whole{pages.start, pages.start};
    while (whole.end < pages.end) {
        const auto area = area_at(whole.end);
        if (!area || !area->private_anonymous) return std::nullopt;
        whole = {std::min(whole.start, area->pages.start), area->pages.end};
    }
    return whole;
}

} // namespace ibx
