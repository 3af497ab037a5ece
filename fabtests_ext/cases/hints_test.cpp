// Each hint and attribute is met or refused, by fi_getinfo and by the calls that open objects.
#include "cases/common.h"

#include <sys/mman.h>

namespace ibx::test {
namespace {

using Wish = std::pair<const char*, void (*)(fi_info&)>;

int ask(const Info& hints, const char* node = nullptr, const char* service = nullptr, uint64_t flags = 0) {
    Info answer;
    return fi_getinfo(kApiVersion, node, service, flags, hints.get(), out(answer));
}

constexpr Wish kImpossible[] = {
    {"endpoints", [](fi_info& info) { info.domain_attr->ep_cnt = 1 << 20; }},
    {"queues", [](fi_info& info) { info.domain_attr->cq_cnt = 1 << 20; }},
    {"counters", [](fi_info& info) { info.domain_attr->cntr_cnt = 1 << 20; }},
    {"transmit contexts", [](fi_info& info) { info.domain_attr->tx_ctx_cnt = 1 << 20; }},
    {"receive contexts", [](fi_info& info) { info.domain_attr->rx_ctx_cnt = 1 << 20; }},
    {"error data", [](fi_info& info) { info.domain_attr->max_err_data = 257; }},
    {"a priority", [](fi_info& info) { info.domain_attr->tclass = FI_TC_DEDICATED_ACCESS; }},
    {"a DSCP of seven bits", [](fi_info& info) { info.tx_attr->tclass = fi_tc_dscp_set(64); }},
    {"two DSCPs",
     [](fi_info& info) {
         info.domain_attr->tclass = fi_tc_dscp_set(10);
         info.tx_attr->tclass = fi_tc_dscp_set(26);
     }},
    {"a later provider", [](fi_info& info) { info.fabric_attr->prov_version = FI_VERSION(999, 0); }},
    {"a third kind of vector", [](fi_info& info) { info.domain_attr->av_type = fi_av_type(3); }},
    {"a receive's flag for sends", [](fi_info& info) { info.tx_attr->op_flags = FI_MULTI_RECV; }},
    {"a send's flag for receives", [](fi_info& info) { info.rx_attr->op_flags = FI_INJECT; }},
    {"durable completion", [](fi_info& info) { info.tx_attr->op_flags = FI_COMMIT_COMPLETE; }},
    {"device memory", [](fi_info& info) { info.caps |= FI_HMEM; }},
    {"larger injects", [](fi_info& info) { info.tx_attr->inject_size = 1025; }},
    {"addresses as text", [](fi_info& info) { info.addr_format = FI_ADDR_STR; }},
    {"ordered bytes", [](fi_info& info) { info.rx_attr->comp_order = FI_ORDER_DATA; }},
};

TEST(Hints, ThatCannotBeMetAreRefused) {
    for (const auto& [wish, make] : kImpossible) {
        const Info hints = hints_for({});
        make(*hints);
        EXPECT_EQ(ask(hints), -FI_ENODATA) << wish;
    }
}

TEST(Hints, ThatWereAddedToAnAnswerAreRefusedToo) {
    const Domain domain(first_info(hints_for({.type = FI_EP_MSG}).get()));
    for (const auto& [wish, make] : kImpossible) {
        const Info info(fi_dupinfo(domain.info.get()));
        make(*info);
        Owned<fid_domain> other;
        EXPECT_EQ(fi_domain(domain.fabric.get(), info.get(), out(other), nullptr), -FI_EINVAL) << wish;
        Owned<fid_ep> ep;
        EXPECT_EQ(fi_endpoint(domain.domain.get(), info.get(), out(ep), nullptr), -FI_EINVAL) << wish;
        Owned<fid_pep> pep;
        EXPECT_EQ(fi_passive_ep(domain.fabric.get(), info.get(), out(pep), nullptr), -FI_EINVAL) << wish;
    }
}

TEST(Hints, ThatAreMetComeBack) {
    constexpr auto kUnified = fi_progress(3); // FI_PROGRESS_CONTROL_UNIFIED, which only later headers have
    const Setting type_of_service("FI_IBX_TOS", "106");
    const Options options{.progress = kUnified, .rx_flags = FI_TRANSMIT_COMPLETE};
    const Info hints = hints_for(options);
    hints->domain_attr->tclass = fi_tc_dscp_set(26);
    hints->tx_attr->tclass = FI_TC_LOW_LATENCY;
    hints->ep_attr->max_order_waw_size = SIZE_MAX;
    const Info info = first_info(hints.get());
    EXPECT_EQ(info->domain_attr->data_progress, kUnified);
    EXPECT_EQ(info->domain_attr->tclass, fi_tc_dscp_set(26));
    EXPECT_EQ(info->tx_attr->tclass, FI_TC_LOW_LATENCY);
    EXPECT_EQ(info->ep_attr->max_order_waw_size, SIZE_MAX);
    Pair(options).warm_up();
}

TEST(Hints, ForConnectedEndpointsMayCopyTheCapabilitiesOfTheFirstAnswer) {
    const Options options{.type = FI_EP_MSG, .caps = first_info(nullptr)->caps};
    Pair pair(options);
    EXPECT_EQ(pair.a.info().caps & options.caps, options.caps);
    Operation received = pair.b.receive({}, 1, 0, 7);
    EXPECT_EQ(finish_both(pair, pair.a.send(pair.to_b, {}, 1), received).source, FI_ADDR_NOTAVAIL);
}

TEST(Hints, AnUnknownFlagGetsNoAnswer) {
    constexpr uint64_t kRescan = uint64_t{1} << 35; // FI_RESCAN, which only later headers have
    EXPECT_EQ(ask(hints_for({}), nullptr, nullptr, kRescan), 0);
    EXPECT_EQ(ask(hints_for({}), nullptr, nullptr, FI_MORE), -FI_ENODATA);
}

TEST(Hints, AnAddressThatNodeAndServiceReplaceIsNotRead) {
    const std::string host = vacated_address().host();
    for (const bool source : {true, false}) {
        const Info hints = hints_for({});
        (source ? hints->src_addr : hints->dest_addr) = std::calloc(1, 1);
        (source ? hints->src_addrlen : hints->dest_addrlen) = 1;
        EXPECT_EQ(ask(hints, host.c_str(), "0", source ? FI_SOURCE : 0), 0);
        EXPECT_EQ(ask(hints, host.c_str(), "0", source ? 0 : FI_SOURCE), -FI_ENODATA);
    }
}

TEST(Hints, AnOpenFabricOrDomainLimitsTheAnswer) {
    Domain domain(first_info(hints_for({}).get()));
    const auto ask_with_domain = [handle = domain.domain.get()](const Options& options) {
        const Info hints = hints_for(options);
        hints->domain_attr->domain = handle;
        return ask(hints);
    };
    EXPECT_EQ(ask_with_domain({}), 0);
    EXPECT_EQ(ask_with_domain({.mr_mode = kApplicationKeys}), -FI_ENODATA);
    EXPECT_EQ(ask_with_domain({.threading = FI_THREAD_SAFE}), -FI_ENODATA);
    domain.domain.reset();
    EXPECT_EQ(ask_with_domain({}), -FI_ENODATA);

    const Info hints = hints_for({});
    hints->fabric_attr->fabric = domain.fabric.get();
    EXPECT_EQ(ask(hints), 0);
    fi_fabric_attr attributes = *domain.info->fabric_attr;
    attributes.name = const_cast<char*>("elsewhere");
    Owned<fid_fabric> other;
    check(fi_fabric(&attributes, out(other), nullptr));
    hints->fabric_attr->fabric = other.get();
    EXPECT_EQ(ask(hints), -FI_ENODATA);
}

TEST(Hints, ASourceAddressMustBeOfTheFormatBesideIt) {
    const Domain domain(first_info(hints_for({.type = FI_EP_MSG}).get()));
    const Info info(fi_dupinfo(domain.info.get()));
    info->addr_format = info->addr_format == FI_SOCKADDR_IN ? FI_SOCKADDR_IN6 : FI_SOCKADDR_IN;
    Owned<fid_domain> other;
    EXPECT_EQ(fi_domain(domain.fabric.get(), info.get(), out(other), nullptr), -FI_EINVAL);
    Owned<fid_ep> ep;
    EXPECT_EQ(fi_endpoint(domain.domain.get(), info.get(), out(ep), nullptr), -FI_EINVAL);
    Owned<fid_pep> pep;
    EXPECT_EQ(fi_passive_ep(domain.fabric.get(), info.get(), out(pep), nullptr), -FI_EINVAL);
}

TEST(Hints, AnEndpointMustFitItsDomain) {
    const Domain domain(first_info(hints_for({}).get()));
    Owned<fid_ep> ep;
    const Info elsewhere(fi_dupinfo(domain.info.get()));
    std::free(std::exchange(elsewhere->domain_attr->name, strdup("elsewhere")));
    EXPECT_EQ(fi_endpoint(domain.domain.get(), elsewhere.get(), out(ep), nullptr), -FI_EINVAL);

    // The domain's address vectors could not hold the name of this one.
    const Info other_family(fi_dupinfo(domain.info.get()));
    const Address source = Address::parse(domain.info->addr_format == FI_SOCKADDR_IN ? "::" : "0.0.0.0", 0);
    other_family->addr_format = FI_SOCKADDR;
    other_family->src_addrlen = source.size();
    std::free(other_family->src_addr);
    other_family->src_addr = std::memcpy(std::malloc(source.size()), &source.storage, source.size());
    EXPECT_EQ(fi_endpoint(domain.domain.get(), other_family.get(), out(ep), nullptr), -FI_EINVAL);
}

// A copy of a connection request's fi_info keeps the handle after the request has been answered.
TEST(Hints, AHandleThatIsNoLongerOpenIsNotRead) {
    const Mapping freed(1);
    check_system(mprotect(freed.data(), 1, PROT_NONE));
    const Info hints = hints_for({.type = FI_EP_MSG});
    hints->handle = reinterpret_cast<fid*>(freed.data());
    EXPECT_EQ(ask(hints), 0);
}

// A write that the adapter does is known to be in memory only after a read that follows it.
TEST(HintsOnVerbs, MatchCompletionAsTheDefaultMakesAWriteWaitForDelivery) {
    const auto requests_for_a_write = [](uint64_t level) {
        Pair pair({.tx_flags = level});
        const Window window(pair.b, kSmall);
        pair.warm_up();
        const uint64_t before = pair.a.statistic("verbs_work_requests");
        const Bytes bytes(kSmall);
        constexpr size_t kWrites = 10;
        for (size_t i = 0; i < kWrites; ++i) {
            pair.a.finish(pair.a.start([&](Operation context) {
                return fi_write(pair.a.ep(), bytes.data(), kSmall, nullptr, pair.to_b, window.remote.address,
                                window.remote.key, context);
            }));
        }
        return (pair.a.statistic("verbs_work_requests") - before) / kWrites;
    };
    EXPECT_EQ(requests_for_a_write(FI_MATCH_COMPLETE), requests_for_a_write(FI_DELIVERY_COMPLETE));
}

} // namespace
} // namespace ibx::test
