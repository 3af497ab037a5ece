#include "memory/mappings.h"

#include <fcntl.h>
#include <sys/ioctl.h>

#include <cerrno>
#include <cinttypes>
#include <cstdlib>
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

std::optional<MappedArea> parse_area(const std::string& line) {
    PageRange pages{};
    unsigned major = 0, minor = 0;
    uint64_t inode = 0;
    const int fields = std::sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR " %*s %*s %x:%x %" SCNu64,
                                   &pages.start, &pages.end, &major, &minor, &inode);
    if (fields != 5) return std::nullopt;
    return MappedArea{pages, has_no_file(inode, major, minor)};
}

} // namespace

OwnMappings::OwnMappings()
    : maps_(open(kMapsPath, O_RDONLY | O_CLOEXEC)),
      files_(open("/proc/self/map_files", O_PATH | O_DIRECTORY | O_CLOEXEC)) {}

std::optional<MappedAreas> OwnMappings::query(PageRange pages) const {
    MappedAreas areas;
    for (uintptr_t address = pages.start; address < pages.end; address = areas.back().pages.end) {
        AreaQuery area{.address = address};
        if (ioctl(maps_.get(), kQueryArea, &area) != 0)
            return errno == ENOENT ? std::optional(MappedAreas{}) : std::nullopt;
        areas.push_back(
            {{area.start, area.end}, has_no_file(area.inode, area.device_major, area.device_minor)});
    }
    return areas;
}

MappedAreas OwnMappings::scan(PageRange pages) {
    std::ifstream maps(kMapsPath);
    MappedAreas areas;
    uintptr_t address = pages.start;
    for (std::string line; std::getline(maps, line);) {
        // Most lines end before the address, and are not worth parsing.
        if (std::strtoull(line.c_str() + (line.find('-') + 1), nullptr, 16) <= address) continue;
        const auto area = parse_area(line);
        if (!area || address < area->pages.start) break;
        areas.push_back(*area);
        address = area->pages.end;
        if (address >= pages.end) return areas;
    }
    return {};
}

// Any process may read its own links there. A stat would not do: it still succeeds once anonymous memory has
// taken the same bounds.
bool OwnMappings::has_file_at(PageRange area) const {
    char name[4 * sizeof(uintptr_t) + 2];
    std::snprintf(name, sizeof name, "%" PRIxPTR "-%" PRIxPTR, area.start, area.end);
    char target;
    return readlinkat(files_.get(), name, &target, 1) == 1;
}

} // namespace ibx
