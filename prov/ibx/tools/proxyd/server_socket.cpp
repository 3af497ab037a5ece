#include "server_socket.h"

#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "support/failure.h"

namespace ibx::proxyd {
namespace {

// Only a socket that nobody answers is replaced, as a killed daemon leaves it.
shm::Socket bind_path(const std::string& path) {
    if (shm::Socket socket = shm::Socket::bind(path)) return socket;
    if (!std::filesystem::is_socket(std::filesystem::symlink_status(path))) {
        fail(FI_EADDRINUSE, "it exists and is not a socket; remove it or choose another path");
    }
    if (!shm::Socket::dial(path)) unlink(path.c_str());
    if (shm::Socket socket = shm::Socket::bind(path)) return socket;
    fail(FI_EADDRINUSE, "another daemon is listening there; stop it or choose another path");
}

} // namespace

ServerSocket::ServerSocket(const Options& options) try : path_(options.socket) {
    const std::filesystem::path folder = std::filesystem::path(path_).parent_path();
    std::error_code bind_will_say;
    if (!folder.empty()) std::filesystem::create_directories(folder, bind_will_say);
    socket_ = bind_path(path_);
    // Each caller's user id decides whether it is served, so the file's mode need only let other users
    // connect.
    checked(chmod(path_.c_str(), options.users.size() > 1 ? 0666 : 0600), "setting its mode");
    socket_.listen();
} catch (const Failure& failure) {
    fail(failure.code(), "cannot listen at ", quote(options.socket), ": ", failure.what());
}

ServerSocket::~ServerSocket() { unlink(path_.c_str()); }

} // namespace ibx::proxyd
