#pragma once

#include <cassert>
#include <cstddef>

// An intrusive doubly linked list. An object leaves its lists when it is destroyed.
namespace ibx {

// A base class that lets an object stand in one List at a time. Tags tell several hooks apart.
template <typename Tag = void>
class Hook {
public:
    Hook() = default;
    Hook(const Hook&) = delete;
    Hook& operator=(const Hook&) = delete;
    ~Hook() { unlink(); }

    bool linked() const { return next_ != this; }

    void unlink() {
        Hook *const previous = previous_, *const next = next_;
        previous->next_ = next;
        next->previous_ = previous;
        next_ = previous_ = this;
    }

private:
    template <typename, typename>
    friend class List;

    void link_before(Hook& other) {
        assert(!linked() && "an object stands in one list of each tag at a time");
        Hook* const previous = other.previous_; // a local, or it is loaded again after each store
        next_ = &other;
        previous_ = previous;
        previous->next_ = other.previous_ = this;
    }

    Hook* next_ = this;
    Hook* previous_ = this;
};

// An intrusive list. It owns nothing and never allocates.
template <typename T, typename Tag = void>
class List {
public:
    // Looks one step ahead, so a loop may unlink or destroy the element that it stands on.
    class Iterator {
    public:
        explicit Iterator(Hook<Tag>* at) : at_(at), next_(at->next_) {}
        T& operator*() const { return static_cast<T&>(*at_); }
        bool operator!=(const Iterator& other) const { return at_ != other.at_; }
        void operator++() { *this = Iterator(next_); }

    private:
        Hook<Tag>* at_;
        Hook<Tag>* next_;
    };

    Iterator begin() const { return Iterator(head_.next_); }
    Iterator end() const { return Iterator(const_cast<Hook<Tag>*>(&head_)); }

    bool empty() const { return !head_.linked(); }
    // Walks the whole list.
    size_t size() const {
        size_t count = 0;
        for (const Hook<Tag>* at = head_.next_; at != &head_; at = at->next_) ++count;
        return count;
    }
    T& front() const { return static_cast<T&>(*head_.next_); }
    T& back() const { return static_cast<T&>(*head_.previous_); }

    // Each gives null where there is none.
    T* first() const { return item_at(head_.next_); }
    T* last() const { return item_at(head_.previous_); }
    T* after(T& item) const { return item_at(hook(item).next_); }
    T* before(T& item) const { return item_at(hook(item).previous_); }

    void push_back(T& item) { hook(item).link_before(head_); }
    void push_front(T& item) { hook(item).link_before(*head_.next_); }

    // Takes the item out of whichever list of this tag holds it.
    void move_to_back(T& item) {
        remove(item);
        push_back(item);
    }

    T& pop_front() {
        assert(!empty());
        T& item = front();
        remove(item);
        return item;
    }

    static void remove(T& item) { hook(item).unlink(); }
    static bool holds(T& item) { return hook(item).linked(); }

private:
    static Hook<Tag>& hook(T& item) { return item; }
    T* item_at(Hook<Tag>* place) const { return place == &head_ ? nullptr : static_cast<T*>(place); }

    Hook<Tag> head_;
};

// For a list of objects that were made with new. Each unlinks itself as it goes.
template <typename T, typename Tag>
void delete_all(const List<T, Tag>& list) {
    for (const T& item : list) delete &item;
}

} // namespace ibx
