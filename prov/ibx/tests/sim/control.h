// Controls the simulated adapter, which replaces libibverbs, librdmacm and getifaddrs in test builds.
// Every function may be called from any thread.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#pragma GCC visibility push(default)
namespace ibx::sim {

enum class Personality { infiniband, iwarp };

struct Limits {
    uint32_t inline_bytes;
    int sges;
    int read_sges;
    int read_depth;
    bool shared_receive_queues;
    uint32_t message_bytes = 1U << 30;
    int queue_pairs = 1 << 17;
    int queue_entries = 1 << 14;
    int completion_entries = (1 << 22) - 1;
    int backlog = 1024; // of connection requests, for each listener
    // Unless it is 0, the max_qp that an adapter reports, and holds each of its contexts to.
    int queue_pairs_per_context = 0;
    bool datagrams = true; // UD queue pairs, which iWARP never has
};

Limits limits_of(Personality personality);

// IBX_SIM=infiniband|iwarp; InfiniBand when it is unset.
Personality personality_from_environment();

// Whether this variable is 1.
bool flag_from_environment(const char* name);

// What an adapter's port looks like. It reaches every port of its segment, whatever their subnets are.
struct PortShape {
    bool ethernet = flag_from_environment("IBX_SIM_ROCE"); // makes the InfiniBand personality RoCE
    unsigned gigabits = 100;                               // 10, 20, 40, 56, 100, 200 or 400
    // Empty for the adapter's name, ipv4_address() and ipv6_address(). The subnets are a /24 and a /64.
    std::string interface;
    std::string ipv4;
    std::string ipv6;
    bool forbidden = false; // the user may not open the adapter
    int segment = 0;
    // Unless it is empty, the address of a VLAN or a partition. Its interface's name ends in ".100".
    std::string child_ipv4;
    uint32_t mtu = 4096; // of datagrams: 256, 512, 1024, 2048 or 4096
    // The port has no interface and no IP address, so rdma_cm cannot use it.
    bool no_ip = flag_from_environment("IBX_SIM_NO_IP");
    // The interface is in the first partition, and its child in the last.
    std::vector<uint16_t> pkeys = {0xffff};
};

// Probabilities, for each datagram.
struct DatagramFaults {
    double loss = 0;
    double duplication = 0;
    double reordering = 0; // it lands after up to four later ones, or after 1 ms of pass_time()
};

// IBX_SIM_DATAGRAM_FAULTS gives the probability of all three; there are none when it is unset.
DatagramFaults datagram_faults_from_environment();

// What becomes of a queue pair with a shared receive queue when it enters the error state.
enum class LastWqe {
    at_once, // IBV_EVENT_QP_LAST_WQE_REACHED is raised
    late,    // it has taken a buffer. After 1 ms of pass_time() that is flushed, and the event follows
    never,   // there is no event
};

// Ways in which real drivers differ from the rest.
struct Quirks {
    // Claims to be MANA, and like it grants any inline size, ignores IBV_SEND_INLINE and uses the local key.
    bool no_inline = false;
    bool zero_message_size = false; // the port reports a max_msg_sz of 0
    bool refuses_relaxed_ordering = false;
    // Claims to be irdma, and with `retry_stretch` waits an hour for each acknowledgement.
    bool ignores_ack_timeout = false;
    // Claims to be soft iWARP, and raises SIGPIPE in every call in which that may write to a closed socket.
    bool raises_sigpipe = false;
    LastWqe last_wqe = LastWqe::at_once;
};

// IBX_SIM_QUIRKS=mana gives the first three; there are none when it is unset.
Quirks quirks_from_environment();

struct Config {
    Personality personality = personality_from_environment();
    Limits limits = limits_of(personality);
    // Adapter N is named simN, and has one port with the addresses ipv4_address(N) and ipv6_address(N).
    int adapters = flag_from_environment("IBX_SIM_TWO_ADAPTERS") ? 2 : 1;
    std::vector<PortShape> ports; // of the first adapters
    size_t memlock_bytes = std::numeric_limits<size_t>::max();
    // Registrations hold on to their physical pages. Once a range has been unmapped, moved or discarded,
    // the adapter reads the old bytes from it, and writing to it is a violation. Costs an fd for each MiB.
    bool pin_pages = false;
    // Nothing moves until step() is called. Otherwise all that can happen does, before each call returns.
    bool stepped = false;
    uint64_t seed = 1;
    // Now and then a queue pair or a connection manager id sits out up to this many of its steps.
    unsigned longest_delay = 0;
    // Keep broken rules for take_violations(), where the default is to print the first one and abort.
    bool collect_violations = false;
    // Unless it is 0, an InfiniBand sender retries by the clock of pass_time(), and each of its waits is this
    // many times as long as it was told. The connection manager then learns of a cut only by its timeouts.
    unsigned retry_stretch = 0;
    // Claims to be Soft-RoCE, and like it starts the wait for an acknowledgement afresh at each doorbell.
    bool soft_roce = false;
    // Otherwise ibv_query_qp gives a queue pair's first PSNs for ever, as some drivers do.
    bool reports_psn = true;
    // By the clock of pass_time(), an adapter moves at most PortShape::gigabits each way. Its queue pairs
    // take turns.
    bool limit_rates = false;
    Quirks quirks = quirks_from_environment();
    DatagramFaults datagram_faults = datagram_faults_from_environment();
    // Otherwise it is as if /dev/infiniband/rdma_cm were missing.
    bool rdma_cm = !flag_from_environment("IBX_SIM_NO_RDMA_CM");
};

// Starts afresh, with no counts, faults or hooks. No verbs or rdma_cm object may be alive, except event
// channels. Device contexts stay valid.
void reset(const Config& config = {});

std::string ipv4_address(int adapter); // 192.0.2.1 onwards
std::string ipv6_address(int adapter); // 2001:db8::1 onwards

// Each is "rule-name: explanation".
std::vector<std::string> take_violations();

struct Counters {
    uint64_t work_requests; // on send queues
    uint64_t signalled;
    uint64_t inlined;
    uint64_t doorbells; // calls of ibv_post_send
    uint64_t chains;    // doorbells with more than one work request
    uint64_t sends;
    uint64_t writes;
    uint64_t reads;
    uint64_t rdma_bytes;
    uint64_t receives_posted;
    uint64_t completions_polled;
    uint64_t arms;
    uint64_t registrations;
    uint64_t relaxed_registrations; // with IBV_ACCESS_RELAXED_ORDERING
    uint64_t connections;
    uint64_t rnr_waits;
    uint64_t slow_rnr_waits; // with the RNR timer at its default of 655 ms
    uint64_t datagrams;      // sent, whatever became of them
    uint64_t datagrams_without_receive;
    uint64_t service_lookups; // accepted requests in RDMA_PS_UDP
    uint64_t path_queries;    // calls of rdma_resolve_route on an InfiniBand link layer
};

Counters counters();
// The payload that has left the adapter and arrived, plus the payload that has arrived at it.
uint64_t bytes_through(int adapter);

struct LiveObjects {
    size_t protection_domains;
    size_t regions;
    size_t registered_bytes; // whole pages, as the memlock limit counts them
    size_t completion_channels;
    size_t completion_queues;
    size_t shared_receive_queues;
    size_t queue_pairs;
    size_t event_channels;
    size_t ids;
    size_t lists; // of devices and of interfaces
    size_t contexts;
    size_t address_handles;

