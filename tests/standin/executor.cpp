// Runs a kernel on the CPU, a block at a time, and checks each load and store that it makes.
//
// One fiber runs a block's threads in turn. A thread that has to wait keeps that fiber and a new one takes
// over the rest, so a kernel without barriers or shuffles never switches. Each thread runs as far as it can,
// and every other block runs backwards: a missing barrier gives a wrong answer here, not only sometimes.
#include "executor.h"

#include <cuda.h>
#include <dlfcn.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <vector>

namespace {

constexpr int MAX_THREADS = 1024, WARP = 32;
constexpr size_t STACK_BYTES = 576 << 10;  // A thread may have 512 KiB of local memory.
constexpr size_t MAX_SHARED_BYTES = 48 << 10, GAP_BYTES = 256;  // Of static arrays.
constexpr size_t DYNAMIC_START = 1024, MAX_DYNAMIC_BYTES = 227 << 10;
constexpr unsigned UNDEFINED = ~0u;  // A NaN, as a float.

using Words = std::array<unsigned, 6>;
enum State { READY, AT_BARRIER, AT_WARP, EXITED };

struct Copy {
    char *to, *from;
    int bytes, given, group;
};

struct Thread {
    State state;
    unsigned awaited;  // The barrier's line, or the mask of lanes.
    Words offered, published;
    unsigned partners;  // The lanes that took part in its last exchange.
    std::vector<Copy> copies;  // Those of cp.async that it has not waited for.
    int groups;                // Of copies, committed so far.
    jmp_buf resume;
};

struct SharedArray {
    int id;
    const char* name;
    Range range;
};

const Launch* launch;
uint3 block_index;
Thread threads[MAX_THREADS];
int thread_count, started, current;
bool backwards;
unsigned long launches;

char* stacks;
std::vector<std::array<jmp_buf, 1>> fibers;  // Where each waits for threads to run.
size_t fibers_in_use;
jmp_buf scheduler;
sigjmp_buf faulted;

alignas(1024) char shared_memory[DYNAMIC_START + MAX_DYNAMIC_BYTES + 4 * MAX_SHARED_BYTES];
Range dynamic_shared;
std::vector<SharedArray> shared_arrays;
std::vector<Range> ranges;  // All that the kernel may touch.
Range last_hit[512];        // By the address of the instruction.

[[noreturn]] __attribute__((format(printf, 2, 3))) void fault(CUresult status, const char* format, ...) {
    char what[256];
    va_list values;
    va_start(values, format);
    vsnprintf(what, sizeof what, format, values);
    va_end(values);
    fprintf(stderr, "stand-in: %s, block %u, thread %d: %s\n", launch->name, block_index.x, current, what);
    siglongjmp(faulted, status);
}

// Memory.

__attribute__((noinline)) void look_up(char* address, size_t bytes, const char* verb, Range& hit) {
    for (const Range& range : ranges)
        if (range.start <= address && address + bytes <= range.end) return void(hit = range);
    Dl_info program, found;  // Its own constant tables.
    if (dladdr(launch->entry, &program) && dladdr(address, &found) && found.dli_fbase == program.dli_fbase)
        return;

    auto distance = [&](Range r) { return std::max(r.start - address, address - r.end); };
    Range near = *std::min_element(ranges.begin(), ranges.end(),
                                   [&](Range a, Range b) { return distance(a) < distance(b); });
    const char* name = "a buffer";
    for (const SharedArray& array : shared_arrays)
        if (array.range.start == near.start) name = array.name;
    fault(CUDA_ERROR_ILLEGAL_ADDRESS, "%s %zu bytes at offset %td of %s, which has %td", verb, bytes,
          address - near.start, name, near.end - near.start);
}

inline void check(char* address, size_t bytes, size_t alignment, const char* verb, void* instruction) {
    if (size_t(address) % alignment)
        fault(CUDA_ERROR_MISALIGNED_ADDRESS, "%s %zu misaligned bytes", verb, bytes);
    Range& hit = last_hit[size_t(instruction) / 4 % std::size(last_hit)];
    if (address < hit.start || address + bytes > hit.end) look_up(address, bytes, verb, hit);
}

void poison(Range range) { memset(range.start, 0xff, range.end - range.start); }

// Threads.

int in_order(int position) { return backwards ? thread_count - 1 - position : position; }

__attribute__((noinline)) void jump(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
}

void run_fiber(int fiber) {
    for (;;) {
        while (started < thread_count) {
            current = in_order(started++);
            threads[current].copies.clear();
            launch->entry->run(launch->arguments);
            threads[current].state = EXITED;
        }
        jump(fibers[fiber][0], scheduler);
    }
}

void start_fiber() {
    size_t fiber = fibers_in_use++;
    if (fiber < fibers.size()) return jump(scheduler, fibers[fiber][0]);
    fibers.emplace_back();
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks + fiber * STACK_BYTES;
    context.uc_stack.ss_size =
        STACK_BYTES - fiber % 64 * 192;  // Staggered, or all would share a few cache lines.
    makecontext(&context, reinterpret_cast<void (*)()>(run_fiber), 1, int(fiber));
    if (!_setjmp(scheduler)) setcontext(&context);
}

void wait(State state, unsigned awaited) {
    threads[current].state = state;
    threads[current].awaited = awaited;
    jump(threads[current].resume, scheduler);
}

// An exchange completes once every lane of its mask has joined it or exited.
bool release_warps() {
    bool released = false;
    for (int first = 0; first < thread_count; first++) {
        if (threads[first].state != AT_WARP) continue;
        Thread* warp = threads + first / WARP * WARP;
        unsigned mask = threads[first].awaited, joined = 0, absent = 0;
        for (int lane = 0; lane < WARP && warp + lane < threads + thread_count; lane++)
            if (mask >> lane & 1 && warp[lane].state != EXITED)
                (warp[lane].state == AT_WARP && warp[lane].awaited == mask ? joined : absent) |= 1u << lane;
        if (absent) continue;
        for (int lane = 0; lane < WARP; lane++)
            if (joined >> lane & 1)
                warp[lane].state = READY, warp[lane].published = warp[lane].offered,
                warp[lane].partners = joined;
        released = true;
    }
    return released;
}

bool release_barrier() {
    for (current = 0; current < thread_count; current++) {
        const Thread& thread = threads[current];
        if (thread.state == AT_WARP)
            fault(CUDA_ERROR_LAUNCH_FAILED, "waits for lanes that never join its warp");
        if (thread.state != threads[0].state ||
            (thread.state == AT_BARRIER && thread.awaited != threads[0].awaited))
            fault(CUDA_ERROR_LAUNCH_FAILED, "does not reach the same barriers as thread 0");
    }
    if (threads[0].state == EXITED) return false;
    for (int thread = 0; thread < thread_count; thread++) threads[thread].state = READY;
    return true;
}

void run_block() {
    for (const SharedArray& array : shared_arrays) poison(array.range);
    poison(dynamic_shared);
    started = fibers_in_use = 0;
    while (started < thread_count) start_fiber();
    while (release_warps() || release_barrier())
        for (int position = 0; position < thread_count; position++)
            if (threads[current = in_order(position)].state == READY)
                jump(scheduler, threads[current].resume);
}

// Returns the threads of this one's warp, once those in `mask` have published their words.
const Thread* exchange(unsigned mask, Words words) {
    if (!(mask >> current % WARP & 1))
        fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "is not in its own mask %#x", mask);
    threads[current].offered = words;
    wait(AT_WARP, mask);
    return threads + current / WARP * WARP;
}

