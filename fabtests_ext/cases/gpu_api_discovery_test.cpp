// When FI_HMEM is offered, with which modes, and what the queries say of it.
#include "cases/gpu_api.h"

#include <dlfcn.h>

namespace ibx::test::gpu_api {
namespace {

const Environment kNoDevices{{"CUDA_VISIBLE_DEVICES", ""}, {"IBX_SIM_CUDA_DEVICES", "0"}};

bool is_driver_loaded() { return dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) != nullptr; }

int ask(const Info& hints) {
    Info answer;
    return fi_getinfo(kApiVersion, nullptr, nullptr, 0, hints.get(), out(answer));
}

std::vector<uint64_t> caps_without_hints() {
    Info all;
    check(fi_getinfo(kApiVersion, nullptr, nullptr, 0, nullptr, out(all)));
    std::vector<uint64_t> caps;
    for (const fi_info* entry = all.get(); entry != nullptr; entry = entry->next)
        caps.push_back(entry->caps | entry->tx_attr->caps | entry->rx_attr->caps);
    return caps;
}

void run_a_host_job() {
    for (const uint64_t caps : caps_without_hints()) EXPECT_EQ(caps & FI_HMEM, 0U);
    Pair pair(Options{.mr_mode = kProviderKeys | FI_MR_HMEM});
    EXPECT_EQ(pair.a.info().caps & FI_HMEM, 0U);
    EXPECT_EQ(pair.a.info().domain_attr->mr_mode, kProviderKeys);
    exchange(pair.a, pair.to_b, pair.b, kLarge);
    const Window window(pair.b, kLarge, 1);
    Bytes copy = blank(kLarge);
    pair.a.finish(pair.a.read(pair.to_b, copy, window.remote));
    check_pattern(copy, 1);
}

TEST(NoGpu, HmemIsRefusedAndNothingElseChanges) {
    in_fresh_process(kNoDevices, [] {
        const std::vector<uint64_t> before = caps_without_hints();
        EXPECT_EQ(ask(hints_for(kWithDescriptors)), -FI_ENODATA);
        const Info hints = hints_for({});
        hints->rx_attr->caps = FI_HMEM;
        EXPECT_EQ(ask(hints), -FI_ENODATA);
        EXPECT_EQ(caps_without_hints(), before);
        run_a_host_job();

        Info info = first_info(hints_for({}).get());
        info->caps |= FI_HMEM;
        Owned<fid_fabric> fabric;
        Owned<fid_domain> domain;
        check(fi_fabric(info->fabric_attr, out(fabric), nullptr));
        EXPECT_EQ(fi_domain(fabric.get(), info.get(), out(domain), nullptr), -FI_EINVAL);
    });
}

TEST(NoGpu, ADomainWithoutHmemHasNoneOfItsOptionsOrFlags) {
    Node node(Options{.enable = false});
    EXPECT_EQ(set_option<int>(node, FI_OPT_FI_HMEM_P2P, FI_HMEM_P2P_ENABLED), -FI_ENOPROTOOPT);
    EXPECT_EQ(set_option(node, kCudaPermitted, false), -FI_ENOPROTOOPT);
    fi_atomic_attr attributes{};
    EXPECT_EQ(fi_query_atomic(node.domain->domain.get(), FI_UINT64, FI_SUM, &attributes, FI_HMEM),
              -FI_EOPNOTSUPP);
    Registered region;
    EXPECT_EQ(try_register(node, Dmabuf{0, 0, kSmall}, region), -FI_EBADFLAGS);
    EXPECT_EQ(try_register(node, {}, FI_HMEM_DEVICE_ONLY, region), -FI_EBADFLAGS);
}

using GpuDiscovery = NeedsGpu;

TEST_F(GpuDiscovery, AHostJobDoesNotLoadTheDriver) {
    in_fresh_process({}, [] {
        fi_param* parameters = nullptr;
        int count = 0;
        check(fi_getparams(&parameters, &count));
        fi_freeparams(parameters);
        require(!is_driver_loaded(), "libfabric itself does not load the driver");
        run_a_host_job();
        EXPECT_FALSE(is_driver_loaded());
        check(ask(hints_for(kWithoutDescriptors)));
        EXPECT_TRUE(is_driver_loaded());
    });
}

TEST_F(GpuDiscovery, ADriverWithNoDeviceOffersNothing) {
    in_fresh_process(kNoDevices, [] {
        require(cuda_symbol("cuInit") != nullptr, "the driver is loaded");
        EXPECT_EQ(ask(hints_for(kWithoutDescriptors)), -FI_ENODATA);
        run_a_host_job();
    });
}

TEST_F(GpuDiscovery, HmemComesOnlyOnRequestOrAfterTheOtherEntries) {
    EXPECT_EQ(first_info(hints_for({}).get())->caps & FI_HMEM, 0U);
    const std::vector<uint64_t> caps = caps_without_hints();
    const size_t half = caps.size() / 2;
    ASSERT_GT(half, 0U);
    for (size_t i = 0; i < half; ++i) {
        EXPECT_EQ(caps[i] & FI_HMEM, 0U);
        EXPECT_EQ(caps[half + i], caps[i] | FI_HMEM);
    }
    EXPECT_EQ(ask(hints_for({.more_caps = FI_HMEM | FI_COLLECTIVE})), -FI_ENODATA);
}

TEST_F(GpuDiscovery, EveryModeIsGrantedAsOfferedAndMovesData) {
    for (const int keys : {kProviderKeys, kApplicationKeys, int(FI_MR_ALLOCATED)}) {
        for (const int descriptors : {0, int(FI_MR_HMEM)}) {
            SCOPED_TRACE(keys | descriptors);
            Ends ends({.more_caps = FI_HMEM, .mr_mode = keys | descriptors});
            const fi_info& info = ends.a.info();
            EXPECT_EQ(info.domain_attr->mr_mode, keys | descriptors);
            EXPECT_NE(info.caps & info.tx_attr->caps & info.rx_attr->caps & FI_HMEM, 0U);
            move_every_way(ends);
        }
    }
}

TEST_F(GpuDiscovery, WithoutMrHmemBuffersNeedNoDescriptorEvenForAnInject) {
    Ends ends(kWithoutDescriptors);
    exchange(ends.a, ends.to_b, ends.b, kSmall); // so that the short paths are open
    DeviceBuffer from(kSmall), to(kSmall);
    from.fill(1);
    post([&] { return fi_tinject(ends.a.ep(), from.data(), kSmall, ends.to_b, 1); });
    from.fill(2);
    ends.b.finish(start_receive(ends.b, to));
    to.check_pattern(1);

    Owned<fid_mr> plain;
    check(fi_mr_reg(ends.b.domain->domain.get(), to.data(), kSmall, kRemoteRights, 0, 0, 0, out(plain),
                    nullptr));
    post([&] {
        return fi_inject_writedata(ends.a.ep(), from.data(), kSmall, 7, ends.to_b, to.pointer(),
                                   fi_mr_key(plain.get()));
    });
    from.fill(3);
    EXPECT_EQ(ends.b.next().data, 7U);
    to.check_pattern(2);
}

TEST_F(GpuDiscovery, WithMrHmemHostBuffersCostNoCallOfTheDriver) {
    SKIP_WITHOUT_SIMULATED_GPU();
    Ends ends(kWithDescriptors);
    const uint64_t calls = simulated_gpu()->counters().calls;
    for (const size_t size : kSizes) {
        Bytes from = pattern(size, 1), to = blank(size);
        move_message(ends, from, to);
        check_pattern(to, 1);
    }
    EXPECT_EQ(simulated_gpu()->counters().calls, calls);
}

TEST_F(GpuDiscovery, AnEndpointWithHmemNeedsADomainWithIt) {
    const Domain domain(first_info(hints_for({}).get()));
    Owned<fid_ep> endpoint;
    const Info hints = hints_for(kWithoutDescriptors);
    EXPECT_EQ(fi_endpoint(domain.domain.get(), first_info(hints.get()).get(), out(endpoint), nullptr),
              -FI_EINVAL);
    hints->domain_attr->domain = domain.domain.get();
    EXPECT_EQ(ask(hints), -FI_ENODATA);
}

// Runs an atomic of each form on both kinds of memory, with the same bytes.
void expect_the_same_on_both(Ends& ends, fi_datatype type, fi_op operation, uint64_t form, size_t size) {
    const Bytes start = pattern(size, 1), operand = pattern(size, 2);
    DeviceBuffer target(size), operands(size), comparands(size), results(size);
    Window twin(ends.b, size, 1);
    target.upload(start);
    comparands.upload(start);
    operands.upload(operand);
    const Registered region = register_on_gpu(ends.b, target.span());
    const auto run = [&](Remote at, const void* in, const void* against, void* old) {
        fid_ep* ep = ends.a.ep();
        ends.a.finish(ends.a.start([&](Operation context) {
            if (form == 0)
                return fi_atomic(ep, in, 1, nullptr, ends.to_b, at.address, at.key, type, operation, context);
            if (form == FI_FETCH_ATOMIC)
                return fi_fetch_atomic(ep, in, 1, nullptr, old, nullptr, ends.to_b, at.address, at.key, type,
                                       operation, context);
            return fi_compare_atomic(ep, in, 1, nullptr, against, nullptr, old, nullptr, ends.to_b,
                                     at.address, at.key, type, operation, context);
        }));
    };
    Bytes fetched = blank(size);
    run(twin.remote, operand.data(), start.data(), fetched.data());
    run(region.remote, operands.data(), comparands.data(), results.data());
    const auto without_padding = [type](Bytes bytes) {
        const bool is_padded = type == FI_LONG_DOUBLE || type == FI_LONG_DOUBLE_COMPLEX;
        for (size_t i = 0; is_padded && i < bytes.size(); ++i) bytes[i] *= i % sizeof(long double) < 10;
        return bytes;
    };
    EXPECT_EQ(without_padding(results.download()), without_padding(fetched));
    EXPECT_EQ(without_padding(target.download()), without_padding(contents_of(twin.bytes)));
}

TEST_F(GpuDiscovery, EachAtomicThatTheQueryAllowsGivesWhatItDoesOnTheHost) {
    Ends ends(kWithoutDescriptors);
    fid_domain* domain = ends.a.domain->domain.get();
    size_t allowed = 0;
    for (const uint64_t form : {uint64_t{0}, uint64_t{FI_FETCH_ATOMIC}, uint64_t{FI_COMPARE_ATOMIC}}) {
        for (int type = FI_INT8; type <= FI_LONG_DOUBLE_COMPLEX; ++type) {
            for (int operation = FI_MIN; operation <= FI_MSWAP; ++operation) {
                SCOPED_TRACE(testing::Message() << form << " " << type << " " << operation);
                fi_atomic_attr on_host{}, on_gpu{};
                const int answer =
                    fi_query_atomic(domain, fi_datatype(type), fi_op(operation), &on_gpu, form | FI_HMEM);
                ASSERT_EQ(answer,
                          fi_query_atomic(domain, fi_datatype(type), fi_op(operation), &on_host, form));
                if (answer != 0) continue;
                EXPECT_EQ(on_gpu.count, on_host.count);
                expect_the_same_on_both(ends, fi_datatype(type), fi_op(operation), form, on_gpu.size);
                ++allowed;
            }
        }
    }
    EXPECT_GT(allowed, 300U);
}

TEST_F(GpuDiscovery, TheLongestAtomicThatTheQueryAllowsWorks) {
    Ends ends(kWithDescriptors);
    fi_atomic_attr most{};
    check(fi_query_atomic(ends.a.domain->domain.get(), FI_UINT8, FI_ATOMIC_WRITE, &most,
                          FI_FETCH_ATOMIC | FI_HMEM));
    GpuWindow operands(ends.a, most.count), results(ends.a, most.count), target(ends.b, most.count);
    operands.fill(1);
    target.fill(2);
    ends.a.finish(ends.a.start([&](Operation context) {
        return fi_fetch_atomic(ends.a.ep(), operands.data(), most.count, operands.region.descriptor,
                               results.data(), results.region.descriptor, ends.to_b, target.remote.address,
                               target.remote.key, FI_UINT8, FI_ATOMIC_WRITE, context);
    }));
    target.check_pattern(1);
    results.check_pattern(2);
}

} // namespace
} // namespace ibx::test::gpu_api
