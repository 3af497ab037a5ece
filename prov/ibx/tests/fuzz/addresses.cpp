// Addresses and settings, as applications and users give them.

#include "ofi/addresses.h"

#include "input.h"
#include "support/parse.h"

using namespace ibx;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    if (const auto address = Address::from(data, size)) {
        const auto again = ofi::resolve(ofi::address_string(*address).c_str(), nullptr, AF_UNSPEC, true);
        fuzz::expect(again.size() == 1 && again.front() == *address, "an address survives being printed");
    }

    // Numeric only, so that no name server is asked.
    const std::string text(reinterpret_cast<const char*>(data), size);
    for (const Address& address : ofi::resolve(text.c_str(), "7", AF_UNSPEC, true)) {
        fuzz::expect(address.valid(), "what resolves is an address");
    }

    Settings settings{};
    for (const SettingSpec& spec : setting_specs())
        fuzz::parse_or_refuse([&] { spec.parse(trimmed(text), settings); });
    const std::string quoted = quote(text);
    fuzz::expect(
        std::all_of(quoted.begin(), quoted.end(), [](char letter) { return letter >= ' ' && letter <= '~'; }),
        "quoted text is printable");
    return 0;
}