float from_bits(unsigned bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

}  // namespace

int execute(const Launch& given) {
    if (!stacks) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
        stacks = static_cast<char*>(
            mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0));
        madvise(stacks, MAX_THREADS * STACK_BYTES, MADV_NOHUGEPAGE);
        fibers.reserve(MAX_THREADS);
    }
    launch = &given;
    thread_count = given.block.x * given.block.y * given.block.z;
    ranges.assign(given.buffers, given.buffers + given.buffer_count);
    ranges.push_back({stacks, stacks + MAX_THREADS * STACK_BYTES});
    shared_arrays.clear();
    dynamic_shared = {shared_memory + DYNAMIC_START, shared_memory + DYNAMIC_START + given.dynamic_shared_bytes};
    ranges.push_back(dynamic_shared);
    memset(last_hit, 0, sizeof last_hit);
    backwards = launches++ % 2;

    // A card gives an unspecified quotient where an x86 traps. Neither is an answer.
    struct sigaction trap = {}, previous;
    trap.sa_handler = [](int) {
        fault(CUDA_ERROR_LAUNCH_FAILED, "divides an integer by zero, or overflows in doing so");
    };
    trap.sa_flags = SA_NODEFER;
    sigaction(SIGFPE, &trap, &previous);
    int status = sigsetjmp(faulted, 0);
    if (status == CUDA_SUCCESS) {
        for (block_index.z = 0; block_index.z < given.grid.z; block_index.z++)
            for (block_index.y = 0; block_index.y < given.grid.y; block_index.y++)
                for (block_index.x = 0; block_index.x < given.grid.x; block_index.x++, backwards ^= 1)
                    run_block();
    } else {
        fibers.clear();  // They are in the middle of the kernel.
    }
    sigaction(SIGFPE, &previous, nullptr);
    return status;
}

