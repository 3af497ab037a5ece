#pragma once

#include <gtest/gtest.h>

#include "harness/environment.h"
#include "link/device.h"

namespace ibx::test {

// The daemon is on the simulated adapter, unless IBX_TEST_GUEST_DAEMON names one for the guest's Soft-RoCE.
bool daemon_is_on_soft_roce();

enum class PidNamespace { shared, own };

// An ibx_proxyd. While it lives, this process and its children are its clients.
class DaemonProcess {
public:
    explicit DaemonProcess(const std::vector<std::string>& arguments = {},
                           PidNamespace pids = PidNamespace::shared);
    ~DaemonProcess();

    // Returns its exit status.
    int end(int signal);

    void stop() const;
    void resume() const;

    // Fails the simulated adapter's completion queues.
    void break_adapter() const;

    const std::string& socket() const { return socket_; }
    size_t fds() const;
    size_t threads() const;
    size_t shared_mappings() const;
    size_t pinned_kib() const;
    size_t sleeps() const;
    double cpu_seconds() const;

private:
    const std::string socket_;
    const Setting link_{"FI_IBX_LINK", "proxy"};
    const Setting path_{"FI_IBX_PROXY_SOCKET", socket_.c_str()};
    pid_t pid_;
};

// Serves and polls a link until it has such an event.
void await_event(
    Link& link, LinkEvent::Kind kind, const std::function<void()>& meanwhile = [] {});

// Runs the daemon to its end, and returns its exit status.
int run_daemon(const std::vector<std::string>& arguments);

} // namespace ibx::test
