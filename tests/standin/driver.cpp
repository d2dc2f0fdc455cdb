// A stand-in for libcuda.so.1: the part of the driver API that the runtime reaches through a binding. It
// refuses what cuda.h says a driver refuses. docs/contributing/cuda-stand-in.rst lists its STANDIN_* variables.
//
// Work waits in its stream until the host asks for it, and then runs in the most awkward legal order: what a
// stream waits for first, other streams not at all. So a missing event, or memory reused too soon, gives a
// wrong answer.
#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "executor.h"

namespace {

using Clock = std::chrono::steady_clock;
using Memory = std::map<char*, size_t>;  // Sizes by address.
constexpr size_t ALIGNMENT = 256, MAX_ARGUMENT_BYTES = 4096;

struct Queue;
struct Point {  // The first `count` tasks of a queue.
    std::shared_ptr<Queue> queue;
    size_t count = 0;
};
struct Task {
    std::function<int()> run;
    Point after = {};
};
struct Queue {
    CUcontext context;
    size_t done = 0;
    std::deque<Task> tasks = {};
};

}  // namespace

struct CUctx_st {  // A card and its primary context.
    int number, architecture, references = 0;
    CUresult sticky = CUDA_SUCCESS;
    size_t used = 0;
    Memory memory = {}, pinned = {};
    std::set<void*> handles = {};  // Its streams, events, modules, functions and graphs.
    std::set<std::shared_ptr<Queue>> queues = {};
};
struct CUstream_st {
    std::shared_ptr<Queue> queue;
};
struct CUevent_st {
    unsigned flags;
    Point point = {};
    bool polled = false;
    std::shared_ptr<Clock::time_point> time = {};
};
struct CUfunc_st {
    std::string name;
    const Entry* entry;
    int allowed_shared_bytes = (48 << 10) - entry->shared_bytes;  // Dynamic ones.
};
struct CUgraphNode_st {
    CUfunction function;
    std::function<int()> run;
    std::vector<size_t> after;  // The positions of its dependencies.
    CUgraph graph;
    size_t position;
};
struct CUgraph_st {
    std::deque<CUgraphNode_st> nodes;
};
struct CUgraphExec_st {
    std::deque<CUgraphNode_st> nodes;  // A copy: later changes to the graph don't reach it.
};
struct CUmod_st {
    void* library;
    std::map<std::string, CUfunc_st> functions = {};
};

