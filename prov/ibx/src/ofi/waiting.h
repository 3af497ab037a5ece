#pragma once

#include <rdma/fi_eq.h>

#include <string>

// What completion queues, counters and event queues have in common.
namespace ibx::ofi {

// Whether an object opened with that wait object can be slept on. Throws Failure for one that ibx lacks.
bool is_waitable(fi_wait_obj kind);

// FI_GETWAIT and FI_GETWAITOBJ. `fd` is negative for an object that cannot be slept on.
int control_wait(int command, void* argument, int fd);

// Gives an error entry its data: in the caller's buffer if it brought one, or else on loan from `kept`.
void give_error_data(const std::string& kept, uint32_t api_version, void*& data, size_t& size);

// The strerror calls.
const char* error_text(int error, const char* reason, char* buffer, size_t size);

} // namespace ibx::ofi
