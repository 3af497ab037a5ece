// Limits and forks, which take a kernel's adapter to mean anything.
#include <sys/resource.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>

#include "harness/harness.h"

namespace ibx::test {
namespace {

// Gives the provider a folder that any user can read, which the build folder need not be.
class Memlock : public testing::Test {
protected:
    void SetUp() override {
        namespace fs = std::filesystem;
        require(mkdtemp(folder_.data()) != nullptr, "a folder can be made");
        fs::copy(variable("FI_PROVIDER_PATH") + "/libibx-fi.so", folder_);
        fs::permissions(folder_, fs::perms(0755));
        fs::permissions(folder_ + "/libibx-fi.so", fs::perms(0755));
        path_.emplace("FI_PROVIDER_PATH", folder_.c_str());
    }
    void TearDown() override { std::filesystem::remove_all(folder_); }

private:
    std::string folder_ = std::filesystem::temp_directory_path() / "ibx-XXXXXX";
    std::optional<Setting> path_;
};

// Comes before any libfabric call, since an open adapter refuses a process whose user has changed.
void become_unprivileged(rlim_t memlock) {
    const rlimit limit{memlock, memlock};
    check_system(setrlimit(RLIMIT_MEMLOCK, &limit));
    constexpr uid_t kNobody = 65534;
    if (geteuid() == 0) check_system(setuid(kNobody));
}

TEST_F(Memlock, AnUnprivilegedUserWith8MiBMoves64MiB) {
    Child([](Pipe&) {
        become_unprivileged(8 * kMiB);
        const LogCapture log;
        Pair pair;
        exchange(pair.a, pair.to_b, pair.b, 64 * kMiB);
        EXPECT_GT(pair.b.statistic("verbs_frames"), 0U);
        EXPECT_EQ(log.lines_with("the memlock limit is 8192 KiB").size(), 1U);
        exchange(pair.a, pair.to_b, pair.b, kMiB);
        EXPECT_GE(pair.b.statistic("direct_bytes"), kMiB);
    }).join();
}

TEST_F(Memlock, ALimitTooLowToStartIsExplained) {
    for (const rlim_t limit : {0 * kKiB, 16 * kKiB}) {
        Child([limit](Pipe&) {
            become_unprivileged(limit);
            const LogCapture log;
            EXPECT_ANY_THROW(Pair().warm_up());
            EXPECT_FALSE(log.lines_with("KiB of locked memory to start").empty());
            EXPECT_FALSE(log.lines_with("ulimit -l").empty());
        }).join();
    }
}

TEST(Fork, TheParentsCachedBuffersStayItsOwn) {
    Pair pair;
    Bytes from(256 * kKiB), to(from.size());
    uint64_t seed = 0;
    const auto transfer = [&] {
        fill(from, ++seed);
        Operation received = pair.b.receive(to, 0);
        pair.a.finish(pair.a.send(pair.to_b, from, 0));
        pair.b.finish(received);
        check_pattern(to, seed);
    };
    transfer();

    // The child outlives a transfer, so the parent's writes meet pages that both could share.
    int gate[2];
    check_system(pipe(gate));
    const pid_t child = check_system(fork());
    if (child == 0) {
        char go;
        const bool intact = read(gate[0], &go, 1) == 1 && has_pattern(from, 1);
        Bytes().swap(from);
        _exit(intact ? 0 : 1);
    }
    transfer();
    check_system(write(gate[1], "!", 1));
    EXPECT_EQ(wait_for_exit(child), 0);

    EXPECT_EQ(std::system("exit 0"), 0);
    EXPECT_EQ(pclose(popen("exit 0", "r")), 0);
    transfer();
    EXPECT_EQ(pair.a.statistic("registrations"), 1U);
}

} // namespace
} // namespace ibx::test