namespace {

auto& lock = *new std::mutex;  // These outlive the static destructors, which run while PyCUDA still calls.
auto& cards = *new std::vector<CUctx_st>;
pid_t initialised_in;
thread_local CUcontext context_stack[64];
thread_local size_t context_depth;

#define REQUIRE(condition, error) \
    if (!(condition)) return CUDA_ERROR_##error
#define INITIALISED                          \
    std::lock_guard<std::mutex> guard(lock); \
    REQUIRE(initialised_in == getpid(), NOT_INITIALIZED)  // A forked child cannot use its parent's driver.
#define ON_CARD(device)                                                    \
    INITIALISED;                                                           \
    REQUIRE(device >= 0 && size_t(device) < cards.size(), INVALID_DEVICE); \
    [[maybe_unused]] CUctx_st& card = cards[device]
#define IN_CONTEXT                                        \
    INITIALISED;                                          \
    REQUIRE(context_depth, INVALID_CONTEXT);              \
    CUcontext context = context_stack[context_depth - 1]; \
    REQUIRE(context->references, CONTEXT_IS_DESTROYED);   \
    if (context->sticky) return context->sticky
#define OWNED(handle) REQUIRE(context->handles.count(handle), INVALID_HANDLE)

std::string setting(const char* name, const char* otherwise) {
    return getenv(name) ? getenv(name) : otherwise;
}
size_t memory_bytes() {
    return std::stoull(setting("STANDIN_MEMORY", "8589934592"));
}  // Tests change it as they run.
int driver_version() {
    int major = 0, minor = 0;
    sscanf(setting("STANDIN_DRIVER", "13.0").c_str(), "%d.%d", &major, &minor);
    return major * 1000 + minor * 10;
}
bool is_jetson(const CUctx_st& card) { return std::set{53, 62, 72, 87}.count(card.architecture); }
int registers_per_block(const CUctx_st& card) {
    return card.architecture == 53 || card.architecture == 62 ? 32768 : 65536;
}

int most_shared_bytes(const CUctx_st& card) {
    static const std::map<int, int> kibibytes = {{0, 48}, {70, 96}, {75, 64}, {80, 163}, {86, 99}, {90, 227}, {120, 99}};
    return std::prev(kibibytes.upper_bound(card.architecture))->second << 10;
}

std::vector<std::string> split(const std::string& text) {
    std::vector<std::string> parts;
    std::istringstream stream(text);
    for (std::string part; std::getline(stream, part, ',');) parts.push_back(part);
    return parts;
}

// Registers go to a warp in units of 256.
int max_threads(const CUctx_st& card, const Entry& entry) {
    int per_warp = (std::max(entry.registers, 1) * 32 + 255) / 256 * 256;
    return std::min({1024, entry.launch_bound, registers_per_block(card) / per_warp * 32});
}

// Returns the allocation that holds all of those bytes, or an empty range.
Range find(const Memory& memory, const void* address, size_t bytes) {
    auto next = memory.upper_bound((char*)address);
    if (next == memory.begin()) return {};
    auto [start, size] = *--next;
    return (char*)address + bytes <= start + size ? Range{start, start + size} : Range{};
}

// New memory is full of NaNs, and has a gap before it so that an overrun cannot land in a neighbour.
char* allocate(Memory& memory, size_t bytes) {
    char* block = static_cast<char*>(aligned_alloc(ALIGNMENT, (bytes / ALIGNMENT + 2) * ALIGNMENT));
    if (!block) return nullptr;
    memory[block + ALIGNMENT] = bytes;
    return static_cast<char*>(memset(block + ALIGNMENT, 0xff, bytes));
}

void release(Memory& memory, char* start) {
    memory.erase(start);
    free(start - ALIGNMENT);
}

Point end_of(const std::shared_ptr<Queue>& queue) { return {queue, queue->done + queue->tasks.size()}; }

CUresult reach(Point point) {
    if (!point.queue) return CUDA_SUCCESS;
    Queue& queue = *point.queue;
    for (size_t task = queue.done; task < point.count; task = std::max(task + 1, queue.done))
        reach(queue.tasks[task - queue.done].after);
    for (; queue.done < point.count; queue.done++, queue.tasks.pop_front())
        if (!queue.context->sticky && queue.tasks.front().run)
            queue.context->sticky = CUresult(queue.tasks.front().run());
    return queue.context->sticky;
}

unsigned long waits, waits_with_gil;
auto& calls = *new std::map<std::string, unsigned long>;  // Of launches and graphs, by the function's name.

// As `reach`, in a call that blocks on a card. Python's other threads stand still if it holds the GIL.
CUresult wait_for(Point point) {
    static auto holds_gil = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "PyGILState_Check"));
    if (point.queue && point.queue->done < point.count) waits++, waits_with_gil += !holds_gil || holds_gil();
    return reach(point);
}

CUresult finish(CUcontext context) {
    for (auto& queue : context->queues) wait_for(end_of(queue));
    return context->sticky;
}

// A copy from pageable memory takes the bytes at once, and one to it waits; with pinned memory neither is so.
CUresult copy(CUcontext context, CUstream stream, void* to, const void* from, size_t bytes, bool to_device) {
    OWNED(stream);
    if (!bytes) return CUDA_SUCCESS;
    REQUIRE(to && from && find(context->memory, to_device ? to : from, bytes).start, INVALID_VALUE);
    const void* host = to_device ? from : to;
    bool pinned = find(context->pinned, host, 1).start;
    REQUIRE(!pinned || find(context->pinned, host, bytes).start, INVALID_VALUE);
    std::shared_ptr<std::string> taken;
    if (to_device && !pinned) taken = std::make_shared<std::string>(static_cast<const char*>(from), bytes);
    stream->queue->tasks.push_back({[=] { return memcpy(to, taken ? taken->data() : from, bytes), 0; }});
    return to_device || pinned ? CUDA_SUCCESS : wait_for(end_of(stream->queue));
}