    bool operator==(const LiveObjects&) const = default;
};

LiveObjects live_objects();

struct QueuePairInfo {
    uint32_t number;
    uint32_t peer; // 0 until it is connected
    int adapter;
    bool ready; // to send
    bool connector;
    uint16_t listener_port;
    size_t send_slots_used;
    size_t unsignalled_tail; // work requests after the last signalled one that are not inline
    size_t receives_posted;  // on its shared queue, if it has one
    uint8_t service_level;
    uint8_t type_of_service; // the connecting id's
    bool datagram;
};

// Oldest first.
std::vector<QueuePairInfo> queue_pairs();

// Delivery

// Switching stepping off lets everything happen that was waiting.
void set_stepped(bool stepped);
// Lets one thing happen, chosen by the seed. False when nothing can.
bool step();
// Steps until nothing can happen. False when nothing did.
bool settle();
// Moves the clock by which retries, timeouts, limited rates and late packets go. A sender retries once at
// most in each call.
void pass_time(std::chrono::nanoseconds span);
// How much time has to pass before that has an effect. The largest value if it never would.
std::chrono::nanoseconds time_to_next_timer();

// Hooks. An empty function removes one.

enum class Point { before_poll, after_poll, before_arm, after_arm, before_get_event, after_get_event };

// Runs around ibv_poll_cq, ibv_req_notify_cq and ibv_get_cq_event, on the caller's thread. It may call
// anything; calls that it makes do not run it again.
void on_point(std::function<void(Point)> hook);

struct Frame {
    uint32_t from; // queue pair numbers
    uint32_t to;
    std::vector<std::byte> bytes;
};

// Sees each SEND as it arrives, and may change its bytes. It must not call into the simulated adapter.
void on_frame(std::function<void(Frame&)> hook);

// Sees each datagram as it leaves, and may change it. False drops it. It must not call into the adapter
// either.
void on_datagram(std::function<bool(Frame&)> hook);

// As on_frame(), for the private data of each accept.
void on_accept(std::function<void(std::vector<std::byte>&)> hook);

// True while this thread runs the simulated adapter's own code, whose allocations a test should not fail.
bool is_inside();

// Faults

// Fails one call: the nth from now (1 is the next) of the given name, or of any. Calls that release something
// never fail. Each work request of a chain counts as a call, so a post can fail midway; on iWARP a "doorbell"
// follows, which fails with the chain queued. Polls and reads of events count when there is something to get.
void fail_call(uint64_t nth, std::string_view name = {});
constexpr std::string_view kStopQueuePair = "move to ERR"; // fails only when it is named
// The name of the call that has failed since fail_call(), or empty.
std::string failed_call();

// Delivers a SEND that the peer of this queue pair never posted.
void inject_frame(uint32_t to, std::vector<std::byte> bytes);
// Delivers a datagram that nobody posted, as if from the queue pair `from`. If there is none of that number,
// it comes from the receiver's own port.
void inject_datagram(uint32_t to, std::vector<std::byte> bytes, uint32_t from = 0);
void set_datagram_faults(const DatagramFaults& faults);
// The adapter refuses new RC queue pairs with ENOMEM, as when other processes hold them all.
void refuse_queue_pairs(int adapter, bool refuse);
// Nothing enters or leaves the adapter, and no event says so. InfiniBand senders run out of retries; iWARP
// connections stall until the cable is back.
void set_cable(int adapter, bool connected);
// The next `count` calls that may wait in a real kernel block until this is called with 0. They are
// rdma_destroy_id of an id that is more than bound, and on iWARP disconnecting or destroying a queue pair
// whose connect is unanswered. Only from the first call on does the verbs link use threads for them.
void hold_teardowns(size_t count);
size_t held_teardowns();
// As set_cable(), with the port's state and events.
void set_port(int adapter, bool up);
// The subnet manager gives the port another LID. Without the event, it is as if it were another host's.
void change_lid(int adapter, uint16_t lid, bool with_event = true);
// Requests to the adapter's listeners are rejected with that reason and no data, until it is 0. With 8, which
// means that nobody listens, it is as if another host had the address.
void refuse_requests(int adapter, int reason);
void fail_queue_pair(uint32_t number);
// A failed completion queue loses the entries that it holds, and all later ones.
void fail_completion_queue_of(uint32_t queue_pair); // its send CQ only
void fail_completion_queues(int adapter);
void remove_adapter(int adapter);
// Contexts and ids from before the removal stay dead, with all that was made from them. A listener at the
// wildcard address serves the adapter again.
void restore_adapter(int adapter);

} // namespace ibx::sim
#pragma GCC visibility pop
