#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "support/device_list.h"
#include "support/runtime.h"

// The settings of the provider, read from the environment.
namespace ibx {

enum class LinkChoice { automatic, verbs, shm, proxy };
enum class RendezvousMode { read, write, copy };
enum class ReceiveBuffers { automatic, shared, strict };

constexpr size_t kMostRails = 8;
constexpr size_t kMostCredits = 1024;
constexpr size_t kMostWorkers = 64;

struct NodeChoice {
    enum class Kind { adapter, thread, number } kind = Kind::adapter;
    unsigned number = 0;
};

// The FI_IBX_* variables. Their defaults and meanings stand in the table in settings.cpp. An empty
// optional is "auto": the link decides.
struct Settings {
    LinkChoice link;
    DeviceList devices;
    std::optional<size_t> rails;
    bool stats;
    bool layering;
    bool application_keys;
    std::optional<size_t> learned_key_bytes;

    std::optional<size_t> eager_limit;
    std::optional<size_t> direct_limit;
    RendezvousMode rendezvous;
    size_t unexpected_bytes;
    size_t unexpected_messages;

    Duration connect_timeout;
    Duration peer_timeout;
    Duration close_timeout;
    std::optional<Duration> progress_interval;
    std::optional<size_t> workers;

    std::optional<size_t> max_connections;
    Duration datagram_tick;
    std::optional<size_t> credits;
    ReceiveBuffers receive_buffers;
    std::optional<size_t> type_of_service;
    std::optional<size_t> service_level;
    bool rdma_cm;
    std::optional<size_t> pkey;
    std::optional<size_t> gid_index;
    std::optional<bool> relaxed_ordering;
    bool mlx5_direct;

    NodeChoice numa_node;
    bool move_pages;
    std::string proxy_socket;
    std::string job_key; // empty if there is none

    // Throws a Failure that names the variable with a bad value. Warns once of misspelt names.
    static Settings from_environment();
    static Settings defaults();
};

struct SettingSpec {
    const char* name; // without "FI_IBX_"
    const char* default_value;
    const char* help;
    void (*parse)(std::string_view text, Settings& settings);
    bool secret = false;

    std::string variable() const;
    std::string value_in_force() const; // for showing, so never the value of a secret
};

std::span<const SettingSpec> setting_specs();

} // namespace ibx