// Returns the image's kernels compiled for the CPU, from beside this library if they have been before.
void* load_program(const std::string& image) {
    Dl_info self;
    dladdr(reinterpret_cast<void*>(&load_program), &self);
    std::string folder = std::string(self.dli_fname).substr(0, std::string(self.dli_fname).rfind('/'));
    std::string key =
        image.substr(0, image.find('\n')) + image.substr(image.find('\f'));  // The report has timings.
    std::string path = folder + "/programs/" + std::to_string(std::hash<std::string>()(key)) + ".so";
    if (access(path.c_str(), R_OK)) {
        FILE* translator =
            popen(("\"$STANDIN_PYTHON\" -IS '" + folder + "/translate.py' '" + path + "'").c_str(), "we");
        if (!translator) return nullptr;
        fwrite(image.data(), 1, image.size(), translator);
        pclose(translator);
    }
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) fprintf(stderr, "stand-in: %s\n", dlerror());
    return library;
}

}  // namespace

extern "C" unsigned long standin_waits() { return waits; }
extern "C" unsigned long standin_waits_with_gil() { return waits_with_gil; }
extern "C" unsigned long standin_calls(const char* name) {
    std::lock_guard<std::mutex> guard(lock);
    return calls[name];
}

// The driver and its cards.

CUresult cuGetErrorString(CUresult error, const char** text) {
    static const auto& texts =
        *new std::map<int, const char*>{{0, "no error"},
                                        {1, "invalid argument"},
                                        {2, "out of memory"},
                                        {3, "initialization error"},
                                        {100, "no CUDA-capable device is detected"},
                                        {101, "invalid device ordinal"},
                                        {200, "device kernel image is invalid"},
                                        {201, "invalid device context"},
                                        {209, "no kernel image is available for execution on the device"},
                                        {218, "a PTX JIT compilation failed"},
                                        {222, "the provided PTX was compiled with an unsupported toolchain."},
                                        {400, "invalid resource handle"},
                                        {500, "named symbol not found"},
                                        {600, "device not ready"},
                                        {700, "an illegal memory access was encountered"},
                                        {701, "too many resources requested for launch"},
                                        {709, "context is destroyed"},
                                        {715, "an illegal instruction was encountered"},
                                        {716, "misaligned address"},
                                        {719, "unspecified launch failure"},
                                        {801, "operation not supported"}};
    *text = texts.count(error) ? texts.at(error) : nullptr;
    return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetExportTable(const void**, const CUuuid*) {
    return CUDA_ERROR_NOT_SUPPORTED;
}  // NVRTC looks for it.
CUresult cuDriverGetVersion(int* version) { return *version = driver_version(), CUDA_SUCCESS; }

CUresult cuInit(unsigned flags) {
    std::lock_guard<std::mutex> guard(lock);
    REQUIRE(flags == 0, INVALID_VALUE);
    if (initialised_in) return initialised_in == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
    auto present = split(setting("STANDIN_CARDS", "8.6"));
    for (const std::string& word : split(setting("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7"))) {
        size_t number = isdigit(word[0]) ? atoi(word.c_str()) : -1;
        if (number >= present.size()) break;  // Only the cards before an invalid index are visible.
        cards.push_back({int(number), int(std::stod(present[number]) * 10 + 0.5)});
    }
    REQUIRE(!cards.empty(), NO_DEVICE);
    initialised_in = getpid();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
    INITIALISED;
    return *count = cards.size(), CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    ON_CARD(ordinal);
    return *device = ordinal, CUDA_SUCCESS;
}
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
    ON_CARD(device);
    return *bytes = memory_bytes(), CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
    ON_CARD(device);
    return snprintf(name, size, "CUDA stand-in sm_%d", card.architecture), CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice device) {
    ON_CARD(device);
    return snprintf(id, size, "0000:%02X:00.0", card.number + 1), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    ON_CARD(device);
    switch (attribute) {
#define ANSWER(name, answer)         \
    case CU_DEVICE_ATTRIBUTE_##name: \
        return *value = answer, CUDA_SUCCESS
        ANSWER(COMPUTE_CAPABILITY_MAJOR, card.architecture / 10);
        ANSWER(COMPUTE_CAPABILITY_MINOR, card.architecture % 10);
        ANSWER(MULTIPROCESSOR_COUNT,
               is_jetson(card) ? 2 : card.architecture / 4);  // Newer cards are stronger.
        ANSWER(CLOCK_RATE, 1000000);
        ANSWER(MAX_THREADS_PER_BLOCK, 1024);
        ANSWER(MAX_BLOCK_DIM_X, 1024);
        ANSWER(MAX_BLOCK_DIM_Y, 1024);
        ANSWER(MAX_BLOCK_DIM_Z, 64);
        ANSWER(MAX_GRID_DIM_X, std::stoi(setting("STANDIN_MAX_GRID", "2147483647")));
        ANSWER(MAX_GRID_DIM_Y, 65535);
        ANSWER(MAX_GRID_DIM_Z, 65535);
        ANSWER(MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10);
        ANSWER(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, most_shared_bytes(card));
        ANSWER(MEMORY_CLOCK_RATE, 1000000);
        ANSWER(GLOBAL_MEMORY_BUS_WIDTH, 1024);
        ANSWER(PCI_DOMAIN_ID, 0);
        ANSWER(PCI_DEVICE_ID, 0);
        ANSWER(MAX_REGISTERS_PER_BLOCK, registers_per_block(card));
        ANSWER(WARP_SIZE, 32);
        ANSWER(INTEGRATED, is_jetson(card));
        ANSWER(KERNEL_EXEC_TIMEOUT, is_jetson(card));
        ANSWER(PCI_BUS_ID, card.number + 1);
        default:
            return CUDA_ERROR_INVALID_VALUE;
    }
}

