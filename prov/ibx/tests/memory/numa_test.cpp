// For scripts/guest: CPU 0 is on node 0, and CPU 1 and the adapter are on node 1. Every claim about a
// page is the kernel's.
#include <dlfcn.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <mutex>
#include <set>

#include "harness/harness.h"
#include "link/shm/layout.h"

namespace {
std::mutex registered_mutex;
std::vector<ibx::test::View> registered;

void* note_and_register(const char* function, void* domain, void* start, size_t size, auto... rest) {
    const std::lock_guard lock(registered_mutex);
    registered.emplace_back(static_cast<uint8_t*>(start), size);
    void* real = dlsym(dlopen("libibverbs.so.1", RTLD_LAZY), function);
    return reinterpret_cast<void* (*)(void*, void*, size_t, decltype(rest)...)>(real)(domain, start, size,
                                                                                      rest...);
}
} // namespace

// The provider's calls of libibverbs come here first.
extern "C" [[gnu::visibility("default")]] void* ibv_reg_mr_iova2(void* domain, void* start, size_t size,
                                                                 uint64_t iova, unsigned access) {
    return note_and_register("ibv_reg_mr_iova2", domain, start, size, iova, access);
}

namespace ibx::test {
namespace {

constexpr size_t kPage = 4 * kKiB;
using Nodes = std::set<int>;

void run_on(int cpu) {
    cpu_set_t only{};
    CPU_SET(cpu, &only);
    check_system(sched_setaffinity(0, sizeof only, &only));
}

void add_nodes_of(View range, Nodes& nodes) {
    for (size_t offset = 0; offset < range.size(); offset += kPage) {
        const void* page = range.data() + offset;
        int node = -1;
        check_system(syscall(SYS_move_pages, 0, 1, &page, nullptr, &node, 0));
        nodes.insert(node);
    }
}

// From node 0, with enough traffic to make the pools grow.
Nodes nodes_of_pools() {
    run_on(0);
    Pair pair;
    pair.warm_up();
    const size_t first_steps = registered.size();
    const Bytes message(4 * kKiB);
    std::deque<Node> peers;
    for (int i = 0; i < 8; ++i) {
        Node& peer = peers.emplace_back(pair.b.domain, Options{});
        const fi_addr_t address = pair.a.insert(peer.name());
        for (int j = 0; j < 32; ++j) pair.a.send(address, message, 0);
    }
    for (int i = 0; i < 8 * 32; ++i) pair.a.next();
    EXPECT_GT(registered.size(), first_steps);

    const std::lock_guard lock(registered_mutex);
    Nodes nodes;
    size_t bytes = 0;
    for (const View range : registered) {
        add_nodes_of(range, nodes);
        bytes += (range.size() + kPage - 1) / kPage * kPage;
    }
    EXPECT_EQ(bytes, footprint().pinned_bytes) << "every pinned page was looked at";
    return nodes;
}

void expect_pools_on(int node, const char* setting) {
    const Setting chosen("FI_IBX_NUMA_NODE", setting), strict("FI_IBX_RECEIVE_BUFFERS", "strict");
    Child([node](Pipe&) { EXPECT_EQ(nodes_of_pools(), Nodes{node}); }).join();
}

TEST(Pools, LieOnTheAdaptersNode) { expect_pools_on(1, nullptr); }
TEST(Pools, LieOnTheNodeAskedFor) { expect_pools_on(0, "0"); }
TEST(Pools, LieOnTheCallersNodeWhenAsked) { expect_pools_on(0, "thread"); }

TEST(Pools, DoWithoutANodeThatACpusetForbids) {
    ASSERT_EQ(std::system("mkdir -p /run/groups && mount -t cgroup2 none /run/groups && cd /run/groups && "
                          "echo +cpuset >cgroup.subtree_control && mkdir -p narrow && "
                          "echo 0 >narrow/cpuset.mems && echo 0 >narrow/cpuset.cpus"),
              0);
    const Setting strict("FI_IBX_RECEIVE_BUFFERS", "strict");
    Child([](Pipe&) {
        std::ofstream("/run/groups/narrow/cgroup.procs") << getpid();
        EXPECT_EQ(nodes_of_pools(), Nodes{0});
    }).join();
}

TEST(Regions, AreCountedNearOrFarAndMoveOnlyWhenAllowed) {
    for (const bool move : {false, true}) {
        const Setting moving("FI_IBX_MOVE_PAGES", move ? "1" : nullptr);
        Child([move](Pipe&) {
            run_on(0);
            Node node;
            void* start = mmap(nullptr, kMiB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            const Buffer buffer(static_cast<uint8_t*>(start), kMiB);
            fill(buffer, 1);
            const Region region = node.expose(buffer);
            Nodes nodes;
            add_nodes_of(buffer, nodes);
            EXPECT_EQ(nodes, Nodes{move ? 1 : 0});
            EXPECT_EQ(node.statistic("near_bytes"), move ? kMiB : 0);
            EXPECT_EQ(node.statistic("far_bytes"), move ? 0 : kMiB);
        }).join();
    }
}

Nodes nodes_of_ring(shm::Side reader) {
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
        if (line.find("/memfd:ibx-rings") == std::string::npos) continue;
        const uintptr_t start = std::stoul(line, nullptr, 16);
        Nodes nodes;
        add_nodes_of({reinterpret_cast<uint8_t*>(start + shm::lane_offset(reader)), sizeof(shm::Ring)},
                     nodes);
        return nodes;
    }
    return {};
}

TEST(Rings, LieOnTheirReadersNode) {
    constexpr int kEnoughToWrap = 2 * shm::kSlots;
    const Setting link("FI_IBX_LINK", "shm");
    Child acceptor([](Pipe& parent) {
        run_on(1);
        Node node;
        parent.send(node.name());
        const fi_addr_t peer = node.insert(parent.receive<Address>());
        for (int i = 0; i < kEnoughToWrap; ++i) {
            node.finish(node.receive({}, 0));
            node.inject(peer, {}, 0);
        }
        parent.await();
    });
    Child connector([](Pipe& parent) {
        run_on(0);
        Node node;
        parent.send(node.name());
        const fi_addr_t peer = node.insert(parent.receive<Address>());
        for (int i = 0; i < kEnoughToWrap; ++i) {
            node.inject(peer, {}, 0);
            node.finish(node.receive({}, 0));
        }
        EXPECT_EQ(nodes_of_ring(shm::Side::connector), Nodes{0});
        EXPECT_EQ(nodes_of_ring(shm::Side::acceptor), Nodes{1});
    });
    acceptor.send(connector.receive<Address>());
    connector.send(acceptor.receive<Address>());
    connector.join();
}

// As a mask, or 0 if there is no such thread.
int cpus_of_service_thread() {
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
        std::string name;
        std::getline(std::ifstream(task.path() / "comm"), name);
        if (name != "ibx service") continue;
        cpu_set_t cpus;
        check_system(sched_getaffinity(std::stoi(task.path().filename()), sizeof cpus, &cpus));
        return CPU_ISSET(0, &cpus) | CPU_ISSET(1, &cpus) << 1;
    }
    return 0;
}

TEST(ServiceThread, RunsNearTheAdapterButInsideTheProcesssCpus) {
    Child([](Pipe&) {
        const Node node;
        wait_until("the thread moves", [] { return cpus_of_service_thread() == 0b10; });
    }).join();
    Child([](Pipe&) {
        run_on(0);
        Pair().warm_up();
        EXPECT_EQ(cpus_of_service_thread(), 0b01);
    }).join();
}

// Node 0 is nearer to a second adapter, which is on no node, than to the first.
TEST(Discovery, RanksOnEitherNodeChooseOneOfTwoNetworks) {
    if (access("/sys/firmware/qemu_fw_cfg/by_name/opt/host", F_OK) != 0)
        GTEST_SKIP() << "this needs the guest";
    ASSERT_EQ(std::system("ip link add spare type veth peer far && ip link set far up && "
                          "ip address add 10.1.0.1/24 dev spare && ip link set spare up && "
                          "rdma link add rxe1 type rxe netdev spare"),
              0);
    const std::pair<const char*, const char*> cases[] = {{"all", "10.1.0.1"}, {"^10.0.0.0/8", "192.0.2.1"}};
    for (const auto& [list, host] : cases) {
        const Setting devices("FI_IBX_DEVICES", list);
        const auto rank_on = [](int cpu) {
            return [cpu](Pipe& parent) {
                run_on(cpu);
                Node node;
                parent.send(node.name());
                const fi_addr_t peer = node.insert(parent.receive<Address>());
                const Operation received = node.receive({}, 1);
                node.finish(node.send(peer, {}, 1, FI_DELIVERY_COMPLETE));
                node.finish(received);
            };
        };
        Child first(rank_on(0)), second(rank_on(1));
        const Address names[] = {first.receive<Address>(), second.receive<Address>()};
        for (const Address& name : names) EXPECT_EQ(name.host(), host) << list;
        first.send(names[1]);
        second.send(names[0]);
        first.join();
        second.join();
    }
    EXPECT_EQ(std::system("ip route add 198.51.100.0/24 via 192.0.2.254"), 0);
    Child([](Pipe&) {
        EXPECT_STREQ(first_info(hints_for({}).get(), "198.51.100.1")->domain_attr->name, "rxe0")
            << "by its route";
    }).join();
    EXPECT_EQ(std::system("rdma link delete rxe1 && ip link delete spare"), 0);
}

TEST(Discovery, SoftRoceHasThePciAddressOfItsInterface) {
    const Info info = first_info(hints_for({}).get());
    const fi_pci_attr& pci = info->nic->bus_attr->attr.pci;
    char address[32];
    std::snprintf(address, sizeof address, "%04x:%02x:%02x.%x", pci.domain_id, pci.bus_id, pci.device_id,
                  pci.function_id);
    EXPECT_EQ(std::filesystem::canonical("/sys/class/net/eth0/device/..").filename().string(), address);
}

} // namespace
} // namespace ibx::test
