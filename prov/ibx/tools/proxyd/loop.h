#pragma once

#include <functional>

#include "link/device.h"
#include "support/handles.h"

// The daemon's event loop, over links and descriptors.
namespace ibx::proxyd {

// The daemon's one thread. It polls the links while frames flow, and otherwise sleeps.
class Loop {
public:
    // Calls a function while a descriptor is readable. The function may destroy its own Watch.
    class Watch {
    public:
        Watch(Loop& loop, int fd, std::function<void()> on_readable);
        Watch(const Watch&) = delete;
        ~Watch() { loop_.control_.remove(fd_); }

    private:
        friend class Loop;
        Loop& loop_;
        int fd_;
        std::function<void()> on_readable_;
    };

    // Keeps a link polled, serviced and armed.
    class DrivenLink : public Hook<> {
    public:
        enum class Side { client, adapter };

        DrivenLink(Loop& loop, std::unique_ptr<Link> link, Side side);
        ~DrivenLink() { loop_.sleep_.remove(link_->wake_fd()); }

        Link* operator->() const { return link_.get(); }
        Link& operator*() const { return *link_; }

    private:
        friend class Loop;
        Loop& loop_;
        std::unique_ptr<Link> link_;
        TimePoint service_due_{};
        Watch service_watch_;
    };

    class Handler {
    public:
        virtual void on_event(const LinkEvent& event) noexcept = 0;
        // Runs between rounds, when no batch is in hand. Says when it next must.
        virtual TimePoint tidy(TimePoint now) noexcept = 0;

    protected:
        ~Handler() = default;
    };

    // It sleeps once its polls have found nothing for `spin`.
    explicit Loop(Duration spin) : spin_(spin) { sleep_.add(control_.fd()); }

    void run(Handler& handler);
    void stop() { stopped_ = true; }

private:
    bool poll(Handler& handler);
    bool poll_until_idle(Handler& handler);
    TimePoint attend(Handler& handler);

    const Duration spin_;
    FdSet control_;
    FdSet sleep_;
    List<DrivenLink> links_; // the adapters' last, so that they ring for what the clients' brought
    TimePoint idle_since_ = kNever;
    bool stopped_ = false;
};

} // namespace ibx::proxyd
