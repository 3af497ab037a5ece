#pragma once

#include <gtest/gtest.h>

#include "harness/environment.h"

namespace ibx::test {

// An ibx_proxyd on the simulated adapter. While it lives, this process and its children are its clients.
class DaemonProcess {
public:
    explicit DaemonProcess(const std::vector<std::string>& arguments = {});
    ~DaemonProcess();

    // Returns its exit status.
    int end(int signal);

    const std::string& socket() const { return socket_; }
    size_t fds() const;
    size_t shared_mappings() const;
    double cpu_seconds() const;

private:
    const std::string socket_;
    const Setting link_{"FI_IBX_LINK", "proxy"};
    const Setting path_{"FI_IBX_PROXY_SOCKET", socket_.c_str()};
    pid_t pid_;
};

// Runs the daemon to its end, and returns its exit status.
int run_daemon(const std::vector<std::string>& arguments);

} // namespace ibx::test
