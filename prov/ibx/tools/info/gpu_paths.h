#pragma once

#include "info/machine.h"

// How long messages in plain device memory would travel. GPUs are named by their CUDA ordinals.
namespace ibx::info {

struct GpuPath {
    bool operator==(const GpuPath&) const = default;

    std::string name;   // "IPC", "dmabuf", "peer-memory module", "staged" or "unknown"
    std::string cause;  // of the last two
    std::string remedy; // if there is one
};

// From a GPU to each GPU of another process on this host.
std::vector<GpuPath> paths_to_gpus(int gpu, const Machine& machine);

// Found by having the port read some of the GPU's memory.
GpuPath path_to_port(int gpu, const Port& port, const Machine& machine);

} // namespace ibx::info
