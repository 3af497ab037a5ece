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

Impairment::Impairment(const std::string& netem_options) {
    output_of("tc qdisc add dev eth0 root netem " + netem_options);
}

Impairment::~Impairment() { EXPECT_NO_THROW(output_of("tc qdisc del dev eth0 root")); }

uint64_t Impairment::dropped_packets() const {
    const std::string word = "dropped ";
    const std::string report = output_of("tc -s qdisc show dev eth0");
    return std::stoul(report.substr(report.find(word) + word.size()));
}

uint64_t adapter_count(const std::string& name) {
    return number_in("/sys/class/infiniband/rxe0/ports/1/hw_counters/" + name);
}

} // namespace ibx::test
