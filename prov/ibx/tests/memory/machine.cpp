#include "machine.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>

namespace ibx::test {
namespace {

// In hwloc's notation: 32-bit words, the highest first.
std::string bits(int first, unsigned long long pattern) {
    char text[32];
    pattern <<= first % 32;
    std::snprintf(text, sizeof text, "0x%llx,0x%llx", pattern >> 32, pattern & 0xffffffff);
    std::string words = text;
    for (int i = 0; i < first / 32; ++i) words += ",0x0";
    return words;
}

std::string sets(const std::string& cpus, const std::string& nodes) {
    return "cpuset=\"" + cpus + "\" complete_cpuset=\"" + cpus + "\" nodeset=\"" + nodes +
           "\" complete_nodeset=\"" + nodes + '"';
}

void describe_node(int file, int node, int cpu) {
    const std::string place = sets(bits(cpu, 1), bits(node, 1));
    dprintf(file, R"(<object type="Package" os_index="%1$d" %2$s>
<object type="NUMANode" os_index="%1$d" %2$s local_memory="1073741824"/>
<object type="PU" os_index="%3$d" %2$s/>
<object type="PCIDev" pci_busid="0000:%4$d0:00.1" pci_type="0207 [15b3:101b] [0000:0000] 00">
<object type="OSDev" name="sim%1$d" osdev_type="3"/>
<object type="OSDev" name="eth%1$d" osdev_type="2"/>
</object>
</object>
)",
            node, place.c_str(), cpu, node + 1);
}

Fd describe(int cpu, int home) {
    Fd file(check_system(memfd_create("machine", 0)));
    dprintf(file.get(), "<topology version=\"2.0\">\n<object type=\"Machine\" os_index=\"0\" %s>\n",
            sets(bits(cpu, 0xf), bits(0, 0xf)).c_str());
    for (int step = 0; step < 4; ++step) describe_node(file.get(), (home + step) % 4, cpu + step);
    dprintf(file.get(), R"(</object>
<distances2 type="NUMANode" nbobjs="4" kind="5" name="NUMALatency" indexing="os">
<indexes length="8">0 1 2 3 </indexes>
<u64values length="48">10 16 32 16 16 10 16 32 32 16 10 16 16 32 16 10 </u64values>
</distances2>
</topology>
)");
    return file;
}

} // namespace

int stay_on_this_cpu() {
    const int cpu = sched_getcpu();
    cpu_set_t only{};
    CPU_SET(cpu, &only);
    check_system(sched_setaffinity(0, sizeof only, &only));
    return cpu;
}

FourNodeMachine::FourNodeMachine(int cpu, int home)
    : file_(describe(cpu, home)),
      xml_("HWLOC_XMLFILE", ("/proc/self/fd/" + std::to_string(file_.get())).c_str()) {}

} // namespace ibx::test
