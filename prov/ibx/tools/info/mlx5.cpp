#include "info/mlx5.h"

#include <cstdlib>

#include "support/failure.h"

namespace ibx::info {
namespace {

// Enough to go twice round the longest ring, which is the CQ, in sizes on both sides of the inline limit.
constexpr size_t kMessages = 17'000;
constexpr size_t kSizes = 251;
constexpr int kSleeps = 8; // twice round the number that an arming carries

// The adapters before Connect-IB have another driver.
bool is_mlx4(const Port& port) {
    constexpr uint32_t kConnectIb = 0x1011;
    constexpr uint32_t kOldestFamily = 0x6000;
    return port.device_id < kConnectIb || (port.device_id & 0xf000) == kOldestFamily;
}

void try_everything(Loopback& loopback) {
    for (size_t count = 0; count < kMessages; ++count) loopback.transfer(count % kSizes);
    for (const size_t size : {8 << 10, 16 << 10, 1 << 20}) loopback.transfer(size);
    int slept_through = 0;
    for (int count = 0; count < kSleeps; ++count) slept_through += !loopback.wakes_sleeper();
    // A busy machine may make a few late.
    if (slept_through > kSleeps / 2) fail(FI_EIO, "a message does not wake a process that sleeps");
}

} // namespace

std::optional<Finding> check_direct_path(const Route& route, const Settings& settings) {
    if (route.link != "verbs" || route.port->vendor_id != kMellanoxVendor || is_mlx4(*route.port))
        return std::nullopt;
    const std::string subject =
        concat("the direct mlx5 path of ", route.port->device, ":", route.port->number);
    setenv("FI_IBX_MLX5_DIRECT", "1", 1);
    setenv("FI_IBX_PROGRESS_INTERVAL", "600s", 1);
    if (!settings.mlx5_direct) unsetenv("FI_IBX_RECEIVE_BUFFERS");
    try {
        Loopback loopback(route);
        if (loopback.statistic("verbs_mlx5_doorbells") == 0) {
            return Finding{settings.mlx5_direct ? Verdict::warning : Verdict::note, "mlx5",
                           subject + " cannot be used",
                           "mend what the line from libfabric names, or leave FI_IBX_MLX5_DIRECT unset"};
        }
        try_everything(loopback);
    } catch (const Failure& failure) {
        return Finding{settings.mlx5_direct ? Verdict::fault : Verdict::note, "mlx5",
                       concat(subject, " failed: ", failure.what()), "leave FI_IBX_MLX5_DIRECT unset"};
    }
    return Finding{Verdict::ok, "mlx5",
                   concat(subject, " carried ", kMessages, " messages",
                          settings.mlx5_direct ? "" : "; FI_IBX_MLX5_DIRECT=1 turns it on")};
}

} // namespace ibx::info
