#include "options.h"

#include <getopt.h>
#include <pwd.h>
#include <unistd.h>

#include <cstdio>

#include "support/failure.h"
#include "support/parse.h"

namespace ibx::proxyd {
namespace {

constexpr const char* kHelp = R"(Usage: ibx_proxyd [OPTION]...
Carries the RDMA traffic of processes that run with FI_IBX_LINK=proxy.

  --socket PATH          listen here (default: %s, from FI_IBX_PROXY_SOCKET)
  --allow-user USER      serve this user too, by name or number; may be repeated
  --max-clients N        processes served at once (default: %zu)
  --max-user-clients N   those of one user (default: all, or three quarters with several --allow-user)
  --max-connections N    connections and listeners of each process (default: %zu)
  --max-memory SIZE      memory that each process can make the daemon hold (default: %zuGiB)
  --spin MICROSECONDS    how long to poll in vain before sleeping (default: %zu)
  --help                 show this and exit
  --version              show the version and exit
)";

constexpr option kOptions[] = {
    {"socket", required_argument, nullptr, 's'},
    {"allow-user", required_argument, nullptr, 'u'},
    {"max-clients", required_argument, nullptr, 'p'},
    {"max-user-clients", required_argument, nullptr, 'U'},
    {"max-connections", required_argument, nullptr, 'c'},
    {"max-memory", required_argument, nullptr, 'm'},
    {"spin", required_argument, nullptr, 'n'},
    {"help", no_argument, nullptr, 'h'},
    {"version", no_argument, nullptr, 'V'},
    {},
};

void print_help(const std::string& default_socket) {
    const Options usual;
    std::printf(kHelp, default_socket.c_str(), usual.most_clients, usual.most_connections,
                usual.most_memory >> 30, size_t(usual.spin.count()));
}

uid_t parse_user(const std::string& text) {
    if (const passwd* user = getpwnam(text.c_str())) return user->pw_uid;
    if (text.empty() || text.find_first_not_of("0123456789") != text.npos) {
        fail(FI_EINVAL, "there is no such user; give a name or a number");
    }
    return parse_size(text, 0, UINT32_MAX - 1);
}

void apply(Options& options, int letter, const std::string& value) {
    if (letter == 's' && value.empty()) fail(FI_EINVAL, "expected a path");
    if (letter == 's') options.socket = value;
    if (letter == 'u') options.users.push_back(parse_user(value));
    if (letter == 'p') options.most_clients = parse_size(value, 1);
    if (letter == 'U') options.most_clients_per_user = parse_size(value, 1);
    if (letter == 'c') options.most_connections = parse_size(value, 1);
    if (letter == 'm') options.most_memory = parse_size(value, 1);
    if (letter == 'n') options.spin = std::chrono::microseconds(parse_size(value, 0, UINT32_MAX));
}

// No places are kept back for the daemon's own user, who is the first.
size_t default_clients_per_user(const Options& options) {
    return options.most_clients - (options.users.size() > 2 ? options.most_clients / 4 : 0);
}

} // namespace

std::optional<Options> Options::parse(int argc, char** argv, const std::string& default_socket) {
    Options options{.socket = default_socket, .users = {geteuid()}};
    for (int letter, index = 0; (letter = getopt_long(argc, argv, ":", kOptions, &index)) != -1;) {
        if (letter == '?') fail(FI_EINVAL, "unknown option ", quote(argv[optind - 1]), "; see --help");
        if (letter == ':') fail(FI_EINVAL, quote(argv[optind - 1]), " needs a value; see --help");
        if (letter == 'h') print_help(default_socket);
        if (letter == 'V') std::puts("ibx_proxyd " IBX_VERSION);
        if (letter == 'h' || letter == 'V') return std::nullopt;
        try {
            apply(options, letter, optarg);
        } catch (const Failure& failure) {
            fail(FI_EINVAL, "--", kOptions[index].name, " ", quote(optarg), ": ", failure.what());
        }
    }
    if (optind < argc) fail(FI_EINVAL, "unexpected argument ", quote(argv[optind]), "; see --help");
    if (options.most_clients_per_user == 0) options.most_clients_per_user = default_clients_per_user(options);
    return options;
}

} // namespace ibx::proxyd