extern "C" {

unsigned long standin_kernels_run() { return launches; }  // For tests of what has been waited for.

#define HOOK(name, bytes, verb)                                          \
    void __tsan_##name##bytes(char* address) {                           \
        check(address, bytes, bytes, verb, __builtin_return_address(0)); \
    }
#define HOOKS(name, verb)                                                                 \
    HOOK(name, 1, verb)                                                                   \
    HOOK(name, 2, verb) HOOK(name, 4, verb) HOOK(name, 8, verb) HOOK(name, 16, verb) void \
    __tsan_##name##_range(char* address, size_t bytes) {                                  \
        check(address, bytes, 1, verb, __builtin_return_address(0));                      \
    }
HOOKS(read, "reads")
HOOKS(write, "writes")
void __tsan_init() {}

uint3 standin_thread() {
    uint3 size = launch->block;
    if (size.x == unsigned(thread_count)) return {unsigned(current), 0, 0};
    return {current % size.x, current / size.x % size.y, current / size.x / size.y};
}
uint3 standin_block() { return block_index; }
uint3 standin_block_size() { return launch->block; }
uint3 standin_grid_size() { return launch->grid; }

// An array has the alignment that it declares and no more, and a gap on each side.
void* standin_shared(int id, const char* name, size_t bytes, size_t alignment) {
    size_t total = bytes;
    for (const SharedArray& array : shared_arrays) {
        if (array.id == id) return array.range.start;
        total += array.range.end - array.range.start;
    }
    if (total > MAX_SHARED_BYTES) fault(CUDA_ERROR_LAUNCH_FAILED, "has %zu bytes of shared memory", total);
    size_t used = (shared_arrays.empty() ? dynamic_shared : shared_arrays.back().range).end - shared_memory;
    char* start = shared_memory + (used / GAP_BYTES + 2) * GAP_BYTES + alignment % GAP_BYTES;
    shared_arrays.push_back({id, name, {start, start + bytes}});
    ranges.push_back({start, start + bytes});
    poison(ranges.back());
    return start;
}

char* standin_shared_window() { return shared_memory; }
unsigned char* standin_dynamic_shared() { return reinterpret_cast<unsigned char*>(dynamic_shared.start); }

void standin_barrier(int line) { wait(AT_BARRIER, line); }

unsigned standin_shuffle(unsigned mask, unsigned value, Shuffle kind, int operand, int width) {
    if (width < 1 || width > WARP || width & (width - 1))
        fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "shuffles %d lanes", width);
    const Thread* warp = exchange(mask, {value});
    int lane = current % WARP, first = lane / width * width, step = operand & (WARP - 1);
    int source = kind == SHUFFLE_INDEX  ? first + step % width
                 : kind == SHUFFLE_UP   ? lane - step
                 : kind == SHUFFLE_DOWN ? lane + step
                                        : lane ^ step;
    if (source >= first + width || (kind == SHUFFLE_UP && source < first)) return value;
    return warp[lane].partners >> source & 1 ? warp[source].published[0] : UNDEFINED;
}

unsigned standin_ballot(unsigned mask, bool vote) {
    const Thread* warp = exchange(mask, {vote});
    unsigned votes = 0;
    for (int lane = 0; lane < WARP; lane++)
        if (threads[current].partners >> lane & 1) votes |= warp[lane].published[0] << lane;
    return votes;
}

float standin_half_to_float(unsigned short half) {
    unsigned sign = half >> 15, rest = half & 0x7fff;
    float size = rest >= 0x7c00 ? from_bits(0x7f800000 | rest << 13)
                 : rest < 0x400 ? rest * 0x1p-24f
                                : from_bits((rest << 13) + (112 << 23));
    return sign ? -size : size;
}

unsigned short standin_float_to_half(float value) {
    if (std::isnan(value)) return 0x7fff;
    unsigned sign = std::signbit(value) << 15;
    if (std::fabs(value) >= 65520) return sign | 0x7c00;
    int exponent = std::max(std::ilogb(value), -14);  // A carry out of the rounded significand raises it.
    return sign |
           (((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(std::fabs(value), 10 - exponent))));
}

// cp.async.shared.global. A card may write at any time up to the wait for the copy's group. So here the
// target is undefined from the start, and the copy is made only at that wait.
void standin_copy_async(char* to, char* from, int bytes, int given) {
    if (given < 0 || given > bytes) fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "copies %d of %d bytes", given, bytes);
    if (to < shared_memory || to >= std::end(shared_memory))
        fault(CUDA_ERROR_ILLEGAL_ADDRESS, "copies to memory that is not shared");
    char* instruction = static_cast<char*>(__builtin_return_address(0));
    check(to, bytes, bytes, "writes", instruction);
    if (given) check(from, given, bytes, "reads", instruction + 4);  // With no bytes to read, the source is ignored.
    poison({to, to + bytes});
    threads[current].copies.push_back({to, from, bytes, given, threads[current].groups});
}

