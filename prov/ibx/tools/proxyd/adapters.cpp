#include "adapters.h"

#include "support/failure.h"

namespace ibx::proxyd {

std::shared_ptr<Adapter> Adapters::share(const std::string& device, unsigned port_number) {
    std::erase_if(opened_, [](const auto& entry) { return entry.second.expired(); });
    if (const auto found = opened_.find({device, port_number}); found != opened_.end())
        return found->second.lock();
    for (const Port& port : verbs_driver().ports(settings_)) {
        if (port.device != device || port.number != port_number) continue;
        auto adapter = std::make_shared<Adapter>(loop_, port, settings_);
        opened_[{device, port_number}] = adapter;
        return adapter;
    }
    fail(FI_ENODEV, "the daemon finds no adapter ", quote(device), "; run ibx_info --check beside it");
}

std::set<Adapters::PortName> Adapters::in_use() const {
    std::set<PortName> names;
    for (const auto& [name, adapter] : opened_) {
        if (!adapter.expired()) names.insert(name);
    }
    return names;
}

} // namespace ibx::proxyd
