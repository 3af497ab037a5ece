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
constexpr std::string_view kAnonymousHugeName = "/anon_hugepage (deleted)";

// The argument of PROCMAP_QUERY, which is in Linux from 6.11 on and missing from older headers.
struct AreaQuery {
    static constexpr uint64_t kShared = 8; // in `flags`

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
    MappedArea area{.backing = Backing::file};
    char sharing = 0;
    unsigned major = 0, minor = 0;
    uint64_t inode = 0;
    int name_at = 0;
    if (std::sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR " %*3c%c %*s %x:%x %" SCNu64 " %n",
                    &area.pages.start, &area.pages.end, &sharing, &major, &minor, &inode, &name_at) != 6)
        return std::nullopt;
    if (has_no_file(inode, major, minor)) area.backing = Backing::anonymous;
    if (sharing == 'p' && major == 0 && std::string_view(line).substr(name_at) == kAnonymousHugeName)
        area.backing = Backing::anonymous_huge;
    return area;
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
        Backing backing = Backing::file;
        if (has_no_file(area.inode, area.device_major, area.device_minor)) {
            backing = Backing::anonymous;
        } else if (area.page_size > page_size() && !(area.flags & AreaQuery::kShared) &&
                   is_anonymous_huge(address)) {
            backing = Backing::anonymous_huge;
        }
        areas.push_back({{area.start, area.end}, backing});
    }
    return areas;
}

// A longer name fails the query.
bool OwnMappings::is_anonymous_huge(uintptr_t address) const {
    char name[kAnonymousHugeName.size() + 1]{};
    AreaQuery area{.address = address, .name_size = sizeof name, .name = reinterpret_cast<uintptr_t>(name)};
    return ioctl(maps_.get(), kQueryArea, &area) == 0 && name == kAnonymousHugeName;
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