void standin_commit_copies() { threads[current].groups++; }

void standin_wait_for_copies(int pending_groups) {
    std::vector<Copy>& copies = threads[current].copies;
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->group < threads[current].groups - pending_groups; copy++) {
        memset(copy->to, 0, copy->bytes);
        memcpy(copy->to, copy->from, copy->given);
    }
    copies.erase(copies.begin(), copy);
}

// mma.sync.aligned.m16n8k8.row.col.f32.tf32, which ignores the low 13 bits. With group and pair as below,
//     A (16 x 8)  register r: row group + 8 * (r % 2), column pair + 4 * (r / 2)
//     B (8 x 8)   register r: column group, row pair + 4 * r
void standin_mma_tf32(float* sums, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    const Thread* warp = exchange(~0u, {a0, a1, a2, a3, b0, b1});
    if (threads[current].partners != ~0u)
        fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "runs mma without its whole warp");
    auto element = [&](int group, int k, int word) {
        return from_bits(warp[4 * group + k % 4].published[word] & ~0x1fffu);
    };
    int lane = current % WARP;
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 8; k++)
            sums[i] += element(lane / 4, k, i / 2 + k / 4 * 2) * element(lane % 4 * 2 + i % 2, k, 4 + k / 4);
}

// mma.sync.aligned.m16n8k32.row.col.s32.s8. With group and pair as below, and four elements to a register,
//     A (16 x 32)  register r: row group + 8 * (r % 2), four columns from 4 * pair + 16 * (r / 2)
//     B (32 x 8)   register r: column group, four rows from 4 * pair + 16 * r
void standin_mma_s8(int* sums, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    const Thread* warp = exchange(~0u, {a0, a1, a2, a3, b0, b1});
    if (threads[current].partners != ~0u)
        fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "runs mma without its whole warp");
    auto element = [&](int group, int k, int word) {
        return static_cast<signed char>(warp[4 * group + k % 16 / 4].published[word] >> k % 4 * 8);
    };
    int lane = current % WARP;
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 32; k++)
            sums[i] += unsigned(element(lane / 4, k, i / 2 + k / 16 * 2) * element(lane % 4 * 2 + i % 2, k, 4 + k / 16));
}

// ldmatrix.sync.aligned.m8n8.x4.b16. Lane l comes with row l % 8 of matrix l / 8 in `words`. It leaves with
// a word from each matrix: row l / 4, columns l % 4 * 2 and the next; or the same of the transpose.
void standin_ldmatrix(bool transposed, unsigned* words) {
    const Thread* warp = exchange(~0u, {words[0], words[1], words[2], words[3]});
    if (threads[current].partners != ~0u)
        fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "runs ldmatrix without its whole warp");
    int lane = current % WARP;
    for (int matrix = 0; matrix < 4; matrix++) {
        auto element = [&](int row, int column) {
            if (transposed) std::swap(row, column);
            return warp[8 * matrix + row].published[column / 2] >> column % 2 * 16 & 0xffff;
        };
        words[matrix] = element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
    }
}

// mma.sync.aligned.m16n8k16.row.col.f32, by "Matrix Fragments for mma.m16n8k16 with floating point type" in
// the PTX manual. With group = lane / 4 and pair = lane % 4, and two elements to a register, low half first,
// a lane holds
//     A (16 x 16)  register r: row group + 8 * (r % 2), columns 2 * pair + 8 * (r / 2) and the next
//     B (16 x 8)   register r: column group, rows 2 * pair + 8 * r and the next
//     C, D         element i: row group + 8 * (i / 2), column 2 * pair + i % 2
// The manual leaves the order and rounding of the sum open, so a card may differ in the last bits.
// Products are exact, and only their sum can overflow.
void standin_mma(bool bfloat, float* sums, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
                 unsigned b1) {
    const Thread* warp = exchange(~0u, {a0, a1, a2, a3, b0, b1});
    if (threads[current].partners != ~0u)
        fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "runs mma without its whole warp");
    auto element = [&](int group, int k, int word) {
        unsigned short bits = warp[4 * group + k % 8 / 2].published[word] >> k % 2 * 16;
        return bfloat ? from_bits(unsigned(bits) << 16) : standin_half_to_float(bits);
    };
    int lane = current % WARP;
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 16; k++)
            sums[i] += double(element(lane / 4, k, i / 2 + k / 8 * 2)) * element(lane % 4 * 2 + i % 2, k, 4 + k / 8);
}
}
