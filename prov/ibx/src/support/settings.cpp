#include "support/settings.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdlib>

#include "support/failure.h"
#include "support/log.h"
#include "support/parse.h"

namespace ibx {
namespace {

constexpr std::string_view kPrefix = "FI_IBX_";
using Text = std::string_view;

// What `parse` makes of the text, or nothing for "auto".
auto or_auto(Text text, auto parse) -> std::optional<decltype(parse())> try {
    if (equal_ignoring_case(text, "auto")) return std::nullopt;
    return parse();
} catch (const Failure& failure) {
    fail(FI_EINVAL, failure.what(), ", or auto");
}

std::optional<size_t> size_or_auto(Text text, size_t least, size_t most) {
    return or_auto(text, [&] { return parse_size(text, least, most); });
}

NodeChoice parse_node(Text text) {
    using enum NodeChoice::Kind;
    if (equal_ignoring_case(text, "adapter") || equal_ignoring_case(text, "auto")) return {adapter};
    if (equal_ignoring_case(text, "thread") || equal_ignoring_case(text, "local")) return {thread};
    if (text.find_first_not_of("0123456789") != Text::npos) {
        fail(FI_EINVAL, "expected adapter, thread or the number of a NUMA node");
    }
    return {number, static_cast<unsigned>(parse_size(text, 0, 1023))};
}

// Tools print a P_Key in hexadecimal, and some leave out the 0x, as in ib0.8001. So four digits are always
// read that way.
size_t parse_pkey(Text text) {
    const bool has_prefix = equal_ignoring_case(text.substr(0, 2), "0x");
    const int base = has_prefix || text.size() == 4 ? 16 : 10;
    uint16_t pkey = 0;
    const auto [rest, error] = std::from_chars(text.begin() + (has_prefix ? 2 : 0), text.end(), pkey, base);
    if (error != std::errc{} || rest != text.end() || (pkey & 0x7fff) == 0)
        fail(FI_EINVAL, "expected a P_Key such as 0x8001 or 0xffff");
    return pkey;
}

constexpr SettingSpec kSpecs[] = {
    {"LINK", "auto",
     "What carries the traffic: verbs, shm, proxy, or auto for shared memory within a host and verbs "
     "between hosts.",
     [](Text text, Settings& to) {
         to.link = LinkChoice(parse_word(text, {"auto", "verbs", "shm", "proxy"}));
     }},
    {"DEVICES", "all",
     "The adapter ports that may be used, as a list of devices, ports, interfaces, subnets or addresses, "
     "such as mlx5_0:1,ib1. All that follows a ^ is excluded, as in ^10.0.0.0/8. Of those that are left, a "
     "job takes its addresses from the best network, and the others are further rails.",
     [](Text text, Settings& to) { to.devices = parse_device_list(text); }},
    {"RAILS", "auto",
     "How many adapter ports a domain uses, from 1 to 8. Large transfers are striped over those that are as "
     "fast as its own, and the others stand by. With auto, two are striped and all others stand by.",
     [](Text text, Settings& to) { to.rails = size_or_auto(text, 1, kMostRails); }},
    {"STATS", "0", "Print a line of counts on stderr when an endpoint closes.",
     [](Text text, Settings& to) { to.stats = parse_switch(text); }},
    {"LAYERING", "0", "Let utility providers such as ofi_rxm stack on ibx.",
     [](Text text, Settings& to) { to.layering = parse_switch(text); }},
    {"APPLICATION_KEYS", "1",
     "Grant requests for memory keys that the application chooses. With 0, MPICH falls back to provider "
     "keys, which make its RMA one-sided from the first operation on, and on iWARP too.",
     [](Text text, Settings& to) { to.application_keys = parse_switch(text); }},
    {"LEARNED_KEY_BYTES", "auto",
     "How many bytes of regions a domain pins on their first use, so that peers can learn the adapter's key "
     "and go one-sided. Its software serves the rest, and with 0 all. With auto, a process's domains "
     "together pin at most a quarter of the memlock limit, and make resident at most half of one CPU's "
     "share of the machine's memory, or of the cgroup's limit.",
     [](Text text, Settings& to) { to.learned_key_bytes = size_or_auto(text, 0, SIZE_MAX); }},
    {"EAGER_LIMIT", "auto",
     "The largest message sent without waiting for its receive. Larger ones go by rendezvous. Messages "
     "up to the inject size are always eager.",
     [](Text text, Settings& to) { to.eager_limit = size_or_auto(text, 0, size_t{1} << 30); }},
    {"DIRECT_LIMIT", "auto",
     "The smallest rendezvous payload that moves straight between the two buffers. Smaller ones are "
     "copied through frames. With auto, so is up to 64k of memory whose registration cannot be cached.",
     [](Text text, Settings& to) { to.direct_limit = size_or_auto(text, 0, SIZE_MAX); }},
    {"RENDEZVOUS", "read",
     "How this process takes in a large message: read it from the sender, have the sender write it, or "
     "copy it through frames.",
     [](Text text, Settings& to) {
         to.rendezvous = RendezvousMode(parse_word(text, {"read", "write", "copy"}));
     }},
    {"UNEXPECTED_BYTES", "256MiB",
     "An endpoint's budget for the payload of messages that no receive has matched. Near it, senders "
     "keep their payloads.",
     [](Text text, Settings& to) { to.unexpected_bytes = parse_size(text, 1); }},
    {"UNEXPECTED_MESSAGES", "1M",
     "An endpoint's cap on messages that no receive has matched. At the cap, senders get FI_EAGAIN.",
     [](Text text, Settings& to) { to.unexpected_messages = parse_size(text, 1); }},
    {"CONNECT_TIMEOUT", "30s", "How long sends wait for a peer that shows no sign of life.",
     [](Text text, Settings& to) { to.connect_timeout = parse_duration(text); }},
    {"PEER_TIMEOUT", "30s",
     "How long a peer may be out of reach on every rail. A shorter outage costs only time.",
     [](Text text, Settings& to) { to.peer_timeout = parse_duration(text); }},
    {"CLOSE_TIMEOUT", "10s", "How long closing an endpoint waits to deliver the sends that it accepted.",
     [](Text text, Settings& to) { to.close_timeout = parse_duration(text); }},
    {"PROGRESS_INTERVAL", "auto",
     "How long the application may leave a domain alone before the service thread progresses it. auto is "
     "1ms with FI_PROGRESS_AUTO and 10ms otherwise.",
     [](Text text, Settings& to) {
         to.progress_interval = or_auto(text, [&] { return parse_duration(text); });
     }},
    {"WORKERS", "auto",
     "How many groups of a domain's endpoints can progress in parallel, from 1 to 64. auto is the host's "
     "CPUs up to 16, but at most one for each 256 of the limit on open files, and on verbs one for each "
     "128 MiB of the memlock limit. FI_THREAD_DOMAIN always has one.",
     [](Text text, Settings& to) { to.workers = size_or_auto(text, 1, kMostWorkers); }},
    {"MAX_CONNECTIONS", "auto",
     "How many peers of a worker have queue pairs of their own. The busiest get them, and the others share "
     "one for datagrams. With 0, all do. auto is 256, or less if the adapter has few queue pairs for "
     "the domain's workers to share.",
     [](Text text, Settings& to) { to.max_connections = size_or_auto(text, 0, size_t{1} << 24); }},
    {"DATAGRAM_TICK", "4ms",
     "The period of the datagram link's timers, from 1ms to 10s. An acknowledgement may be held back for "
     "one, and a last datagram that is lost is sent again after about three.",
     [](Text text, Settings& to) { to.datagram_tick = parse_duration(text, std::chrono::seconds(10)); }},
    {"CREDITS", "auto", "The most frames that one peer may have on their way to this process.",
     [](Text text, Settings& to) { to.credits = size_or_auto(text, 2, kMostCredits); }},
    {"RECEIVE_BUFFERS", "auto",
     "Receive buffers on verbs: shared among all peers, strict for a private queue that backs every "
     "credit, or auto for shared wherever the adapter allows it.",
     [](Text text, Settings& to) {
         to.receive_buffers = ReceiveBuffers(parse_word(text, {"auto", "shared", "strict"}));
     }},
    {"TOS", "auto",
     "The type-of-service byte of RoCE connections, from 0 to 255. With auto, it is four times the DSCP in "
     "the application's tclass, or else the port's default.",
     [](Text text, Settings& to) { to.type_of_service = size_or_auto(text, 0, 255); }},
    {"SERVICE_LEVEL", "auto",
     "The service level of InfiniBand connections, from 0 to 15. Each side sets it for the packets that it "
     "sends. With auto, the subnet manager chooses, and without rdma_cm it is 0.",
     [](Text text, Settings& to) { to.service_level = size_or_auto(text, 0, 15); }},
    {"RDMA_CM", "1",
     "Connect through rdma_cm wherever it is there and the port has an IP address. With 0, all connections "
     "are "
     "made by datagrams. Set that for a job in which only some hosts have rdma_cm or IPoIB.",
     [](Text text, Settings& to) { to.rdma_cm = parse_switch(text); }},
    {"PKEY", "auto",
     "The InfiniBand partition of connections that are made without rdma_cm, by its P_Key, such as 0x8001. "
     "With auto, it is the first of which the port is a full member.",
     [](Text text, Settings& to) { to.pkey = or_auto(text, [&] { return parse_pkey(text); }); }},
    {"GID_INDEX", "auto",
     "The entry of the port's GID table for connections that are made without rdma_cm, from 0 to 255. With "
     "auto, it is 0 on InfiniBand, and on RoCE the entry of the endpoint's IP address, RoCE v2 first.",
     [](Text text, Settings& to) { to.gid_index = size_or_auto(text, 0, 255); }},
    {"RELAXED_ORDERING", "auto",
     "Let the adapter reorder its writes to ibx's buffers and to those of large messages. Regions for RMA "
     "keep their order. With auto, this is on with AMD processors, which are reported to gain by it.",
     [](Text text, Settings& to) {
         to.relaxed_ordering = or_auto(text, [&] { return parse_switch(text); });
     }},
    {"MLX5_DIRECT", "0",
     "On mlx5 adapters, write work requests and read completions without the driver, in fewer "
     "instructions. It has not run on hardware, so try it with ibx_info --check first.",
     [](Text text, Settings& to) { to.mlx5_direct = parse_switch(text); }},
    {"NUMA_NODE", "adapter",
     "Where registered buffer pools lie: a node number, adapter, or thread for the node of the thread "
     "that opens the domain.",
     [](Text text, Settings& to) { to.numa_node = parse_node(text); }},
    {"MOVE_PAGES", "0", "Let fi_mr_reg move the application's pages to the node of the pools.",
     [](Text text, Settings& to) { to.move_pages = parse_switch(text); }},
    {"PROXY_SOCKET", "/run/ibx/proxy.sock", "The socket of ibx_proxyd, for FI_IBX_LINK=proxy.",
     [](Text text, Settings& to) { to.proxy_socket = text; }},
    {"JOB_KEY", "none",
     "The authorization key of endpoints to which the program gives none. Only peers with the same key "
     "can connect. Use 16 or more random characters.",
     [](Text text, Settings& to) { to.job_key = equal_ignoring_case(text, "none") ? "" : text; }, true},
};

std::string given_or_default(const SettingSpec& spec) {
    const char* given = std::getenv(spec.variable().c_str());
    return std::string(given && !trimmed(given).empty() ? trimmed(given) : spec.default_value);
}

void warn_of_unknown_variables() {
    static std::atomic<size_t> last_reported;
    std::string unknown;
    for (char** entry = environ; *entry; ++entry) {
        const Text variable = Text(*entry).substr(0, Text(*entry).find('='));
        if (!equal_ignoring_case(variable.substr(0, kPrefix.size()), kPrefix)) continue;
        const auto named = [&](const SettingSpec& spec) { return spec.variable() == variable; };
        if (std::none_of(std::begin(kSpecs), std::end(kSpecs), named))
            unknown += concat(" ", quote(variable));
    }
    const size_t digest = std::hash<std::string>{}(unknown);
    if (last_reported.exchange(digest) != digest && !unknown.empty()) {
        log::error("ignoring unknown setting", unknown, "; ibx_info and fi_ibx(7) list the right names");
    }
}

} // namespace

std::span<const SettingSpec> setting_specs() { return kSpecs; }

std::string SettingSpec::variable() const { return concat(kPrefix, name); }

std::string SettingSpec::value_in_force() const {
    std::string value = given_or_default(*this);
    return secret && !equal_ignoring_case(value, default_value) ? "(hidden)" : value;
}

Settings Settings::defaults() {
    Settings settings{};
    for (const SettingSpec& spec : kSpecs) spec.parse(spec.default_value, settings);
    return settings;
}

Settings Settings::from_environment() {
    warn_of_unknown_variables();
    Settings settings{};
    for (const SettingSpec& spec : kSpecs) {
        const std::string value = given_or_default(spec);
        try {
            spec.parse(value, settings);
        } catch (const Failure& failure) {
            fail(FI_EINVAL, spec.variable(), "=", quote(spec.value_in_force()), ": ", failure.what());
        }
    }
    return settings;
}

} // namespace ibx