extern "C" CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice device) {
    ON_CARD(device);
    return *major = card.architecture / 10, *minor = card.architecture % 10, CUDA_SUCCESS;
}

// Contexts.

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    ON_CARD(device);
    return card.references++, *context = &card, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    ON_CARD(device);
    REQUIRE(card.references, INVALID_CONTEXT);
    if (--card.references) return CUDA_SUCCESS;
    for (Memory* memory : {&card.memory, &card.pinned})
        while (!memory->empty()) release(*memory, memory->begin()->first);
    card = {card.number, card.architecture};
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    INITIALISED;
    REQUIRE(context && context_depth < std::size(context_stack), INVALID_VALUE);
    return context_stack[context_depth++] = context, CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    INITIALISED;
    REQUIRE(context_depth, INVALID_CONTEXT);
    context_depth--;
    if (context) *context = context_stack[context_depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {  // Replaces the top of the stack.
    INITIALISED;
    if (context_depth) context_depth--;
    if (context) context_stack[context_depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
    IN_CONTEXT;
    return finish(context);
}

// Memory. Freeing it waits for the card, as with NVIDIA's driver.

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    IN_CONTEXT;
    return *total = memory_bytes(), *free = *total - std::min(*total, context->used), CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* pointer, size_t bytes) {
    IN_CONTEXT;
    REQUIRE(pointer && bytes, INVALID_VALUE);
    REQUIRE(bytes <= memory_bytes() && context->used + bytes <= memory_bytes(), OUT_OF_MEMORY);
    REQUIRE(*pointer = CUdeviceptr(allocate(context->memory, bytes)), OUT_OF_MEMORY);
    return context->used += bytes, CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr pointer) {
    IN_CONTEXT;
    REQUIRE(context->memory.count((char*)pointer), INVALID_VALUE);
    if (finish(context)) return context->sticky;
    context->used -= context->memory[(char*)pointer];
    return release(context->memory, (char*)pointer), CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(pointer && flags < 8, INVALID_VALUE);
    REQUIRE(bytes <= std::stoull(setting("STANDIN_PINNED", "8589934592")), OUT_OF_MEMORY);
    REQUIRE(*pointer = allocate(context->pinned, bytes), OUT_OF_MEMORY);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* pointer) {
    IN_CONTEXT;
    REQUIRE(context->pinned.count((char*)pointer), INVALID_VALUE);
    if (finish(context)) return context->sticky;
    return release(context->pinned, (char*)pointer), CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    IN_CONTEXT;
    return copy(context, stream, (void*)to, from, bytes, true);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    IN_CONTEXT;
    return copy(context, stream, to, (void*)from, bytes, false);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    IN_CONTEXT;
    OWNED(stream);
    if (!bytes) return CUDA_SUCCESS;
    for (CUdeviceptr address : {to, from}) REQUIRE(find(context->memory, (void*)address, bytes).start, INVALID_VALUE);
    stream->queue->tasks.push_back({[=] { return memcpy((void*)to, (void*)from, bytes), 0; }});
    return CUDA_SUCCESS;
}

// Streams and events. There is no default stream: the runtime must not use it, since it orders all the
// others.

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(stream && flags <= CU_STREAM_NON_BLOCKING, INVALID_VALUE);
    context->handles.insert(*stream = new CUstream_st{std::make_shared<Queue>(Queue{context})});
    return context->queues.insert((*stream)->queue), CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {  // Its work is still done.
    IN_CONTEXT;
    OWNED(stream);
    return context->handles.erase(stream), delete stream, CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT;
    OWNED(stream);
    return wait_for(end_of(stream->queue));
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    IN_CONTEXT;
    OWNED(stream);
    OWNED(event);
    REQUIRE(flags == 0, INVALID_VALUE);
    return stream->queue->tasks.push_back({nullptr, event->point}), CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(event && flags < 8 && (!(flags & CU_EVENT_INTERPROCESS) || flags & CU_EVENT_DISABLE_TIMING),
            INVALID_VALUE);
    return context->handles.insert(*event = new CUevent_st{flags}), CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    IN_CONTEXT;
    OWNED(event);
    return context->handles.erase(event), delete event, CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT;
    OWNED(event);
    OWNED(stream);
    auto time = std::make_shared<Clock::time_point>();
    stream->queue->tasks.push_back({[time] { return *time = Clock::now(), 0; }});
    return *event = {event->flags, end_of(stream->queue), false, time}, CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
    IN_CONTEXT;
    OWNED(event);
    return wait_for(event->point);
}

static bool is_pending(CUevent event) {
    return event->point.queue && event->point.queue->done < event->point.count;
}

CUresult cuEventQuery(
    CUevent event) {  // Not ready the first time, and ready the second, so that polling ends.
    IN_CONTEXT;
    OWNED(event);
    if (is_pending(event) && !event->polled) return event->polled = true, CUDA_ERROR_NOT_READY;
    return reach(event->point);
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    IN_CONTEXT;
    OWNED(start);
    OWNED(end);
    REQUIRE(start->time && end->time && !((start->flags | end->flags) & CU_EVENT_DISABLE_TIMING),
            INVALID_HANDLE);
    REQUIRE(!is_pending(start) && !is_pending(end), NOT_READY);
    return *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count(),
           CUDA_SUCCESS;
}

// Modules and launches.

CUresult cuModuleLoadDataEx(CUmodule* module, const void* data, unsigned count, CUjit_option* options,
                            void** values) {
    IN_CONTEXT;
    for (unsigned i = 0; i < count; i++)  // The logs are empty.
        if (options[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES ||
            options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
            values[i] = nullptr;
    REQUIRE(module && data, INVALID_VALUE);
    std::string image = static_cast<const char*>(data);
    char kind[8];
    int architecture, version;
    REQUIRE(sscanf(image.c_str(), "standin %7s %d %d", kind, &architecture, &version) == 3, INVALID_IMAGE);
    REQUIRE(image.find('\f') != image.npos, INVALID_IMAGE);
    REQUIRE(architecture <= context->architecture, NO_BINARY_FOR_GPU);
    if (kind == std::string("ptx")) {
        REQUIRE(version <= driver_version(), UNSUPPORTED_PTX_VERSION);
    } else {  // A cubin suits later cards of its own generation, and any driver of its major version or
              // later.
        REQUIRE(architecture / 10 == context->architecture / 10, NO_BINARY_FOR_GPU);
        REQUIRE(version / 1000 <= driver_version() / 1000, INVALID_IMAGE);
    }
    void* library = load_program(image);
    REQUIRE(library, INVALID_IMAGE);
    return context->handles.insert(*module = new CUmod_st{library}), CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* data) {
    return cuModuleLoadDataEx(module, data, 0, nullptr, nullptr);
}

CUresult cuModuleUnload(CUmodule module) {
    IN_CONTEXT;
    OWNED(module);
    if (finish(context)) return context->sticky;
    for (auto& [name, function] : module->functions) context->handles.erase(&function);
    dlclose(module->library);
    return context->handles.erase(module), delete module, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    IN_CONTEXT;
    OWNED(module);
    auto entry = static_cast<const Entry*>(dlsym(module->library, ("standin_" + std::string(name)).c_str()));
    REQUIRE(entry && dlsym(module->library, name), NOT_FOUND);  // Without extern "C" the name is mangled.
    *function = &module->functions.emplace(name, CUfunc_st{name, entry}).first->second;
    return context->handles.insert(*function), CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
    IN_CONTEXT;
    OWNED(function);
    switch (attribute) {
        case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
            return *value = max_threads(*context, *function->entry), CUDA_SUCCESS;
        case CU_FUNC_ATTRIBUTE_NUM_REGS:
            return *value = function->entry->registers, CUDA_SUCCESS;
        case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
            return *value = function->entry->shared_bytes, CUDA_SUCCESS;
        default:
            return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    IN_CONTEXT;
    OWNED(function);
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, INVALID_VALUE);
    REQUIRE(value >= 0 && value + function->entry->shared_bytes <= most_shared_bytes(*context), INVALID_VALUE);
    return function->allowed_shared_bytes = value, CUDA_SUCCESS;
}

// Checks a launch and copies its arguments, for a stream or for a graph.
static CUresult prepare(CUcontext context, const CUDA_KERNEL_NODE_PARAMS& launch, std::function<int()>& run) {
    CUfunction function = launch.func;
    unsigned grid_x = launch.gridDimX, grid_y = launch.gridDimY, grid_z = launch.gridDimZ;
    unsigned block_x = launch.blockDimX, block_y = launch.blockDimY, block_z = launch.blockDimZ;
    unsigned shared_bytes = launch.sharedMemBytes;
    void **parameters = launch.kernelParams, **extra = launch.extra;
    OWNED(function);
    const Entry& entry = *function->entry;
    REQUIRE(grid_x && grid_y && grid_z && block_x && block_y && block_z, INVALID_VALUE);
    REQUIRE(
        grid_x <= std::stoul(setting("STANDIN_MAX_GRID", "2147483647")) && grid_y <= 65535 && grid_z <= 65535,
        INVALID_VALUE);
    REQUIRE(block_x <= 1024 && block_y <= 1024 && block_z <= 64 && block_x * block_y * block_z <= 1024,
            INVALID_VALUE);
    REQUIRE(int(block_x * block_y * block_z) <= entry.launch_bound, INVALID_VALUE);
    REQUIRE(int(block_x * block_y * block_z) <= max_threads(*context, entry), LAUNCH_OUT_OF_RESOURCES);
    REQUIRE(shared_bytes <= unsigned(function->allowed_shared_bytes), INVALID_VALUE);
    REQUIRE(!parameters || !extra, INVALID_VALUE);
    REQUIRE(!parameters, NOT_SUPPORTED);  // The runtime always packs them.

    const char* packed = nullptr;
    size_t bytes = 0;
    for (; extra && *extra != CU_LAUNCH_PARAM_END; extra += 2) {
        if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER)
            packed = static_cast<char*>(extra[1]);
        else if (*extra == CU_LAUNCH_PARAM_BUFFER_SIZE)
            bytes = *static_cast<size_t*>(extra[1]);
        else
            return CUDA_ERROR_INVALID_VALUE;
    }
    REQUIRE(bytes <= size_t(entry.argument_bytes) && bytes <= MAX_ARGUMENT_BYTES, LAUNCH_OUT_OF_RESOURCES);
    REQUIRE(bytes == size_t(entry.argument_bytes), INVALID_VALUE);

    std::vector<char> arguments(packed, packed + bytes);  // The caller may change its own at once.
    run = [=, &entry] {
        std::vector<Range> buffers;
        for (const int* offset = entry.pointer_offsets; *offset >= 0; offset++)
            buffers.push_back(find(context->memory, *reinterpret_cast<char* const*>(&arguments[*offset]), 0));
        uint3 grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
        return execute(
            {function->name.c_str(), &entry, arguments.data(), grid, block, buffers.data(), buffers.size(), shared_bytes});
    };
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
    IN_CONTEXT;
    OWNED(stream);
    Task task;
    CUDA_KERNEL_NODE_PARAMS launch = {function, grid_x,  grid_y,       grid_z,     block_x,
                                      block_y,  block_z, shared_bytes, parameters, extra};
    if (CUresult error = prepare(context, launch, task.run)) return error;
    return calls[__func__]++, stream->queue->tasks.push_back(task), CUDA_SUCCESS;
}

// Graphs of kernel nodes. No stream can be captured.

#define COUNTED                                                        \
    IN_CONTEXT;                                                        \
    std::string name = __func__;                                       \
    name = name.substr(0, name.find('_'));                             \
    REQUIRE(setting("STANDIN_FAILING", "") != name, OUT_OF_MEMORY);    \
    calls[name]++

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
    COUNTED;
    REQUIRE(graph && flags == 0, INVALID_VALUE);
    return context->handles.insert(*graph = new CUgraph_st), CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    COUNTED;
    OWNED(graph);
    for (auto& node : graph->nodes) context->handles.erase(&node);
    return context->handles.erase(graph), delete graph, CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(CUgraphNode* added, CUgraph graph, const CUgraphNode* dependencies, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* launch) {
    COUNTED;
    OWNED(graph);
    REQUIRE(added && launch && (dependencies || !count), INVALID_VALUE);
    REQUIRE(std::set(dependencies, dependencies + count).size() == count, INVALID_VALUE);
    CUgraphNode_st node = {launch->func, nullptr, {}, graph, graph->nodes.size()};
    for (size_t i = 0; i < count; i++) {
        REQUIRE(context->handles.count(dependencies[i]) && dependencies[i]->graph == graph, INVALID_VALUE);
        node.after.push_back(dependencies[i]->position);
    }
    if (CUresult error = prepare(context, *launch, node.run)) return error;
    return context->handles.insert(*added = &graph->nodes.emplace_back(node)), CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph graph, unsigned long long flags) {
    COUNTED;
    OWNED(graph);
    REQUIRE(instance, INVALID_VALUE);
    REQUIRE(flags == 0, NOT_SUPPORTED);
    return context->handles.insert(*instance = new CUgraphExec_st{graph->nodes}), CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec instance) {  // Its launches still run.
    COUNTED;
    OWNED(instance);
    return context->handles.erase(instance), delete instance, CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec instance, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* launch) {  // For later launches only.
    COUNTED;
    OWNED(instance);
    REQUIRE(launch && context->handles.count(node), INVALID_VALUE);  // Its graph must still exist.
    REQUIRE(node->position < instance->nodes.size(), INVALID_VALUE);
    CUgraphNode_st& twin = instance->nodes[node->position];
    REQUIRE(twin.graph == node->graph, INVALID_VALUE);
    if (CUresult error = prepare(context, *launch, twin.run)) return error;
    return twin.function = launch->func, CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
    COUNTED;
    OWNED(instance);
    OWNED(stream);
    const auto& nodes = instance->nodes;
    for (auto& node : nodes) OWNED(node.function);  // Its module must still be loaded.
    // Of the nodes that are ready the last runs first, so a missing dependency gives a wrong answer.
    std::vector<size_t> waiting(nodes.size());
    std::vector<std::vector<size_t>> dependants(nodes.size());
    std::set<size_t> ready;
    for (auto& node : nodes) {
        for (size_t earlier : node.after) dependants[earlier].push_back(node.position);
        if (!(waiting[node.position] = node.after.size())) ready.insert(node.position);
    }
    while (!ready.empty()) {
        size_t next = ready.extract(std::prev(ready.end())).value();
        stream->queue->tasks.push_back({nodes[next].run});
        for (size_t later : dependants[next])
            if (!--waiting[later]) ready.insert(later);
    }
    return CUDA_SUCCESS;
}

// cuda-bindings finds every entry point through this one, by the name that has no version.

CUresult cuGetProcAddress(const char* name, void** address, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* status) {
#define NAMED(function) {#function, reinterpret_cast<void*>(function)}
    static const auto& known = *new std::map<std::string, void*>{
        NAMED(cuGetErrorString), NAMED(cuDriverGetVersion), NAMED(cuInit), NAMED(cuDeviceGetCount),
        NAMED(cuDeviceGet), NAMED(cuDeviceTotalMem), NAMED(cuDeviceGetName), NAMED(cuDeviceGetPCIBusId),
        NAMED(cuDeviceGetAttribute), NAMED(cuDevicePrimaryCtxRetain), NAMED(cuDevicePrimaryCtxRelease),
        NAMED(cuCtxPushCurrent), NAMED(cuCtxPopCurrent), NAMED(cuCtxSetCurrent), NAMED(cuMemGetInfo),
        NAMED(cuMemAlloc), NAMED(cuMemFree), NAMED(cuMemHostAlloc), NAMED(cuMemFreeHost),
        NAMED(cuMemcpyHtoDAsync), NAMED(cuMemcpyDtoHAsync), NAMED(cuStreamCreate), NAMED(cuStreamDestroy),
        NAMED(cuStreamSynchronize), NAMED(cuStreamWaitEvent), NAMED(cuEventCreate), NAMED(cuEventDestroy),
        NAMED(cuEventRecord), NAMED(cuEventSynchronize), NAMED(cuEventQuery), NAMED(cuEventElapsedTime),
        NAMED(cuModuleLoadData), NAMED(cuModuleLoadDataEx), NAMED(cuModuleUnload), NAMED(cuModuleGetFunction),
        NAMED(cuFuncGetAttribute), NAMED(cuFuncSetAttribute), NAMED(cuMemcpyDtoDAsync),
        NAMED(cuLaunchKernel), NAMED(cuGraphCreate), NAMED(cuGraphDestroy),
        NAMED(cuGraphAddKernelNode), NAMED(cuGraphInstantiateWithFlags), NAMED(cuGraphExecDestroy),
        NAMED(cuGraphExecKernelNodeSetParams), NAMED(cuGraphLaunch), NAMED(cuGetProcAddress)};
    REQUIRE(name && address && flags <= CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, INVALID_VALUE);
    REQUIRE(version <= driver_version(), INVALID_VALUE);
    *address = known.count(name) ? known.at(name) : nullptr;
    if (status) *status = *address ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
