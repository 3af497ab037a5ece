#include "cable/host.h"

#include <cstdio>
#include <filesystem>
#include <fstream>

namespace ibx::test {
namespace {

std::string output_of(const std::string& command) {
    require(host_number() > 0, "this is a guest");
    FILE* pipe = popen(command.c_str(), "r");
    require(pipe != nullptr, "a shell starts");
    std::string text(4096, '\0');
    text.resize(std::fread(text.data(), 1, text.size(), pipe));
    if (pclose(pipe) != 0) fail("this failed: " + command);
    return text;
}

uint64_t number_in(const std::string& path) {
    uint64_t number = 0;
    if (!(std::ifstream(path) >> number))
        fail("cannot read " + path + "; start this with fabtests_ext/cable/run");
    return number;
}

std::string interface_of(int cable) { return "eth" + std::to_string(cable); }

std::string adapter_of(int cable) { return "rxe" + std::to_string(cable); }

void set_carrier(int cable, bool on) {
    const std::string requests = "/run/job/carrier" + std::to_string(host_number());
    std::ofstream(requests, std::ios::app) << interface_of(cable) << (on ? " on\n" : " off\n");
    wait_until("the emulator has switched the carrier", [&] {
        progress_for(10ms);
        return number_in("/sys/class/net/" + interface_of(cable) + "/carrier") == uint64_t{on};
    });
}

} // namespace

int host_number() {
    static const auto number = int(number_in("/sys/firmware/qemu_fw_cfg/by_name/opt/host/raw"));
    return number;
}

Bytes swap_bytes(View own, Where where) {
    static int meetings = 0;
    const std::string prefix = variable("IBX_TEST_MEETING") + "/" + std::to_string(++meetings) + "-";
    std::ofstream(prefix + std::to_string(host_number()))
        .write(reinterpret_cast<const char*>(own.data()), std::ssize(own));

    const std::string theirs = prefix + std::to_string(3 - host_number());
    const auto written = [&] {
        progress_for(2ms);
        std::error_code absent;
        return std::filesystem::file_size(theirs, absent) == own.size();
    };
    wait_until("the other host gets here", written, where);
    Bytes other(own.size());
    std::ifstream(theirs).read(reinterpret_cast<char*>(other.data()), std::ssize(other));
    return other;
}

Impairment::Impairment(const std::string& netem_options, int cable) : interface_(interface_of(cable)) {
    dropped_before_ = dropped_packets();
    change(netem_options);
}

Impairment::~Impairment() { EXPECT_NO_THROW(change("loss 0%")); }

// While a qdisc is added or deleted the kernel refuses packets, and Soft-RoCE then fails their queue pair.
// So `run` adds netem before there is any traffic.
void Impairment::change(const std::string& netem_options) const {
    output_of("tc qdisc change dev " + interface_ + " root netem " + netem_options);
}

uint64_t Impairment::dropped_packets() const {
    const std::string word = "dropped ";
    const std::string report = output_of("tc -s qdisc show dev " + interface_);
    return std::stoul(report.substr(report.find(word) + word.size())) - dropped_before_;
}

Cut::Cut(int cable) : Impairment("loss 100%", cable) {
    output_of("ip neighbour flush dev " + interface_of(cable));
}

Unplugged::Unplugged(int cable) : cable_(cable) { set_carrier(cable, false); }

Unplugged::~Unplugged() { EXPECT_NO_THROW(set_carrier(cable_, true)); }

void start_removing_adapter(int cable) { output_of("rdma link delete " + adapter_of(cable) + " >&2 &"); }

bool has_adapter(int cable) { return std::filesystem::exists("/sys/class/infiniband/" + adapter_of(cable)); }

void add_adapter(int cable) {
    output_of("rdma link add " + adapter_of(cable) + " type rxe netdev " + interface_of(cable));
}

uint64_t bytes_on(int cable) {
    const std::string folder = "/sys/class/net/" + interface_of(cable) + "/statistics/";
    return number_in(folder + "tx_bytes") + number_in(folder + "rx_bytes");
}

uint64_t adapter_count(const std::string& name) {
    return number_in("/sys/class/infiniband/rxe0/ports/1/hw_counters/" + name);
}

} // namespace ibx::test
